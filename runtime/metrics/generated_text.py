"""The statistics and tolerances of a generative model's output: next-token distributions, and transcripts.

Each statistic is a ratio of sums over tokens or words. Its interval treats a window or a clip as one observation.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from onnxpress.runtime.metrics.class_scores import POINTS_PER_KL, ClassScoreMetric, correct_by_labels
from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_ratio
from onnxpress.runtime.metrics.output_metric import MAX_KL, Estimates, Statistic

_CHUNK_ELEMENT_COUNT = 2**19  # Logits per chunk, so that the temporary arrays stay in the CPU cache.
_MIN_LOG_PROBABILITY = -80.0  # Keeps masked tokens finite, and their probabilities normal float32 numbers.
_MAX_LOG_PERPLEXITY = 700.0  # The upper end of a wide interval must not overflow.
_LOG_KEYS = ("perplexity", "reference_perplexity", "perplexity_ratio")
_SIGNED_KEYS = ("drop", "perplexity_ratio")
_PERCENTAGE_KEYS = ("top1", "reference_top1", "agreement")
_TOKEN_STATISTICS = {
    "token_kl": Statistic("KL per token", ".4f"),
    "agreement": ClassScoreMetric.statistics["agreement"],
}


class NextTokenMetric:
    """The tolerances of next-token distributions. The members mean what those of `OutputMetric` do."""

    statistics: ClassVar = {
        **_TOKEN_STATISTICS,
        "perplexity": Statistic("perplexity", ".2f"),
        "perplexity_ratio": Statistic("perplexity ratio", ".3f"),
        "top1": Statistic("next-token accuracy, %", ".2f"),
        "drop": Statistic("accuracy lost, points", ".2f", "{:.1f} points of next-token accuracy lost"),
        "estimated_drop": ClassScoreMetric.statistics["estimated_drop"],
    }
    identifying_keys: ClassVar = {"token_kl", "perplexity"}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return estimates["token_kl"].value / MAX_KL

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        return cls.compute_mean_loss(estimates)

    @classmethod
    def compute_drop_loss(cls, estimates: Estimates, max_drop: float) -> float:
        """The estimated drop plus its standard error, since a search tends to pick the trial that was lucky."""
        estimated = estimates["estimated_drop"]
        # Where the next token is uncertain, a changed prediction costs little, so the KL divergence is bounded too.
        drop = max((estimated.value + estimated.high) / 2, POINTS_PER_KL * estimates["token_kl"].value)
        return max(correct_by_labels(drop, estimates), 0.0) / max_drop


class TranscriptMetric(NextTokenMetric):
    """The tolerances of a speech recognizer, whose `drop` is the word error added."""

    statistics: ClassVar = {
        "word_error": Statistic("word error, %", ".2f"),
        "drop": Statistic("word error added, points", ".2f", "{:.1f} points of word error added"),
        "word_disagreement": Statistic("word error against the reference, %", ".2f", "{:.1f}% of the words changed"),
        **_TOKEN_STATISTICS,
    }
    identifying_keys: ClassVar = {"word_error", "word_disagreement"}

    @classmethod
    def compute_drop_loss(cls, estimates: Estimates, max_drop: float) -> float:
        """The changed words bound the errors added. The KL divergence stands in for them where few words change."""
        drop = max(estimates["word_disagreement"].value, POINTS_PER_KL * estimates["token_kl"].value)
        return max(correct_by_labels(drop, estimates), 0.0) / max_drop


def find_generative_metric(estimates: Estimates) -> type[NextTokenMetric] | None:
    return next((x for x in (TranscriptMetric, NextTokenMetric) if x.identifying_keys & estimates.keys()), None)


class GenerationAccumulator:
    """Collects one sum and one count per sample and statistic, so its memory does not grow with the vocabulary."""

    def __init__(self) -> None:
        self._observations: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def add_logits(self, logits: np.ndarray, reference: np.ndarray | None, labels: np.ndarray | None) -> None:
        """Add one sample's logits of shape (tokens, vocabulary). `labels` are the tokens that they should predict."""
        chunk_length = max(_CHUNK_ELEMENT_COUNT // logits.shape[1], 1)
        sums: dict[str, float] = defaultdict(float)
        for start in range(0, len(logits), chunk_length):
            chunks = (None if x is None else x[start : start + chunk_length] for x in (reference, labels))
            for key, values in _compare_logits(logits[start : start + chunk_length], *chunks).items():
                sums[key] += float(values.sum(dtype=np.float64))
        for key, total in sums.items():
            self._observations[key].append((total, len(logits)))

    def add_words(self, words: Sequence[str], reference: Sequence[str] | None, label: Sequence[str] | None) -> None:
        """Add one clip's transcripts: the file's, the reference file's, and the true one."""
        if reference is not None:
            self._observations["word_disagreement"].append((100 * count_word_errors(words, reference), len(reference)))
        if label is not None:
            errors = {"word_error": count_word_errors(words, label)}
            if reference is not None:
                errors["reference_word_error"] = count_word_errors(reference, label)
                errors["drop"] = errors["word_error"] - errors["reference_word_error"]
            for key, error_count in errors.items():
                self._observations[key].append((100 * error_count, len(label)))

    def compute_metrics(self) -> dict[str, Estimate]:
        estimates = {}
        for key, observations in self._observations.items():
            sums, counts = np.array(observations, np.float64).T
            bounds = (-math.inf if key in _SIGNED_KEYS else 0.0, 100.0 if key in _PERCENTAGE_KEYS else math.inf)
            estimate = estimate_ratio(sums, counts, *bounds, counts_events="word" in key or key == "drop")
            if key in _LOG_KEYS:
                estimate = Estimate(*(math.exp(min(x, _MAX_LOG_PERPLEXITY)) for x in vars(estimate).values()))
            estimates[key] = estimate
        return estimates


def count_word_errors(words: Sequence[str], expected: Sequence[str]) -> int:
    """The Levenshtein distance between two sequences of words."""
    distances = list(range(len(expected) + 1))
    for row_index, word in enumerate(words, 1):
        previous, distances = distances, [row_index]
        for index, expected_word in enumerate(expected):
            distances.append(min(previous[index] + (word != expected_word), previous[index + 1] + 1, distances[-1] + 1))
    return distances[-1]


def _compare_logits(
    logits: np.ndarray, reference: np.ndarray | None, labels: np.ndarray | None
) -> dict[str, np.ndarray]:
    """One value per token, by statistic key. A perplexity is given as its logarithm."""
    rows, actual, predictions = np.arange(len(logits)), _log_softmax(logits), logits.argmax(1)
    values: dict[str, np.ndarray] = {}
    if labels is not None:
        values |= {"perplexity": -actual[rows, labels], "top1": 100 * (predictions == labels)}
    if reference is None:
        return values
    expected, expected_predictions = _log_softmax(reference), reference.argmax(1)
    probabilities = np.exp(expected)
    values |= {
        "token_kl": np.vecdot(probabilities, expected - actual).clip(0),
        "agreement": 100 * (predictions == expected_predictions),
        "estimated_drop": 100 * (probabilities[rows, expected_predictions] - probabilities[rows, predictions]),
    }
    if labels is not None:
        values["reference_perplexity"] = -expected[rows, labels]
        values["perplexity_ratio"] = values["perplexity"] - values["reference_perplexity"]
        values["reference_top1"] = 100 * (expected_predictions == labels)
        values["drop"] = values["reference_top1"] - values["top1"]
    return values


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """In float32, which takes a fraction of float64's time on a large vocabulary."""
    shifted = (logits - logits.max(1, keepdims=True)).astype(np.float32, copy=False).clip(_MIN_LOG_PROBABILITY)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
