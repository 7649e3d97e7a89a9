"""The metric of an output whose row count depends on the data: each row is compared with the nearest other one."""

from typing import Any, ClassVar

import numpy as np

from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_percentage
from onnxpress.runtime.metrics.output_metric import Estimates, Measurements, Statistic, Tensor
from onnxpress.runtime.metrics.values import ValueMetric

_MAX_UNMATCHED_PERCENT = 5.0  # A row near a threshold comes and goes with any small error.
_MAX_ROW_WIDTH = 128  # A longer last axis is taken to be the one that varies.
_MAX_ROW_COUNT = 1024  # Of a batch's rows, since matching is quadratic.


class RowSetMetric(ValueMetric):
    statistics: ClassVar = {"unmatched": Statistic("rows without a match, %", ".2f"), **ValueMetric.statistics}
    identifying_key = "unmatched"
    has_fixed_shape = False

    def to_rows[Array: Any](self, output: Array) -> Array:
        is_matrix = output.ndim > 1 and output.shape[-1] <= _MAX_ROW_WIDTH
        return output.reshape(-1, output.shape[-1] if is_matrix else 1)

    def compare_to_labels(self, output: np.ndarray, labels: np.ndarray) -> Measurements:
        return {}

    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements:
        """Rows match if each is the other's nearest, or if they are equal."""
        surplus_count = abs(len(output) - len(reference))
        actual, expected = (y[:_MAX_ROW_COUNT].astype(np.float64) for y in (output, reference))
        if not (len(actual) and len(expected)):
            return {"unmatched": np.ones(surplus_count, bool)}
        distances = sum(np.square(a[:, None] - b) / (b.var() or 1.0) for a, b in zip(actual.T, expected.T, strict=True))
        nearest = np.argmin(distances, 0)
        is_matched = np.min(distances, 0) <= np.min(distances, 1)[nearest]
        unmatched = ~is_matched
        if len(reference) <= _MAX_ROW_COUNT:
            unmatched = np.r_[unmatched, np.ones(surplus_count * (len(output) > len(reference)), bool)]
        return super().compare_to_reference(actual[nearest][is_matched], expected[is_matched]) | {
            "unmatched": unmatched
        }

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        if key == "unmatched":
            return estimate_percentage(values) if len(values) else Estimate(0.0, 0.0, 100.0)
        return super().estimate(key, values)

    def estimate_extremes(self, measurements: Measurements) -> dict[str, Estimate]:
        return super().estimate_extremes(measurements) if "relative_error" in measurements else {}

    @classmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        value_loss = super().compute_mean_loss(estimates) if "relative_error" in estimates else 0.0
        return max(value_loss, (estimates["unmatched"].value / _MAX_UNMATCHED_PERCENT) ** 2)

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        return cls.compute_mean_loss(estimates)

    def observe_probe_data(self, output: np.ndarray, softens_scores: bool) -> None:
        super().observe_probe_data(output if len(output) else np.zeros((1, output.shape[1])), softens_scores)

    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor:
        if not (len(output) and len(reference) and output.is_floating_point()):
            return 0.0 * output.sum()
        actual, expected = output[:_MAX_ROW_COUNT], reference[:_MAX_ROW_COUNT]
        nearest = (actual.detach()[:, None] - expected).square().sum(2).argmin(0)
        return super().compute_distillation_loss(actual[nearest], expected, temperature)
