"""Runs the latency, load cost and profile measurements of `bench`."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxpress.runtime.benchmark.latency import Latency, time_sessions
from onnxpress.runtime.benchmark.memory import measure_load_cost
from onnxpress.runtime.benchmark.profiler import profile_operators
from onnxpress.runtime.hardware import Machine
from onnxpress.runtime.inference.optimized_graph import count_file_bytes
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.confidence_intervals import Estimate
from onnxpress.runtime.progress import Progress
from onnxpress.runtime.random_inputs import Shapes
from onnxpress.runtime.tensor_spec import find_batch_axes

_MIN_LOAD_COUNT = 3  # Load time is the median of at least this many loads.
_TIE_RATIO = 1.05  # Two sessions of one file can differ by a few percent for their whole lifetime.


@dataclass(frozen=True)
class Timing:
    """One file, on one provider and thread count, with inputs of one shape.

    Attributes:
        bytes: The size on disk, including external data.
        load_ms: The time to open the file, in a subprocess.
        load_peak_bytes: That process's peak memory after loading, on Linux. `peak_bytes` is after inference too.
        speedup: Relative to the first row with the same batch size and shapes; None for that row.
        nodes: The node count on each provider.
        slowest: The operators that take most time, with their fractions of the total.
    """

    path: Path
    bytes: int
    provider: str
    threads: int
    batch: int
    shapes: Shapes
    load_ms: float
    load_peak_bytes: int | None
    peak_bytes: int | None
    latency: Latency
    speedup: Estimate | None
    nodes: dict[str, int]
    slowest: dict[str, float]

    @property
    def rows_per_second(self) -> float:
        return 1000 * self.batch / self.latency.mean_ms

    @property
    def verdict(self) -> str:
        """`faster` or `slower` if the whole interval of the speed-up is more than 5% from 1, and otherwise `tie`."""
        if self.speedup is None:
            return "baseline"
        return "faster" if self.speedup.low > _TIE_RATIO else "slower" if self.speedup.high < 1 / _TIE_RATIO else "tie"


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`. `over_budget` has one message for each budget that a row exceeds."""

    timings: tuple[Timing, ...]
    machine: Machine
    over_budget: tuple[str, ...]
    notes: tuple[str, ...] = ()


def measure_timings(
    sessions: Sequence[Session], cases: Sequence[Sequence[Sequence[np.ndarray]]], seconds: float, progress: Progress
) -> Iterator[Timing]:
    """Each of `cases` has the inputs of each session."""
    latencies, load_costs = [], []
    for completed, case in enumerate(cases):
        progress("Timing", completed, len(cases))
        latencies.append(time_sessions(list(zip(sessions, case, strict=True)), seconds))
    for completed in range(load_count := max(len(cases), _MIN_LOAD_COUNT)):
        progress("Measuring load time and memory", completed, load_count)
        load_costs.append(list(map(measure_load_cost, sessions, cases[completed % len(cases)], strict=True)))
    for completed, (case, case_latencies, costs) in enumerate(zip(cases, latencies, load_costs, strict=False)):
        progress("Profiling", completed, len(cases))
        for i, (session, inputs) in enumerate(zip(sessions, case, strict=True)):
            profile = profile_operators(session, inputs)
            batch_axes = zip(inputs, find_batch_axes(session.inputs), strict=True)
            batch_size = next((x.shape[axis] for x, axis in batch_axes if axis is not None), session.fixed_batch_size)
            yield Timing(
                session.path,
                count_file_bytes(session.path),
                session.provider,
                session.threads,
                batch_size or 1,
                {spec.name: x.shape for spec, x in zip(session.inputs, inputs, strict=True)},
                statistics.median(case_costs[i].load_ms for case_costs in load_costs),
                costs[i].load_peak_bytes,
                costs[i].peak_bytes,
                case_latencies[i],
                case_latencies[i].estimate_speedup_over(case_latencies[0]) if i else None,
                profile.nodes,
                profile.slowest,
            )
