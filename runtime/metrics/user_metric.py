"""`--metric`: the user's own measure of quality, with paired bootstrap intervals."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metrics.confidence_intervals import Estimate

MetricFunction = Callable[[Any, np.ndarray | None], float]
"""Maps outputs and labels to a number; higher is better. Outputs are one array, or a dict of arrays by name."""

_RESAMPLE_COUNT = 400  # Ten resamples then lie beyond each end of the interval.


class UserMetricAccumulator:
    """Collects whole outputs, since a metric such as AUC or NDCG is no mean over samples."""

    def __init__(self, function: MetricFunction, output_names: Sequence[str]) -> None:
        self._function, self._output_names = function, output_names
        self._batches: list[tuple[np.ndarray, np.ndarray | None, Sequence[np.ndarray]]] = []

    def add(
        self,
        indices: np.ndarray,
        labels: np.ndarray | None,
        outputs: Sequence[np.ndarray],
        reference_outputs: Sequence[np.ndarray],
    ) -> None:
        """`indices` are the samples' positions in the dataset. `reference_outputs` is empty without a reference."""
        if any(output.shape[:1] != indices.shape for output in outputs):
            raise ValueError("--metric needs outputs with one row per sample")
        self._batches.append((indices, labels, [*outputs, *reference_outputs]))

    def compute_estimates(self) -> dict[str, Estimate]:
        """The file's `value` and, with a reference, also `reference` and the paired `drop`."""
        indices, label_batches, output_batches = zip(*self._batches, strict=True)
        order = np.concatenate(indices).argsort()
        labels = None if label_batches[0] is None else _concatenate_rows(label_batches)[order]
        arrays = [_concatenate_rows(batches)[order] for batches in zip(*output_batches, strict=True)]
        files = list(itertools.batched(arrays, len(self._output_names), strict=True))

        def score_files(rows: np.ndarray) -> list[float]:
            return [self._call([y[rows] for y in file], None if labels is None else labels[rows]) for file in files]

        scores = score_files(np.arange(len(order)))
        generator = np.random.default_rng(0)
        resampled = []
        for _ in range(_RESAMPLE_COUNT):
            # A resample may leave the metric undefined, as AUC is with one class.
            with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
                resampled.append(score_files(np.sort(generator.integers(len(order), size=len(order)))))
        if len(resampled) < _RESAMPLE_COUNT / 2:
            raise ValueError("the metric fails on most resamples of the data; it must accept repeated rows")
        table = np.array([scores, *resampled]).T
        series = {"value": table[0]} | ({"reference": table[1], "drop": table[1] - table[0]} if len(files) > 1 else {})
        return {key: Estimate(float(x[0]), *np.quantile(x[1:], [0.025, 0.975]).tolist()) for key, x in series.items()}

    def _call(self, outputs: Sequence[np.ndarray], labels: np.ndarray | None) -> float:
        named = outputs[0] if len(outputs) == 1 else dict(zip(self._output_names, outputs, strict=True))
        try:
            score = float(self._function(named, labels))
        except Exception as error:  # The user's code can raise anything.
            raise ValueError(f"the metric failed: {type(error).__name__}: {summarize_error(error)}") from error
        if not math.isfinite(score):
            raise ValueError(f"the metric must return a finite number, but gave {score} on {len(outputs[0])} samples")
        return score


def _concatenate_rows(batches: Sequence[np.ndarray]) -> np.ndarray:
    """All rows in one array. If their shapes differ, as per-token outputs do, it is an array of arrays."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    return np.fromiter(itertools.chain(*batches), object)
