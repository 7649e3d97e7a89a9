"""Infers the kind of each output from its shape, its values and the labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from onnxpress.runtime.data.labels import are_binary, to_class_indices
from onnxpress.runtime.metrics.output_kinds import BINARY_KINDS, CLASS_KINDS, DETECTION_PARTS, OutputKind, create_metric
from onnxpress.runtime.metrics.values import get_channel_axis
from onnxpress.runtime.tensor_spec import AxisKind

_EMBEDDING_NAME = re.compile(r"(last_hidden_state|pooler_output|embeds|embeddings?)$")
_MAX_PROBABILITY_OVERSHOOT = 0.5  # A linear output that was regressed on zeros and ones leaves 0..1 by less than this.


def infer_output_kinds(
    outputs: Mapping[str, np.ndarray],
    labels: np.ndarray | None,
    declared_kinds: Mapping[str, OutputKind],
    confirm_binary_labels: Callable[[], bool] = lambda: True,
) -> dict[str, OutputKind]:
    """Each output's kind. Unless one is declared as class scores, the one that best predicts `labels` is.

    Args:
        confirm_binary_labels: Called if `labels` are zeros and ones: whether the rest of the data's are too.
    """
    declared_kinds = {**(_find_detections(outputs) if not declared_kinds else {}), **declared_kinds}
    kinds: dict[str, OutputKind] = {
        name: declared_kinds.get(name, "values")
        if output.dtype.kind == "f" or declared_kinds.get(name) in ("row_set", "box_classes")
        else "integers"
        for name, output in outputs.items()
    }
    undeclared = {
        name: y for name, y in outputs.items() if kinds[name] == "values" and name not in declared_kinds and y.size
    }
    if labels is not None and not any(create_metric(kind).is_classification for kind in kinds.values()):
        accuracies = {
            (name, kind): _compute_accuracy(kind, output, labels)
            for name, output in undeclared.items()
            for kind in _list_kinds_for_labels(output, labels)
            if kind not in BINARY_KINDS or confirm_binary_labels()
        }
        if accuracies:
            name, kind = max(accuracies, key=accuracies.__getitem__)
            kinds[name] = kind
    for name, output in undeclared.items():
        if kinds[name] == "values" and output.ndim > 2 and (axis := _find_normalized_axis(output)):
            kinds[name] = _get_class_kind(output, axis)
    return kinds


def refine_kind(kind: OutputKind, axes: Sequence[AxisKind]) -> OutputKind:
    """The kind that suits an output whose sizes vary along `axes`. Channels and classes lie along a static axis."""
    if kind.endswith("_detections") or kind in DETECTION_PARTS:
        return kind
    if "data" in axes:
        return "signal" if kind == "values" and axes.index("data") == len(axes) - 1 > 0 else "row_set"
    if set(axes[1:]) <= {"static"}:
        return kind
    is_first_static, is_last_static = axes[1] == "static", axes[-1] == "static"
    if kind == "values" and (not is_first_static or len(axes) == 3):
        return (
            "channels_first_values"
            if is_first_static
            else "channels_last_values"
            if is_last_static
            else "pooled_values"
        )
    if kind in BINARY_KINDS and not is_first_static:
        return cast(OutputKind, f"pooled_{kind}")
    if kind in CLASS_KINDS and not is_first_static:
        return cast(OutputKind, f"token_{kind}") if is_last_static else "pooled_values"
    return kind


def _find_detections(outputs: Mapping[str, np.ndarray]) -> dict[str, OutputKind]:
    """The kinds of a detector's outputs, which are recognized by their usual names and shapes."""

    def find_output(suffixes: str | tuple[str, ...], accepts: Callable[[tuple[int, ...]], bool]) -> str | None:
        names = [name for name, y in outputs.items() if name.lower().endswith(suffixes) and accepts(y.shape)]
        return min(names, key=len, default=None)

    if not (boxes := find_output("boxes", lambda shape: len(shape) in (2, 3) and shape[-1] == 4)):
        return {}
    leading = outputs[boxes].shape[:-1]
    if scores := find_output("scores", lambda shape: shape == leading):
        classes = find_output(("labels", "classes"), lambda shape: shape == leading)
        kinds: dict[str, OutputKind] = {boxes: "boxes", scores: "ranked_detections"}
        return {**kinds, classes: "box_classes"} if classes else kinds
    if boxes.endswith("pred_boxes") and (logits := find_output("logits", lambda shape: shape[:-1] == leading)):
        has_background = (outputs[logits].argmax(-1) == outputs[logits].shape[-1] - 1).mean() > 0.5
        return {boxes: "boxes", logits: "softmax_detections" if has_background else "sigmoid_detections"}
    return {}


def infer_score_kind(output: np.ndarray, labels: np.ndarray | None, is_multi_label: bool = False) -> OutputKind:
    """The kind of an output that is known to hold scores."""
    if is_multi_label or output.ndim < 2 or (output.shape[1] == 1 and get_channel_axis(output.shape) == 1):
        return _get_binary_kind(output)
    kinds = [] if labels is None else _list_kinds_for_labels(output, labels)
    if kinds and labels is not None:
        return max(kinds, key=lambda kind: _compute_accuracy(kind, output, labels))
    axis = _find_normalized_axis(output) or (1 if has_class_score_shape(output) else get_channel_axis(output.shape))
    return _get_class_kind(output, axis) if output.shape[axis] > 1 else _get_binary_kind(output)


def has_class_score_shape(output: np.ndarray) -> bool:
    """Whether `output` has several floats for each sample, all along axis 1."""
    return output.dtype.kind == "f" and output.ndim >= 2 and output[0].size == output.shape[1] > 1


def _list_kinds_for_labels(output: np.ndarray, labels: np.ndarray) -> list[OutputKind]:
    """The kinds of classifier whose output and labels have these forms."""
    if not output.ndim or len(output) != len(labels) or to_class_indices(labels.ravel()) is None:
        return []
    if labels.size == output.size:
        if not are_binary(labels):
            return []
        if has_class_score_shape(output) and (labels.reshape(len(labels), -1).sum(1) == 1).all():
            return [_get_class_kind(output, 1)]
        may_be_regressed = np.abs(output - 0.5).max() < 0.5 + _MAX_PROBABILITY_OVERSHOOT
        return [_get_binary_kind(output), "binary_probabilities"] if may_be_regressed else [_get_binary_kind(output)]
    kinds = [_get_class_kind(output, 1)] if output.ndim > 1 and labels.size * output.shape[1] == output.size else []
    # A CTC model has fewer labels than frames.
    is_sequence = output.ndim == 3 and labels.ndim == 2 and 1 < labels.shape[1] <= output.shape[1]
    if is_sequence and labels.dtype.kind != "f" and labels.max() < output.shape[2]:
        kinds.append(_get_class_kind(output, 2))
    return kinds


def _compute_accuracy(kind: OutputKind, output: np.ndarray, labels: np.ndarray) -> float:
    """The fraction of `labels` that `output` predicts, if it is of this `kind`."""
    if kind in BINARY_KINDS:
        predictions = output > (0.5 if kind == "binary_probabilities" else 0.0)
    else:
        predictions = output.argmax(1 if kind in CLASS_KINDS else 2)
    return float((predictions.ravel() == labels.ravel()).mean()) if predictions.size == labels.size else 0.0


def _find_normalized_axis(output: np.ndarray) -> int | None:
    """The class axis of a softmax or log-softmax: 1, or the last of three."""

    axes = [axis for axis in ((1, 2) if output.ndim == 3 else (1,)) if output.shape[axis] > 1]
    return next((axis for axis in axes if _is_normalized(output, axis)), None)


def _is_normalized(output: np.ndarray, axis: int) -> bool:
    """Positions that are all zeros are padding between samples of different sizes."""
    probabilities = output if output.min() >= 0 else np.exp(output.clip(max=1.0))
    return bool(output.any()) and np.allclose(probabilities.sum(axis)[output.any(axis)], 1, atol=1e-3)


def recognize_conventional_kind(outputs: Mapping[str, np.ndarray]) -> str | None:
    """`scores` or `embedding`, if the usual names or a softmax show that for a file without a configuration."""
    if all(_EMBEDDING_NAME.search(name) for name in outputs):
        return "embedding"
    (name, y), *others = outputs.items()
    has_classes = not others and y.dtype.kind == "f" and y.ndim > 1 and y.size and y.shape[-1] > 1
    return "scores" if has_classes and (name == "logits" or _find_normalized_axis(y)) else None


def _get_class_kind(output: np.ndarray, axis: int) -> OutputKind:
    if output.min() >= 0 and _is_normalized(output, axis):
        return "probabilities" if axis == 1 else "token_probabilities"
    return "scores" if axis == 1 else "token_scores"


def _get_binary_kind(output: np.ndarray) -> OutputKind:
    return "binary_probabilities" if output.min() >= 0 and output.max() <= 1 else "binary_scores"
