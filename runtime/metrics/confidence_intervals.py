"""Point estimates with 95% confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np

_Z_95 = 1.96  # The two-sided 95% quantile of the normal distribution.
_MIN_EVENT_COUNT = 10  # With fewer nonzero values, their spread says little about the next sample.
_TAIL_FRACTION = 0.01


@dataclass(frozen=True)
class Estimate:
    """A measured value and its 95% confidence interval."""

    value: float
    low: float
    high: float


def estimate_mean(values: np.ndarray, lower_bound: float = -math.inf, upper_bound: float = math.inf) -> Estimate:
    """The mean of one value per sample, with Student's interval clipped to the bounds."""
    estimate = estimate_from_moments(float(values.mean()), float(values.var()), len(values))
    return Estimate(estimate.value, max(estimate.low, lower_bound), min(estimate.high, upper_bound))


def estimate_from_moments(mean: float, variance: float, sample_count: int) -> Estimate:
    if sample_count < 2:
        return Estimate(mean, mean - abs(mean), mean + abs(mean))
    degrees = sample_count - 1
    student_t = _Z_95 + 2.37 / degrees + 2.82 / degrees**2 + 5.56 / degrees**4  # A series, within 2% of the quantile.
    margin = student_t * math.sqrt(max(variance, 0.0) / degrees)
    return Estimate(mean, mean - margin, mean + margin)


def estimate_rate(percentages: np.ndarray, lower_bound: float = 0.0) -> Estimate:
    """The mean of one percentage per sample. If few are nonzero, the interval covers events that were not seen."""
    estimate = estimate_mean(percentages, lower_bound, 100.0)
    unseen_rate = _bound_unseen_rate(len(percentages))
    low, high = estimate.low, estimate.high
    if np.count_nonzero(percentages) < _MIN_EVENT_COUNT:
        low, high = min(low, -unseen_rate), max(high, unseen_rate)
    if np.count_nonzero(100 - percentages) < _MIN_EVENT_COUNT:
        low = min(low, 100 - unseen_rate)
    return Estimate(estimate.value, max(low, lower_bound), high)


def estimate_ratio(
    sums: np.ndarray, counts: np.ndarray, lower_bound: float, upper_bound: float, counts_events: bool = False
) -> Estimate:
    """The mean over items, from each sample's sum and item count. By the delta method, a sample is one observation.

    Args:
        counts_events: Whether the mean is a percentage of events. If few samples have one, the interval covers events
            that were not seen.
    """
    total_count = max(float(counts.sum()), 1.0)
    ratio = float(sums.sum()) / total_count
    residuals = (sums - ratio * counts) * len(counts) / total_count
    estimate = estimate_from_moments(ratio, float(residuals.var()), len(counts))
    low, high = estimate.low, estimate.high
    if counts_events and np.count_nonzero(sums) < _MIN_EVENT_COUNT:
        unseen_rate = _bound_unseen_rate(total_count)
        low, high = min(low, ratio - unseen_rate), max(high, ratio + unseen_rate)
    return Estimate(ratio, max(low, lower_bound), min(high, upper_bound))


def _bound_unseen_rate(count: float) -> float:
    """Wilson's upper bound on the percentage of an event that did not occur in `count` trials."""
    return 100 * _Z_95**2 / (count + _Z_95**2)


def select_tail(errors: np.ndarray) -> np.ndarray:
    """The largest 1% of one error per sample, and at least one."""
    return np.sort(errors)[-math.ceil(_TAIL_FRACTION * len(errors)) :]


def estimate_root_mean(squares: np.ndarray) -> Estimate:
    """The square root of the mean of one squared error per sample."""
    mean_square = estimate_mean(squares, lower_bound=0.0)
    return Estimate(math.sqrt(mean_square.value), math.sqrt(mean_square.low), math.sqrt(mean_square.high))


def estimate_percentage(is_correct: np.ndarray) -> Estimate:
    """The percentage of true values, with Wilson's interval, which remains valid near 0 and 100."""
    sample_count = len(is_correct)
    fraction = float(is_correct.mean())
    center = (fraction + _Z_95**2 / (2 * sample_count)) / (1 + _Z_95**2 / sample_count)
    margin = (
        _Z_95
        * math.sqrt(fraction * (1 - fraction) / sample_count + _Z_95**2 / (4 * sample_count**2))
        / (1 + _Z_95**2 / sample_count)
    )
    return Estimate(100 * fraction, 100 * max(center - margin, 0.0), 100 * min(center + margin, 1.0))


def estimate_paired_drop(before: np.ndarray, after: np.ndarray) -> Estimate:
    """The drop in points between per-sample percentages, or booleans with Bonett and Price's interval (2012)."""
    if before.dtype != bool:
        return estimate_rate(before - after, lower_bound=-100.0)
    sample_count = len(before)
    regressed = (int((before & ~after).sum()) + 1) / (sample_count + 2)
    improved = (int((after & ~before).sum()) + 1) / (sample_count + 2)
    margin = _Z_95 * math.sqrt((regressed + improved - (regressed - improved) ** 2) / (sample_count + 2))
    drop = (int(before.sum()) - int(after.sum())) / sample_count
    return Estimate(
        100 * drop, 100 * max(regressed - improved - margin, -1.0), 100 * min(regressed - improved + margin, 1.0)
    )
