"""`bench`: the latency and load cost of `.onnx` files or of generative models' directories, side by side."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import DataSource
from onnxpress.inputs.session_data import bind_data
from onnxpress.reports.benchmark import format_label, plot_benchmark, write_csv
from onnxpress.runtime.benchmark.generation import measure_generation_timings
from onnxpress.runtime.benchmark.profiler import describe_int8_fallback
from onnxpress.runtime.benchmark.runner import Benchmark, Timing, measure_timings
from onnxpress.runtime.file_output import check_output_path, check_plot_path
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.hardware import describe_machine
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.progress import Progress, ignore_progress
from onnxpress.runtime.random_inputs import Shapes, make_inputs_of_shapes, resolve_input_shapes
from onnxpress.runtime.validation import check_between, parse_size

Shape = Sequence[int] | Mapping[str, Sequence[int]]
_MAX_THREAD_COUNT = 1024  # Above any real core count; guards against a typo.


def bench(
    *files: str | Path,
    providers: str | Sequence[str] = "cpu",
    threads: int | Sequence[int] | None = None,
    batches: Sequence[int] = (),
    lengths: Sequence[int] | None = None,
    data: DataSource | None = None,
    shapes: Sequence[Shape] = (),
    seconds: float = 2.0,
    max_p50_ms: float | None = None,
    max_p99_ms: float | None = None,
    max_size: int | str | None = None,
    csv: str | Path | None = None,
    plot: str | Path | None = None,
    progress: Progress = ignore_progress,
) -> Benchmark:
    """Time any `.onnx` files, in interleaved rounds, for each combination of the settings.

    For generative models' directories, the rows are `GenerationTiming`s: `lengths` are those of the prompt, and the
    latency is that of one decoding step.

    Args:
        threads: By default, as many as this process may use.
        batches: By default 1, or what a file has fixed.
        lengths: Sizes for the dynamic axes other than the batch. By default those that a file records, or 64.
        data: Its sample of median size is timed, in place of random inputs.
        shapes: In place of `batches`: the first input's whole shape, or shapes by their inputs' names.
        seconds: How long to time each row.
        max_p50_ms, max_p99_ms, max_size: Budgets for every row.
        csv, plot: Files to write the rows to.
    """
    providers = [providers] if isinstance(providers, str) else providers
    thread_counts: Sequence[int | None] = [threads] if threads is None or isinstance(threads, int) else threads
    if not (files and providers and thread_counts):
        raise ValueError("bench needs at least one file, provider and thread count")
    if data is not None and (lengths or shapes):
        raise ValueError("--data gives the shapes; leave --length and --shape out")
    directories = [file for file in files if Path(file).is_dir()]
    if directories and len(directories) < len(files):
        raise ValueError(f"bench takes either files or directories, but only some are directories: {directories[0]}")
    if directories and (data is not None or shapes):
        raise ValueError("a directory is timed on random prompts; give --length and --batch, not --data or --shape")
    if batches and shapes:
        raise ValueError("a --shape includes its batch size; leave --batch out")
    for count in thread_counts:
        check_between("threads", count, 0, _MAX_THREAD_COUNT + 1)
    for name, values in {"a batch": batches, "a length": lengths or (), "seconds": [seconds]}.items():
        for value in values:
            check_between(name, value, 0, math.inf)
    for budget in (max_p50_ms, max_p99_ms):
        check_between("a latency budget", budget, 0, math.inf)
    max_bytes = None if max_size is None else parse_size(max_size)
    if csv:
        check_output_path(Path(csv), files)
    if plot:
        check_plot_path(Path(plot), [*files, csv])

    progress("Loading", 0, 0)
    settings = itertools.product(files, providers, thread_counts)
    notes: tuple[str, ...] = ()
    if directories:
        models = [GenerativeSession(*setting) for setting in settings]
        timings: tuple[Timing, ...] = tuple(
            timing
            for batch, length in itertools.product(batches or [1], lengths or [0])
            for timing in measure_generation_timings(models, batch, length or None, seconds, progress)
        )
    else:
        sessions = [Session(*setting) for setting in settings]
        if data is None:
            cases = _make_random_cases(sessions, batches, lengths or (), shapes)
        else:
            cases = _read_typical_cases(sessions, batches, data)
        timings = tuple(measure_timings(sessions, cases, seconds, progress))
        notes = tuple(dict.fromkeys(filter(None, map(describe_int8_fallback, sessions))))
    violations = (
        violation
        for timing in timings
        for violation in _find_budget_violations(timing, max_p50_ms, max_p99_ms, max_bytes)
    )
    benchmark = Benchmark(timings, describe_machine(), tuple(dict.fromkeys(violations)), notes)
    if csv:
        write_csv(benchmark, Path(csv))
    if plot:
        plot_benchmark(benchmark, Path(plot))
    return benchmark


def _make_random_cases(
    sessions: Sequence[Session], batches: Sequence[int], lengths: Sequence[int], shapes: Sequence[Shape]
) -> list[list[list[np.ndarray]]]:
    cases: list[list[Shapes]] = []
    for batch, length, shape in itertools.product(batches or [0], lengths or [0], shapes or [{}]):
        case = [resolve_input_shapes(x, batch or None, length, _to_shapes_by_name(x, shape)) for x in sessions]
        cases += [] if case in cases else [case]
    return [list(map(make_inputs_of_shapes, sessions, case, strict=True)) for case in cases]


def _read_typical_cases(
    sessions: Sequence[Session], batches: Sequence[int], data: DataSource
) -> list[list[list[np.ndarray]]]:
    """A file without metadata takes its preprocessing from the first file that has some."""
    records = [Metadata.from_properties(session.metadata) for session in sessions]
    known = next((record for record in records if record.version), Metadata())
    samples = []
    for session, record in zip(sessions, records, strict=True):
        dataset = bind_data(session, session.inputs, data, InputOptions(), record if record.version else known)[0]
        if batches and dataset.is_per_call:
            raise ValueError(f"each sample of --data is a whole call of {session.path.name}; leave --batch out")
        samples.append((dataset.read_typical_batch().inputs, dataset.is_per_call, session.fixed_batch_size or 1))
    return [
        [
            [x[0, ...] if is_per_call else x[:1].repeat(batch or default_size, 0) for x in inputs]
            for inputs, is_per_call, default_size in samples
        ]
        for batch in batches or [0]
    ]


def _to_shapes_by_name(session: Session, shape: Shape) -> Mapping[str, Sequence[int]]:
    return shape if isinstance(shape, Mapping) else {spec.name: shape for spec in session.inputs[:1]}


def _find_budget_violations(
    timing: Timing, p50_ms: float | None, p99_ms: float | None, max_bytes: int | None
) -> Iterator[str]:
    if max_bytes and timing.bytes > max_bytes:
        yield f"{timing.path} takes {timing.bytes:,} bytes, and the budget is {max_bytes:,}"
    for name, measured, budget in (("p50", timing.latency.p50_ms, p50_ms), ("p99", timing.latency.p99_ms, p99_ms)):
        if budget and measured > budget:
            yield f"{format_label(timing)} has a {name} of {measured:.4g} ms, and the budget is {budget:g}"
