"""The metric of embeddings: cosine similarity along the last axis."""

from typing import ClassVar

import numpy as np

from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_mean, select_tail
from onnxpress.runtime.metrics.output_metric import MAX_KL, Estimates, Measurements, OutputMetric, Statistic, Tensor

_MAX_COSINE_DISTANCE = 0.01  # The tolerance, at which nearest neighbours rarely change.
_MAX_TAIL_DISTANCE = 0.05
_MIN_NORM = 1e-8  # That of `torch.cosine_similarity`.


class EmbeddingMetric(OutputMetric):
    statistics: ClassVar = {
        "cosine": Statistic("cosine", ".4f", "a cosine of {:.4f} to the original"),
        "tail_cosine": Statistic("cosine of the worst 1%", ".4f", is_extreme=True),
    }
    identifying_key = "cosine"

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        actual, expected = output.astype(np.float64), reference.astype(np.float64)
        norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
        cosines = np.where((actual == expected).all(-1), 1.0, (actual * expected).sum(-1) / norms.clip(1e-300))
        return {"cosine": cosines.reshape(len(output), -1).mean(1)}

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        return estimate_mean(values, 0.0, 1.0)

    def estimate_extremes(self, measurements: Measurements) -> dict[str, Estimate]:
        distance = estimate_mean(select_tail(1 - measurements["cosine"]), 0.0, 2.0)
        return {"tail_cosine": Estimate(1 - distance.value, 1 - distance.high, 1 - distance.low)}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return (1 - estimates["cosine"].value) / _MAX_COSINE_DISTANCE

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        return max(cls.compute_mean_loss(estimates), (1 - estimates["tail_cosine"].value) / _MAX_TAIL_DISTANCE)

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(output, axis=-1, keepdims=True).clip(1e-12)
        return signs / norms / np.sqrt(2 * _MAX_COSINE_DISTANCE * (output.size / len(output)) / output.shape[-1])

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor:
        actual, expected = (y / y.norm(dim=-1, keepdim=True).clamp(min=_MIN_NORM) for y in (output, reference))
        return (1 - (actual * expected).sum(-1)).mean() * MAX_KL / _MAX_COSINE_DISTANCE
