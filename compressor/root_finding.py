"""Root finding for increasing functions: bisection where they are cheap, and a bracketing search where they are not."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

_MIN_STEP_RATIO, _MAX_STEP_RATIO = 0.03, 8.0  # Extrapolation from one trial is trusted no further.
_MAX_LINEAR_VALUE = 4.0  # Up to this value, the function is close to linear; beyond it, it grows faster.


def bisect_log_scale(predicate: Callable[[float], bool], low: float, high: float, step_count: int) -> float:
    """About the smallest x in [`low`, `high`] at which the monotonic `predicate` holds, by geometric bisection."""
    for _ in range(step_count):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high


class Trial(NamedTuple):
    x: float
    value: float


@dataclass(frozen=True)
class Bracket:
    """The search for the largest x at which a noisy function, roughly proportional to x, is at most 1.

    Attributes:
        target: The value to aim at: below 1, so that most trials pass.
        trials: Every evaluation so far, in order.
    """

    target: float
    trials: tuple[Trial, ...] = ()

    def add(self, x: float, value: float) -> Bracket:
        return replace(self, trials=(*self.trials, Trial(x, value)))

    @property
    def lower(self) -> Trial | None:
        """The passing trial with the largest x."""
        return max((trial for trial in self.trials if trial.value <= 1), default=None)

    @property
    def upper(self) -> Trial | None:
        """The failing trial with the smallest x."""
        return min((trial for trial in self.trials if not trial.value <= 1), default=None)

    def has_converged(self, min_value: float) -> bool:
        """Whether a trial passed with at least `min_value`, or the bracket is too narrow to hold one much better."""
        lower, upper = self.lower, self.upper
        if lower is None:
            return False
        return lower.value >= min_value or (upper is not None and upper.x * min_value < lower.x * self.target)

    def propose(self) -> float:
        """The next x: by false position within a near-linear bracket, else by extrapolation, else by bisection."""
        lower, upper = self.lower, self.upper
        if lower and upper and upper.value < _MAX_LINEAR_VALUE:
            x = lower.x + (upper.x - lower.x) * (self.target - lower.value) / (upper.value - lower.value)
        else:
            x = self._extrapolate()
        if lower and upper and not lower.x < x < upper.x:
            return math.sqrt(lower.x * upper.x)
        return x

    def _extrapolate(self) -> float:
        latest = self.trials[-1]
        ratio = self.target / max(latest.value, 1e-9) if math.isfinite(latest.value) else 0.0
        # Far above the target the function is about quadratic, so the step follows the square root.
        step = min(max(ratio, math.sqrt(ratio) / 2, _MIN_STEP_RATIO), _MAX_STEP_RATIO)
        # Until a trial passes, each failure makes the retreat larger.
        return latest.x * (step / (1 if self.lower else len(self.trials)))
