"""Finds the kind of each of a model's outputs, and its class names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from onnxpress.compressor.data.input_options import OutputKindOption
from onnxpress.compressor.graph.flat_model import FlatModel, run_example
from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.compressor.models.binding import BoundModel, takes_token_ids
from onnxpress.compressor.models.loading import LoadedModel
from onnxpress.runtime.data.class_order import infer_classes
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.metrics.kind_inference import has_class_score_shape, infer_output_kinds, infer_score_kind
from onnxpress.runtime.metrics.output_kinds import BINARY_KINDS, CLASS_KINDS, OutputKind
from onnxpress.runtime.validation import check_choice


@dataclass(frozen=True)
class OutputDescription:
    """`dataset` has its string labels mapped to `classes` where that is possible."""

    kinds: dict[str, OutputKind]
    classes: tuple[str, ...] | None
    dataset: Dataset
    notes: tuple[str, ...]


def describe_outputs(
    loaded: LoadedModel,
    bound: BoundModel,
    requested_kind: OutputKindOption | None,
    classes: tuple[str, ...] | None,
    is_labelled: bool,
) -> OutputDescription:
    """`classes` are the user's. If `is_labelled`, string labels must match the model's classes."""
    model, dataset, outputs, labels = bound.model, bound.dataset, bound.outputs, bound.labels
    declared_kinds = _get_declared_kinds(outputs, labels, requested_kind, loaded.output_kind)
    if takes_token_ids(bound.specs):
        declared_kinds |= _find_per_token_outputs(model, bound.example_inputs, requested_kind or loaded.output_kind)
    kinds = infer_output_kinds(outputs, labels, declared_kinds, dataset.has_binary_labels)
    class_counts = [outputs[name].shape[1] for name, kind in kinds.items() if kind in CLASS_KINDS]
    class_counts += [2 for name, kind in kinds.items() if kind in BINARY_KINDS and outputs[name][0].size == 1]
    class_count = next(iter(class_counts), None)

    def predict_class(inputs: Sequence[np.ndarray]) -> int:
        batch = tuple(torch.tensor(x.repeat(len(bound.example_inputs[0]), 0)) for x in inputs)
        return next(int(y[0].argmax()) for name, y in run_example(model, batch).items() if kinds[name] in CLASS_KINDS)

    notes = []
    has_array_labels = labels is not None and not dataset.string_labels
    if not (requested_kind or loaded.output_kind or is_labelled or has_array_labels):
        ambiguous = (name for name, kind in kinds.items() if kind == "values" and has_class_score_shape(outputs[name]))
        if name := next(ambiguous, None):
            notes.append(f"{name} is compared as plain values; if it is scores or an embedding, set --output-kind")
    classes = classes or loaded.classes
    if classes and class_count and len(classes) != class_count:
        raise ValueError(f"{len(classes)} class names were given, but the model scores {class_count} classes")
    if (string_labels := dataset.string_labels) and (class_count or is_labelled):
        class_count = class_count or 2  # A single score stands for two classes.
        classes = classes or infer_classes(dataset, class_count, predict_class, is_labelled)
        if is_labelled and not classes:
            raise ValueError(f"{string_labels}, but the model scores {class_count} classes")
        if is_labelled or not loaded.classes or string_labels.is_subset_of(classes or ()):
            dataset = dataset.encode_labels(classes)
    return OutputDescription(kinds, classes, dataset, tuple(notes))


def _find_per_token_outputs(model: FlatModel, example_inputs: Inputs, kind: str | None) -> dict[str, OutputKind]:
    """The kinds of the outputs that have one row per token. An embedding is compared per token in any case."""
    shorter = run_example(model, tuple(x[:, :-1] if x.shape == example_inputs[0].shape else x for x in example_inputs))
    return {
        name: "token_scores" if kind == "scores" and y.ndim == 3 else "token_values"
        for name, y in run_example(model, example_inputs).items()
        if y.shape[1:2] != shorter[name].shape[1:2] and y.is_floating_point() and kind != "embedding"
    }


def _get_declared_kinds(
    outputs: dict[str, np.ndarray], labels: np.ndarray | None, requested: OutputKindOption | None, known: str | None
) -> dict[str, OutputKind]:
    """The output kinds from the user or the model's config. Scores are the outputs with one row of them, if any has."""
    if requested:
        check_choice("output_kind", requested, OutputKindOption)
    kind = requested or known or ""
    if kind.endswith("_detections"):
        detections: dict[str, Any] = {"logits": kind, "pred_boxes": "boxes"}
        return detections if detections.keys() <= outputs.keys() else {}
    if kind not in ("scores", "multi-label"):
        return dict.fromkeys(outputs, cast(OutputKind, kind)) if kind else {}
    names = [name for name, output in outputs.items() if has_class_score_shape(output)]
    names = names or (list(outputs) if requested or len(outputs) == 1 else [])
    return {name: infer_score_kind(outputs[name], labels, kind == "multi-label") for name in names}
