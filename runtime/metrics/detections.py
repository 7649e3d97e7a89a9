"""The metric of object detectors. Detections are sets: they are matched by class and overlap, in any order.

The metric sees one array for all of a detector's outputs: (images, detections, 4 box values and then the scores).
"""

from typing import Any, ClassVar, Literal

import numpy as np

from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_mean
from onnxpress.runtime.metrics.output_metric import MAX_KL, Estimates, Measurements, OutputMetric, Statistic, Tensor

_MAX_ERROR_PERCENT = 10.0  # The tolerance.
_MAX_DETECTION_COUNT = 100  # Per image, as in COCO's evaluation.
_MIN_BOX_SIZE = 1e-2  # Relative to the largest box. It keeps a degenerate box from dominating the gradients.
_BOX_GAIN = 2.0  # The errors of a box's four values add up in its IoU, whereas a probe's signs let them cancel.
ScoreForm = Literal["softmax", "sigmoid", "ranked"]


class DetectionMetric(OutputMetric):
    """Boxes and scores.

    Args:
        form: `softmax` has logits with the background last, and `sigmoid` independent logits; their boxes are a center
            and a size. `ranked` has corners, a probability and optionally a class index.
    """

    statistics: ClassVar = {
        "detection_error": Statistic("detection error, %", ".2f", "a detection error of {:.1f}%"),
    }
    identifying_key = "detection_error"
    has_heavy_tails = True
    has_fixed_shape = False

    def __init__(self, form: ScoreForm) -> None:
        super().__init__()
        self._form = form

    def to_rows[Array: Any](self, output: Array) -> Array:
        return output[None] if output.ndim == 2 else output

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        pairs = zip(output.astype(np.float64), reference.astype(np.float64), strict=True)
        return {"detection_error": np.array([self._compare_image(*pair) for pair in pairs])}

    def _compare_image(self, output: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
        """The error and the total weight. A detection weighs its squared score, and a pair shares the lesser by IoU."""
        (boxes, weights, classes), (other_boxes, other_weights, other_classes) = map(self._decode, (output, reference))
        shared = _compute_iou(boxes, other_boxes) * (classes[:, None] == other_classes)
        shared *= np.minimum(weights[:, None], other_weights)
        total, matched = weights.sum() + other_weights.sum(), 0.0
        while shared.any():
            row, column = np.unravel_index(shared.argmax(), shared.shape)
            matched += 2 * shared[row, column]
            shared[row], shared[:, column] = 0.0, 0.0
        return total - matched, total

    def _decode(self, detections: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The corners, weights and classes of the most confident detections."""
        probabilities = self._compute_probabilities(detections)
        boxes, scores, classes = detections[:, :4], probabilities.max(1), probabilities.argmax(1)
        if self._form != "ranked":
            boxes = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
        elif detections.shape[1] > 5:
            classes = detections[:, 5]
        top = np.argsort(-scores, kind="stable")[:_MAX_DETECTION_COUNT]
        return boxes[top], scores[top] ** 2, classes[top]

    def _compute_probabilities(self, detections: np.ndarray) -> np.ndarray:
        """Of each class but the background."""
        scores = detections[..., 4:]
        if self._form == "softmax":
            return np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))[..., :-1]
        return scores[..., :1] if self._form == "ranked" else np.exp(-np.logaddexp(0, -scores))

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        return estimate_mean(100 * values[:, 0] / (values[:, 1].mean() or 1.0), 0.0, 100.0)

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return (estimates["detection_error"].value / _MAX_ERROR_PERCENT) ** 2

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        """To first order, a detection's error is the relative change of its score and of its box's edges."""
        probabilities = self._compute_probabilities(output)
        scores, is_top = (
            probabilities.max(2, keepdims=True),
            np.arange(output.shape[2] - 4) == probabilities.argmax(2)[..., None],
        )
        if self._form == "ranked":
            sizes, log_score_gradient = output[..., 2:4] - output[..., :2], is_top / scores.clip(1e-6)
        elif self._form == "softmax":
            background = 1 - probabilities.sum(2, keepdims=True)
            sizes, log_score_gradient = output[..., 2:4], is_top - np.concatenate([probabilities, background], 2)
        else:
            sizes, log_score_gradient = output[..., 2:4], is_top * (1 - scores)
        sizes = np.tile(sizes.clip(_MIN_BOX_SIZE * sizes.max() + 1e-12), 2)
        direction = np.concatenate([_BOX_GAIN * signs[..., :4] / sizes, signs[..., 4:5] * log_score_gradient], 2)
        weights = scores**2 / (scores**2).sum(1, keepdims=True).clip(1e-30)
        return direction * np.sqrt(weights) / (_MAX_ERROR_PERCENT / 100)

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor:
        """Detections are paired by index here, which holds for a student that starts near its teacher."""
        count = min(output.shape[1], reference.shape[1])
        expected = reference[:, :count]
        if not count:
            return 0.0 * output.sum()
        error = output[:, :count] - expected
        rows = expected.detach().cpu().numpy()
        scaled = error * error.new_tensor(self.scale_probe(np.ones_like(rows), rows))
        squares = scaled[..., :4].square().sum(2) + scaled[..., 4:].sum(2).square()
        return MAX_KL * squares.sum(1).mean()


class DetectionPart(OutputMetric):
    """Boxes or class indices, which are judged together with their scores."""

    statistics: ClassVar = {}
    identifying_key = ""
    has_fixed_shape = False

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        return {}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return 0.0

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        return np.zeros_like(signs)

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> None:
        return None


def _compute_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Equal boxes have 1, even if they are empty."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    intersections = sides.clip(0).prod(2)
    areas, other_areas = ((x[:, 2:] - x[:, :2]).clip(0).prod(1) for x in (boxes, others))
    iou = intersections / (areas[:, None] + other_areas - intersections).clip(1e-30)
    return np.where((boxes[:, None] == others).all(2), 1.0, iou)
