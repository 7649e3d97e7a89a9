"""The metric of integer and boolean outputs, such as an argmax: the fraction of values that change."""

from typing import ClassVar

import numpy as np

from onnxpress.runtime.data.labels import reshape_labels_like, to_class_indices
from onnxpress.runtime.metrics.output_metric import Estimates, Measurements, OutputMetric, Statistic, Tensor
from onnxpress.runtime.metrics.values import group_by_channel

_MAX_MISMATCH_PERCENT = 0.5  # The tolerance, equal to that of the accuracy drop of class scores.


class IntegerMetric(OutputMetric):
    statistics: ClassVar = {"mismatch": Statistic("values changed, %", ".2f", "{:.1f}% of the values changed")}
    identifying_key = "mismatch"

    def compare_to_labels(self, output: np.ndarray, labels: np.ndarray) -> Measurements:
        rows = reshape_labels_like(labels, output)
        if rows is None or to_class_indices(labels) is None:
            return {}
        return {"top1": (output.reshape(rows.shape) == rows).all(1)}

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        return {"mismatch": 100 * group_by_channel(output != reference).mean((1, 2))}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return estimates["mismatch"].value / _MAX_MISMATCH_PERCENT

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        return np.zeros_like(signs)

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> None:
        return None
