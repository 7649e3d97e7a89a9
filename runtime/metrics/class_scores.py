"""The metrics of class scores: top-1 accuracy, agreement and KL divergence, overall and for the worst class.

Scores are viewed as (samples, classes, positions). A plain classifier has one position, and segmentation one per pixel.
"""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from onnxpress.runtime.data.labels import check_class_indices, reshape_labels_like, to_class_indices
from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_from_moments, estimate_mean, select_tail
from onnxpress.runtime.metrics.output_metric import MAX_KL, Estimates, Measurements, OutputMetric, Statistic, Tensor

# The estimated drop rests on the few samples whose prediction flips, and is often zero on a small set. So the KL
# divergence, which uses every sample, is bounded too.
_MAX_DROP_POINTS = 0.5
_MAX_TAIL_KL = 0.3
_MIN_CLASS_RATE = 1e-4  # Added to each class's mean probability, so that one that is never predicted does not count.
_MAX_RESOLVED_CLASSES = 100  # With more classes, each has a sample or none, and the worst is mostly noise.
POINTS_PER_KL = 25.0  # About what real classifiers lose. It stands in for the drop where few predictions flip.
_MAX_MEAN_CONFIDENCE = 0.94  # Above this, too few samples have a gradient.
_PROBE_TEMPERATURES = (1.0, 1.5, 2.0, 2.5, 3.0, 4.0)
_MIN_PROBABILITY, _MIN_LOG_PROBABILITY = 1e-30, -1e4  # These keep masked classes finite.
_MIN_BINARY_PROBABILITY = 1e-7  # float32 resolves no smaller distance from 1.


class ClassScoreMetric(OutputMetric):
    """Logits or log-probabilities along axis 1; or probabilities, if `are_probabilities`."""

    statistics: ClassVar = {
        "top1": Statistic("top-1 accuracy, %", ".2f"),
        "drop": Statistic("top-1 lost, points", ".2f", "{:.1f} points of accuracy lost"),
        "agreement": Statistic("top-1 agreement, %", ".2f"),
        "estimated_drop": Statistic("estimated drop, points", ".2f", "an estimated {:.1f} points of accuracy lost"),
        "kl": Statistic("KL divergence", ".4f"),
        "tail_kl": Statistic("KL of the worst 1%", ".4f", is_extreme=True),
        "class_kl": Statistic("KL of the worst class", ".4f", is_extreme=True),
    }
    identifying_key = "kl"
    is_classification = True

    def __init__(self, is_per_token: bool = False, are_probabilities: bool = False) -> None:
        super().__init__(is_per_token)
        self._are_probabilities = are_probabilities
        self._confidences: list[np.ndarray] = []  # Per batch: (temperatures, samples).
        self._class_sums = np.zeros((3, 1))  # Per class: its probability, its KL term and that term's square.

    def compare_to_labels(self, output: np.ndarray, labels: np.ndarray) -> Measurements:
        logits = self._to_log_probabilities(output)
        predictions = logits.argmax(1)
        if (classes := reshape_labels_like(labels, predictions)) is None:
            rows = reshape_labels_like(labels, output)
            if rows is None or not (rows.reshape(logits.shape).sum(1) == 1).all():
                return {}
            classes = rows.reshape(logits.shape).argmax(1)
        if to_class_indices(classes.ravel()) is None:
            return {}
        if predictions.shape[1] == 1:
            check_class_indices(int(classes.min()), int(classes.max()), logits.shape[1])
            return {"top1": (predictions == classes)[:, 0]}
        scored_counts = ((classes >= 0) & (classes < logits.shape[1])).sum(1)  # Other labels mark ignored positions.
        return {"top1": 100 * (predictions == classes).sum(1)[scored_counts > 0] / scored_counts[scored_counts > 0]}

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        actual, expected = self._to_log_probabilities(output), self._to_log_probabilities(reference)
        probabilities = np.exp(expected)
        predictions = actual.argmax(1)
        agrees = predictions == expected.argmax(1)
        drops = probabilities.max(1) - np.take_along_axis(probabilities, predictions[:, None], 1)[:, 0]
        # These terms are never negative, and sum over the classes to the KL divergence.
        terms = (probabilities * (expected - actual - 1) + np.exp(actual)).clip(0)
        class_probabilities, class_terms = (
            x.reshape(len(x), self._count_classes(output), -1).mean(2) for x in (probabilities, terms)
        )
        self._class_sums = self._class_sums + np.sum([class_probabilities, class_terms, class_terms**2], 1)
        return {
            "agreement": agrees[:, 0] if agrees.shape[1] == 1 else 100 * agrees.mean(1),
            "estimated_drop": 100 * drops.mean(1),
            "kl": terms.sum(1).mean(1),
        }

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        return estimate_mean(values, 0.0) if key == "kl" else super().estimate(key, values)

    def estimate_extremes(self, measurements: Measurements) -> dict[str, Estimate]:
        """A class's KL term is divided by its mean probability, so that a rare class counts as much as a common one.

        The worst of many classes is large by chance, so the divisor also grows with their count.
        """
        sample_count = len(measurements["kl"])
        rates, means, mean_squares = self._class_sums / sample_count
        divisors = (rates + _MIN_CLASS_RATE) * max(math.sqrt(len(rates)), len(rates) / _MAX_RESOLVED_CLASSES**0.5)
        worst = int((means / divisors).argmax())
        mean, mean_square = float(means[worst] / divisors[worst]), float(mean_squares[worst] / divisors[worst] ** 2)
        class_kl = estimate_from_moments(mean, mean_square - mean**2, sample_count)
        return {
            "tail_kl": estimate_mean(select_tail(measurements["kl"]), 0.0),
            "class_kl": Estimate(class_kl.value, max(class_kl.low, 0.0), class_kl.high),
        }

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return estimates["kl"].value / MAX_KL

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        bounds = {"estimated_drop": _MAX_DROP_POINTS, "kl": MAX_KL, "tail_kl": _MAX_TAIL_KL, "class_kl": MAX_KL}
        losses = [estimates[key].value / bound for key, bound in bounds.items()]
        # Under-confident scores make the estimate too low, which only labels can show.
        drop = correct_by_labels(_MAX_DROP_POINTS, estimates)
        return max(*losses, drop / _MAX_DROP_POINTS if drop > _MAX_DROP_POINTS else 0.0)

    @classmethod
    def compute_drop_loss(cls, estimates: Estimates, max_drop: float) -> float:
        estimated = estimates["estimated_drop"]
        standard_error = (estimated.value - estimated.low) / 2  # A search tends to pick the trial that was lucky.
        drop = max(estimated.value + standard_error, POINTS_PER_KL * estimates["kl"].value)

        # Accuracy alone would let a file drop a rare class entirely.
        return max(correct_by_labels(drop, estimates), POINTS_PER_KL * estimates["class_kl"].value) / max_drop

    def observe_probe_data(self, output: np.ndarray, softens_scores: bool) -> None:
        if softens_scores:
            logs = self._to_log_probabilities(output)
            self._confidences.append(np.stack([_softmax(logs / t).max(1).mean(1) for t in _PROBE_TEMPERATURES]))

    @cached_property
    def _probe_temperature(self) -> float:
        """If scores are softened, the lowest temperature at which the model is not saturated."""
        if not self._confidences:
            return 1.0
        mean_confidences = zip(_PROBE_TEMPERATURES, np.concatenate(self._confidences, 1).mean(1), strict=True)
        return next((t for t, mean in mean_confidences if mean <= _MAX_MEAN_CONFIDENCE), _PROBE_TEMPERATURES[-1])

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        """The KL divergence of a small error is half its square under the Fisher matrix."""
        probabilities = _softmax(self._to_log_probabilities(output) / self._probe_temperature)
        noise = signs.reshape(probabilities.shape) * np.sqrt(probabilities)
        direction = (noise - probabilities * noise.sum(1, keepdims=True)) / np.sqrt(2 * MAX_KL * noise.shape[2])
        direction = direction.reshape(output.shape)
        return direction / output.clip(_MIN_PROBABILITY) if self._are_probabilities else direction

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor:
        actual, expected = (
            (self._to_logit_tensor(y) / temperature).log_softmax(1).clamp(min=_MIN_LOG_PROBABILITY)
            for y in (output, reference)
        )
        return (expected.exp() * (expected - actual)).sum(1).mean()

    def _count_classes(self, output: np.ndarray) -> int:
        return output.shape[1]

    def _to_logit_tensor(self, output: Tensor) -> Tensor:
        return output.clamp(min=_MIN_PROBABILITY).log() if self._are_probabilities else output

    def _to_log_probabilities(self, output: np.ndarray) -> np.ndarray:
        scores = output.reshape(*output.shape[:2], math.prod(output.shape[2:])).astype(np.float64)
        return _log_softmax(np.log(scores.clip(_MIN_PROBABILITY)) if self._are_probabilities else scores)


class BinaryScoreMetric(ClassScoreMetric):
    """Independent scores, as of a single logit, several labels or a mask. Each is a position with two classes."""

    def __init__(self, are_probabilities: bool = False, is_pooled: bool = False) -> None:
        super().__init__(are_probabilities=are_probabilities)
        self._is_pooled = is_pooled

    def to_rows[Array: Any](self, output: Array) -> Array:
        """If the scores are pooled, axis 1 holds positions of one label."""
        return output.reshape(len(output), 1, -1) if self._is_pooled else output

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        logs = self._to_log_probabilities(output)
        variances = _softmax(logs / self._probe_temperature).prod(1)
        direction = np.sqrt(variances / (2 * MAX_KL * variances.shape[1]))
        direction = direction / np.exp(logs.sum(1)) if self._are_probabilities else direction
        return signs * direction.reshape(output.shape)

    def _count_classes(self, output: np.ndarray) -> int:
        return 2 * math.prod(output.shape[1:2])

    def _to_logit_tensor(self, output: Tensor) -> Tensor:
        logits = output.logit(_MIN_BINARY_PROBABILITY) if self._are_probabilities else output
        return logits.reshape(len(output), 1, -1) * logits.new_tensor([[0.0], [1.0]])

    def _to_log_probabilities(self, output: np.ndarray) -> np.ndarray:
        scores = output.reshape(len(output), -1).astype(np.float64)
        if self._are_probabilities:
            scores = scores.clip(_MIN_BINARY_PROBABILITY, 1 - _MIN_BINARY_PROBABILITY)
            scores = np.log(scores / (1 - scores))
        return -np.logaddexp(0, np.stack([scores, -scores], 1)).clip(max=-_MIN_LOG_PROBABILITY)


def correct_by_labels(drop: float, estimates: Estimates) -> float:
    """The drop measured on labels is far noisier than an estimated `drop`, so it overrules only an unlikely one."""
    if (measured := estimates.get("drop")) is None:
        return drop
    is_refuted = drop < (measured.low + measured.value) / 2
    return measured.value if is_refuted else min(drop, measured.high)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(1, keepdims=True))).clip(_MIN_LOG_PROBABILITY)


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(_log_softmax(logits))
