"""The metric of plain float values: each channel's error, relative to a robust estimate of its deviation."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from onnxpress.runtime.data.labels import reshape_labels_like
from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_root_mean, select_tail
from onnxpress.runtime.metrics.output_metric import MAX_KL, Estimates, Measurements, OutputMetric, Statistic, Tensor

_MAX_RELATIVE_ERROR_PERCENT = 3.0  # The tolerance: 0.1% of a channel's variance.
_MAX_TAIL_ERROR_PERCENT = 10.0  # The worst 1% of normal errors are about three times their RMS.
# A sample is an outlier if its squared deviation exceeds this multiple of this quantile: 5.7 sigma if normal.
_OUTLIER_RATIO, _OUTLIER_QUANTILE = 20.0, 0.8
_MAX_DEVIATIONS = 4.0  # A sample further from the mean is measured against this fraction of its own distance.


class ValueMetric(OutputMetric):
    """Floats with channels along `channel_axis`: 1, -1, 0 for a single channel, or None to tell by the shape."""

    statistics: ClassVar = {
        "rmse": Statistic("RMSE", ".4g"),
        "relative_error": Statistic("worst channel's error, %", ".2f", "{:.1f}% error in the worst channel"),
        "tail_error": Statistic("error of the worst 1%, %", ".2f", is_extreme=True),
    }
    identifying_key = "relative_error"

    def __init__(self, is_per_token: bool = False, channel_axis: int | None = None) -> None:
        super().__init__(is_per_token)
        self._channel_axis = channel_axis
        self._scale = RobustScale()

    def to_rows[Array: Any](self, output: Array) -> Array:
        """With a known channel axis, the result has four axes, where `get_channel_axis` is always 1."""
        if self._channel_axis is None:
            return super().to_rows(output)
        if self._channel_axis == 0:
            return output.reshape(len(output), 1, -1, 1)
        if self._channel_axis == 1:
            return output.reshape(*output.shape[:2], -1, 1)
        return output.reshape(len(output), -1, output.shape[-1], 1).swapaxes(1, 2)

    def compare_to_labels(self, output: np.ndarray, labels: np.ndarray) -> Measurements:
        if self._channel_axis == -1 and labels.size == output.size:
            labels = self.to_rows(labels.reshape(len(labels), -1, output.shape[1]))
        if (rows := reshape_labels_like(labels, output)) is None:
            return {}
        return {"rmse": np.square(output.reshape(rows.shape).astype(np.float64) - rows).mean(1)}

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        self._scale.add(reference)
        # An infinity in both, as in masked scores, is no error.
        error = np.subtract(output, reference, out=np.zeros(output.shape), where=output != reference)
        return {"relative_error": np.square(group_by_channel(error)).mean(2)}

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        if key != "relative_error":
            return estimate_root_mean(values)
        relative = values / self._scale.sample_variances
        return estimate_root_mean(100**2 * relative[:, relative.mean(0).argmax()])

    def estimate_extremes(self, measurements: Measurements) -> dict[str, Estimate]:
        relative = measurements["relative_error"] / self._scale.sample_variances
        return {"tail_error": estimate_root_mean(100**2 * select_tail(relative.mean(1)))}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        return (estimates["relative_error"].value / _MAX_RELATIVE_ERROR_PERCENT) ** 2

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        return max(cls.compute_mean_loss(estimates), (estimates["tail_error"].value / _MAX_TAIL_ERROR_PERCENT) ** 2)

    def observe_probe_data(self, output: np.ndarray, softens_scores: bool) -> None:
        self._scale.add(output)

    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        variances = self._scale.compute_variances(*_compute_sample_moments(output))
        shape = [n if axis in (0, get_channel_axis(output.shape)) else 1 for axis, n in enumerate(output.shape)]
        tolerances = np.sqrt(variances).reshape(shape) * _MAX_RELATIVE_ERROR_PERCENT / 100
        return signs / tolerances / np.sqrt(output.size / len(np.atleast_1d(output)))

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor:
        actual, expected = (
            y.reshape(-1, 1) if y.ndim < 2 else y.movedim(get_channel_axis(y.shape), -1).flatten(0, -2)
            for y in (output, reference)
        )
        variances = expected.var(0, correction=0) + 1e-4 * expected.square().mean(0) + 1e-20
        return ((actual - expected).square() / variances).mean() * MAX_KL / (_MAX_RELATIVE_ERROR_PERCENT / 100) ** 2


class RobustScale:
    """The variance that an error is measured against. Add every batch before reading it."""

    def __init__(self) -> None:
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, output: np.ndarray) -> None:
        self._batches.append(_compute_sample_moments(output))

    @cached_property
    def sample_variances(self) -> np.ndarray:
        return self.compute_variances(*self._concatenate_moments())

    def compute_variances(self, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """(samples, channels), for samples with these moments: the channel's variance, or more for an outlier."""
        center, variance = self._channel_moments
        return np.maximum(variance, (variances + np.square(means - center)) / _MAX_DEVIATIONS**2)

    @cached_property
    def _channel_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and variance, without the outliers, which would hide the other samples' errors."""
        means, variances = self._concatenate_moments()
        squares = variances + np.square(means - np.median(means, 0).astype(np.float64))
        typical = np.quantile(squares, _OUTLIER_QUANTILE, 0)
        is_inlier = (squares <= _OUTLIER_RATIO * typical) | (typical == 0)
        center = means.mean(0, np.float64, where=is_inlier)
        variance = (variances + np.square(means - center)).mean(0, where=is_inlier)
        # A nearly constant channel is measured against its magnitude, and a zero channel against the others.
        variance = np.maximum(variance, 1e-8 * center**2)
        return center, np.where(variance > 0, variance, variance.mean() or 1.0)

    def _concatenate_moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = zip(*self._batches, strict=True)
        return np.concatenate(means), np.concatenate(variances)


def _compute_sample_moments(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (samples, channels) means and variances over positions. Non-finite values count as zero."""
    values = group_by_channel(np.where(np.isfinite(output), output, 0))
    return values.mean(2, np.float64), values.var(2, np.float64)


def group_by_channel(output: np.ndarray) -> np.ndarray:
    """`output` as (samples, channels, positions)."""
    output = output.reshape(-1, 1) if output.ndim < 2 else np.moveaxis(output, get_channel_axis(output.shape), 1)
    return output.reshape(*output.shape[:2], math.prod(output.shape[2:]))


def get_channel_axis(shape: Sequence[int]) -> int:
    """Axis 1, except in a three-axis output whose last axis is the shorter."""
    return 2 if len(shape) == 3 and shape[2] < shape[1] else 1
