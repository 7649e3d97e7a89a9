"""The table from an output's kind to its metric."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from onnxpress.runtime.metrics.class_scores import BinaryScoreMetric, ClassScoreMetric
from onnxpress.runtime.metrics.detections import DetectionMetric, DetectionPart
from onnxpress.runtime.metrics.embeddings import EmbeddingMetric
from onnxpress.runtime.metrics.generated_text import find_generative_metric
from onnxpress.runtime.metrics.integers import IntegerMetric
from onnxpress.runtime.metrics.output_metric import Estimates, OutputMetric, Statistic
from onnxpress.runtime.metrics.row_sets import RowSetMetric
from onnxpress.runtime.metrics.signals import SignalMetric
from onnxpress.runtime.metrics.values import ValueMetric

OutputKind = Literal[
    "scores",
    "probabilities",
    "token_scores",
    "token_probabilities",
    "binary_scores",
    "binary_probabilities",
    "embedding",
    "values",
    "token_values",
    "integers",
    "pooled_binary_scores",
    "pooled_binary_probabilities",
    "pooled_values",
    "channels_first_values",
    "channels_last_values",
    "row_set",
    "signal",
    "softmax_detections",
    "sigmoid_detections",
    "ranked_detections",
    "boxes",
    "box_classes",
]
"""These names are stored in a file's metadata."""
CLASS_KINDS = ("scores", "probabilities")  # Those whose classes lie along axis 1.
DETECTION_PARTS = ("boxes", "box_classes")
BINARY_KINDS = ("binary_scores", "binary_probabilities")

METRIC_FACTORIES: dict[OutputKind, Callable[[], OutputMetric]] = {
    "scores": ClassScoreMetric,
    "probabilities": partial(ClassScoreMetric, are_probabilities=True),
    "token_scores": partial(ClassScoreMetric, is_per_token=True),
    "token_probabilities": partial(ClassScoreMetric, is_per_token=True, are_probabilities=True),
    "binary_scores": BinaryScoreMetric,
    "binary_probabilities": partial(BinaryScoreMetric, are_probabilities=True),
    "embedding": EmbeddingMetric,
    "row_set": RowSetMetric,
    "signal": SignalMetric,
    "values": ValueMetric,
    "token_values": partial(ValueMetric, is_per_token=True),
    "integers": IntegerMetric,
    "pooled_binary_scores": partial(BinaryScoreMetric, is_pooled=True),
    "pooled_binary_probabilities": partial(BinaryScoreMetric, are_probabilities=True, is_pooled=True),
    "pooled_values": partial(ValueMetric, channel_axis=0),
    "channels_first_values": partial(ValueMetric, channel_axis=1),
    "channels_last_values": partial(ValueMetric, channel_axis=-1),
    "softmax_detections": partial(DetectionMetric, "softmax"),
    "sigmoid_detections": partial(DetectionMetric, "sigmoid"),
    "ranked_detections": partial(DetectionMetric, "ranked"),
    "boxes": DetectionPart,
    "box_classes": DetectionPart,
}


def create_metric(kind: OutputKind) -> OutputMetric:
    return METRIC_FACTORIES[kind]()


METRIC_TYPES = tuple(dict.fromkeys(type(create_metric(kind)) for kind in METRIC_FACTORIES))
STATISTICS = {key: statistic for metric in METRIC_TYPES for key, statistic in metric.statistics.items()}


def get_statistics(estimates: Estimates) -> Mapping[str, Statistic]:
    """How one output's statistics are displayed, in their order."""
    return metric.statistics if (metric := find_generative_metric(estimates)) else STATISTICS


def find_headline_key(estimates: Estimates) -> str | None:
    """The key of the statistic that best summarizes one output."""
    statistics = get_statistics(estimates)
    return next((key for key, statistic in statistics.items() if statistic.headline and key in estimates), None)


def merge_detections[Array: Any](
    kinds: Collection[OutputKind], outputs: Sequence[Array], concatenate: Callable[..., Array]
) -> list[Array]:
    """`outputs`, in which a detector's scores are replaced by the one array that `DetectionMetric` takes."""
    by_kind = dict(zip(kinds, outputs, strict=True))

    def merge(scores: Array) -> Array:
        parts = [by_kind["boxes"], scores, *([by_kind["box_classes"]] if "box_classes" in by_kind else [])]
        return concatenate([part if part.ndim == parts[0].ndim else part[..., None] for part in parts], -1)

    return [merge(y) if kind.endswith("_detections") else y for kind, y in zip(kinds, outputs, strict=True)]
