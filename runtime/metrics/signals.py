"""The metric of a signal whose length depends on the data, such as synthesized speech.

Two such signals are not aligned, so only their lengths and average spectra are compared. That shows a broken file, but
is too weak to choose bit rates by.
"""

from typing import ClassVar

import numpy as np

from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_root_mean
from onnxpress.runtime.metrics.output_metric import Estimates, Measurements, Statistic, Tensor
from onnxpress.runtime.metrics.values import ValueMetric

_MAX_LENGTH_ERROR_PERCENT, _MAX_SPECTRUM_ERROR_DB = 3.0, 1.0
_BAND_COUNT = 16
_MIN_RELATIVE_POWER = 1e-6  # A band 60 dB below the strongest counts as silent.


class SignalMetric(ValueMetric):
    """Floats along the last axis. Sensitivity treats them as plain values."""

    statistics: ClassVar = {
        "spectrum_error": Statistic("spectrum error, dB", ".2f", "a spectrum error of {:.1f} dB"),
        "length_error": Statistic("length error, %", ".2f"),
    }
    identifying_key = "spectrum_error"
    has_fixed_shape = False

    def __init__(self) -> None:
        super().__init__(channel_axis=0)

    def compare_to_labels(self, output: np.ndarray, labels: np.ndarray) -> Measurements:
        return {}

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        actual, expected = _compute_band_powers(output), _compute_band_powers(reference)
        floor = _MIN_RELATIVE_POWER * expected.max(1, keepdims=True) + 1e-30
        length_error = 100 * (output.size - reference.size) / max(reference.size, 1)
        return {
            "spectrum_error": np.square(10 * np.log10((actual + floor) / (expected + floor))).mean(1),
            "length_error": np.full(len(reference), length_error**2),
        }

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        return estimate_root_mean(values)

    def estimate_extremes(self, measurements: Measurements) -> dict[str, Estimate]:
        return {}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        spectrum_error, length_error = estimates["spectrum_error"].value, estimates["length_error"].value
        return max(spectrum_error / _MAX_SPECTRUM_ERROR_DB, length_error / _MAX_LENGTH_ERROR_PERCENT) ** 2

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        return cls.compute_mean_loss(estimates)

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor:
        if output.shape != reference.shape:
            return 0.0 * output.sum()
        return super().compute_distillation_loss(output, reference, temperature)


def _compute_band_powers(signals: np.ndarray) -> np.ndarray:
    """(samples, bands), in bands of equal width."""
    length = max(signals[0].size, 2 * _BAND_COUNT)
    powers = np.abs(np.fft.rfft(signals.reshape(len(signals), -1).astype(np.float64), length)) ** 2 / length
    return np.stack([band.mean(1) for band in np.array_split(powers, _BAND_COUNT, 1)], 1)
