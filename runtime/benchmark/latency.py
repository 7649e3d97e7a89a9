"""Latency measurement of several sessions in interleaved rounds."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.confidence_intervals import Estimate

ROUND_COUNT, _STUDENT_T = 8, 2.365  # Student's t at 95% for that many rounds.
_MAX_RELOAD_SECONDS = 0.05  # A file that loads faster than this is reloaded for every round.
_PERCENTILES = (50, 90, 99)
_BOOTSTRAP_COUNT, _MAX_BOOTSTRAP_CALLS = 200, 4000  # These bound the cost of the bootstrap for very fast files.


@dataclass(frozen=True)
class Latency:
    """The latency of one call.

    Attributes:
        intervals_ms: For `p50`, `p90` and `p99`, the 95% interval from a bootstrap over whole rounds.
        round_medians_ms: For paired comparison with a file timed in the same rounds.
    """

    calls: int
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    intervals_ms: dict[str, tuple[float, float]]
    round_medians_ms: tuple[float, ...] = field(repr=False)

    @classmethod
    def from_rounds(cls, rounds: Sequence[Sequence[float]]) -> Latency:
        durations = np.concatenate(rounds)
        percentiles = np.percentile(durations, _PERCENTILES)
        subsampled = [np.array(entry[:: math.ceil(len(durations) / _MAX_BOOTSTRAP_CALLS)]) for entry in rounds]
        draws = np.random.default_rng(0).integers(len(rounds), size=(_BOOTSTRAP_COUNT, len(rounds)))
        resampled = [np.percentile(np.concatenate([subsampled[i] for i in draw]), _PERCENTILES) for draw in draws]
        lows, highs = np.percentile(resampled, [2.5, 97.5], axis=0)
        intervals = {
            f"p{percentile}": (float(min(low, value)), float(max(high, value)))
            for percentile, value, low, high in zip(_PERCENTILES, percentiles, lows, highs, strict=True)
        }
        p50, p90, p99 = percentiles.tolist()
        return cls(
            len(durations), float(durations.mean()), p50, p90, p99, intervals, tuple(map(float, map(np.median, rounds)))
        )

    def get_quiet_median_ms(self) -> float:
        """The second lowest round median, which is robust to load on the machine during most rounds."""
        return sorted(self.round_medians_ms)[1]

    def estimate_speedup_over(self, other: Latency) -> Estimate:
        """The ratio of `other`'s latency to this one, paired by round."""
        log_ratios = np.log(other.round_medians_ms) - np.log(self.round_medians_ms)
        center = log_ratios.mean()
        margin = _STUDENT_T * log_ratios.std(ddof=1) / math.sqrt(len(log_ratios))
        return Estimate(math.exp(center), math.exp(center - margin), math.exp(center + margin))


def time_sessions(runs: Sequence[tuple[Session, Sequence[np.ndarray]]], seconds: float) -> list[Latency]:
    """Time each session on its inputs for about `seconds`. Interleaving spreads machine load over all of them."""
    states: list[tuple[list[Session], Sequence[np.ndarray], list[list[float]]]] = [
        ([entry], x, []) for entry, x in runs
    ]
    for round_ in range(ROUND_COUNT):
        for sessions, inputs, rounds in states[:: -1 if round_ % 2 else 1]:
            # Memory placement affects a small file's latency, so each round gets a fresh session.
            if round_ and sessions[0].load_seconds < min(_MAX_RELOAD_SECONDS, seconds / ROUND_COUNT):
                sessions.append(sessions[0].reopen())
            call = sessions[-1].bind_inputs(inputs)
            # Warm-up: the previous session's threads still spin, and the caches hold its weights.
            _time_calls(call, seconds / ROUND_COUNT / 3)
            rounds.append(_time_calls(call, seconds / ROUND_COUNT))
    return [Latency.from_rounds(rounds) for *_, rounds in states]


def _time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    clock, timestamps = time.perf_counter, [time.perf_counter()]
    deadline = timestamps[0] + seconds
    while len(timestamps) < 2 or timestamps[-1] < deadline:
        call()
        timestamps.append(clock())
    return (1000 * np.diff(timestamps)).tolist()
