"""Reduces a file's accuracy to one loss, which is at most 1 if every output is within its tolerance."""

from collections.abc import Sequence

import numpy as np

from onnxpress.runtime.metrics.detections import DetectionPart
from onnxpress.runtime.metrics.evaluation import Accuracy
from onnxpress.runtime.metrics.generated_text import NextTokenMetric, TranscriptMetric, find_generative_metric
from onnxpress.runtime.metrics.output_kinds import METRIC_TYPES
from onnxpress.runtime.metrics.output_metric import MAX_KL, Estimates, OutputMetric

_SMALL_SAMPLE_COUNT = 10  # On this many samples the loss counts double: few samples cannot show that a file is safe.
_LARGE_DROP_POINTS, _SEVERE_LOSS = 2.0, 20.0  # Beyond either, the user is told before anything else.
_LARGE_WORD_DISAGREEMENT = 5.0  # In percent. Without transcripts, this stands in for a large drop.
_MAX_UNEXPLAINED_VARIANCE = 0.8  # Beyond this fraction of the reference's variance, a file counts as broken.


def compute_loss(accuracy: Accuracy) -> float:
    """The loss of the worst output, relative to the near-lossless tolerance."""
    return max(_find_metric(estimates).compute_loss(estimates) for estimates in accuracy.outputs.values())


def compute_safe_loss(accuracy: Accuracy) -> float:
    """`compute_loss`, with a margin that grows as the samples become fewer.

    A generative model's sample holds many tokens, so its margin is that of the KL divergence's interval.
    """
    outputs = accuracy.outputs.values()
    if all(map(find_generative_metric, outputs)):
        return max(estimates["token_kl"].high for estimates in outputs) / MAX_KL
    return compute_loss(accuracy) * (1 + _SMALL_SAMPLE_COUNT / accuracy.samples)


def compute_drop_loss(accuracy: Accuracy, max_drop: float) -> float:
    """The loss where class scores may lose `max_drop` points, and other outputs keep their tolerances.

    With the user's metric, only that counts, by the upper end of its drop's interval.
    """
    if accuracy.metric:
        drop = accuracy.metric["drop"]
        return max(drop.value, drop.high, 0.0) / max_drop
    outputs = accuracy.outputs.values()
    return max(_find_metric(estimates).compute_drop_loss(estimates, max_drop) for estimates in outputs)


def describe_large_loss(accuracy: Accuracy) -> str | None:
    """A warning, if more than 2 points are lost or an output is far from the reference."""
    for estimates in accuracy.outputs.values():
        is_speech = find_generative_metric(estimates) is TranscriptMetric
        key = "drop" if "drop" in estimates else "estimated_drop"
        if is_speech and key != "drop":
            if (disagreement := estimates["word_disagreement"].value) > _LARGE_WORD_DISAGREEMENT:
                return f"this file changes {disagreement:.1f}% of the words that the original transcribes"
        elif key in estimates and (drop := estimates[key]).value > _LARGE_DROP_POINTS:
            points = f"{'an estimated ' * (key != 'drop')}{drop.value:.1f} points [{drop.low:.1f}, {drop.high:.1f}]"
            return f"this file adds {points} of word error" if is_speech else f"this file loses {points} of accuracy"
    is_severe = any(_find_metric(x).compute_mean_loss(x) > _SEVERE_LOSS for x in accuracy.outputs.values())
    return "this file's outputs are far from the original's; relax the goal" if is_severe else None


def beats_mean_baseline(outputs: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> bool:
    """Whether batches of an output predict the reference clearly better than the reference's own mean does."""
    pairs = [(y, z) for y, z in zip(outputs, references, strict=True) if y.shape == z.shape and z.size and z.ndim]
    if not pairs or references[0].dtype.kind != "f":
        return True
    is_ragged = len({y.shape[1:] for y, _ in pairs}) > 1
    output, reference = (np.concatenate(arrays, None if is_ragged else 0) for arrays in zip(*pairs, strict=True))
    output, reference = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (output, reference))
    variance = max(reference.var(0).mean(), 1e-4 * np.square(reference).mean())
    return bool(np.square(output - reference).mean() <= _MAX_UNEXPLAINED_VARIANCE * variance)


def _find_metric(estimates: Estimates) -> type[OutputMetric | NextTokenMetric]:
    if generative_metric := find_generative_metric(estimates):
        return generative_metric
    return next((metric for metric in METRIC_TYPES if metric.identifying_key in estimates), DetectionPart)
