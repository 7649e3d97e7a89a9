"""Results and progress on a terminal. Names from user files are printed as text, never parsed as markup."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxpress.reports.benchmark import format_shapes
from onnxpress.reports.formatting import (
    format_accuracy_rows,
    format_comparison_table,
    format_estimate,
    format_sample_note,
    format_size,
)
from onnxpress.runtime.benchmark.generation import GenerationTiming
from onnxpress.runtime.metrics.confidence_intervals import Estimate
from onnxpress.runtime.progress import Progress

if TYPE_CHECKING:
    from onnxpress.api.inspect import DirectoryInspection, Inspection
    from onnxpress.api.serve import Serving
    from onnxpress.api.unpack import Unpacked
    from onnxpress.pipeline.result import Result
    from onnxpress.results import Gates, Sweep, Training
    from onnxpress.runtime.benchmark.latency import Latency
    from onnxpress.runtime.benchmark.runner import Benchmark, Timing
    from onnxpress.runtime.metrics.evaluation import Accuracy


@contextlib.contextmanager
def display_progress() -> Iterator[Progress]:
    """Show progress on stderr: a bar on a terminal, otherwise one line per task."""
    console = Console(stderr=True)
    columns = (*rich.progress.Progress.get_default_columns()[:3], rich.progress.TimeElapsedColumn())
    bar = rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def update(task: str, completed: int, total: int) -> None:
        if not bar.tasks or bar.tasks[0].description != task:
            for old in bar.task_ids:
                bar.remove_task(old)
            bar.add_task(task, total=total or None)
            if not console.is_terminal:
                console.print(f"{task}...")
        bar.update(bar.task_ids[0], completed=completed)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update


def show_result(result: Result) -> None:
    if result.warning:
        _print_lines([f"Warning: {result.warning}."])
    _print_table(*format_comparison_table(result))
    quantized = [layer for layer in result.layers if not layer.form.endswith("exact")]
    lines = [format_sample_note(result.accuracy)] if result.accuracy else []
    if quantized:
        bits = 8 * sum(layer.bytes for layer in quantized) / sum(layer.weights for layer in quantized)
        int8_count = sum(layer.arithmetic == "int8" for layer in quantized)
        lines.append(f"{len(quantized)} layers at {bits:.2f} bits per weight, {int8_count} of them on int8 kernels.")
    lines += [f"Note: {note}." for note in result.notes if note != result.warning]
    _print_lines([*lines, f"Wrote {result.path} ({result.bytes:,} bytes) in {result.seconds:.0f} s."])


def show_sweep(sweep: Sweep) -> None:
    _print_lines([f"Warning for {result.path.name}: {result.warning}." for result in sweep.results if result.warning])
    rows = [format_accuracy_rows(result.accuracy, includes_extremes=False) for result in sweep.results]
    _print_table(
        ["file", "size", "latency", *(label for label, _, _ in rows[0])],
        [
            [
                result.path.name,
                format_size(result.bytes),
                f"{result.latency_ms:.3g} ms",
                *(value for _, _, value in row),
            ]
            for result, row in zip(sweep.results, rows, strict=True)
        ],
    )
    lines = [format_sample_note(accuracy) for accuracy in [sweep.results[0].accuracy] if accuracy]
    _print_lines(
        [
            *lines,
            *(f"No file of {size}: {reason}." for size, reason in sweep.refused.items()),
            f"Wrote {sweep.picture}.",
        ]
    )


def show_training(training: Training) -> None:
    rows = [
        (
            round_.name,
            round_.kind,
            f"{round_.remaining:.1%}",
            format_estimate(round_.accuracy, ".2f"),
            format_estimate(round_.drop, ".2f"),
            f"{round_.loss:.4g}",
            f"{round_.last_step - round_.first_step:,}",
            f"{round_.seconds:.0f}",
        )
        for round_ in training.rounds
    ]
    _print_table(["round", "kind", "weights", "accuracy, %", "points lost", "loss", "steps", "seconds"], rows)
    lines = [f"Measured in PyTorch on {training.samples:,} samples; 95% intervals in brackets."]
    lines += [f"Note: {note}." for note in training.notes]
    _print_lines(
        [*lines, f"Wrote {training.path} in {training.seconds:.0f} s. As a MODEL it is {training.final.name}."]
    )


def show_gates(gates: Gates) -> None:
    rows = [(x.name, f"{x.activity:.3f}", f"{x.change:.3f}", f"{x.closed_loss:.4g}") for x in gates.layers]
    _print_table(["layer", "gate", "change", f"{gates.measure} if closed"], rows)
    _print_lines([f"With no layer closed: {gates.loss:.4g}, on {gates.samples:,} samples.", f"Wrote {gates.path}."])


def show_plot(path: Path) -> None:
    _print_lines([f"Wrote {path}."])


def show_unpacked(file: Unpacked) -> None:
    _print_lines([f"Wrote {file.path}: {format_size(file.bytes)}, from {format_size(file.packed_bytes)} packed."])


def show_accuracy(accuracy: Accuracy) -> None:
    rows = format_accuracy_rows(accuracy)
    if any(reference for _, reference, _ in rows):
        _print_table(["", "reference", "file"], rows)
    else:
        _print_table(["", "file"], [(label, value) for label, _, value in rows])
    _print_lines([format_sample_note(accuracy), *(f"Note: {note}." for note in accuracy.notes)])


def show_inspection(inspection: Inspection | DirectoryInspection) -> None:
    from onnxpress.api.inspect import Inspection  # Imported late, since it loads onnx.

    if isinstance(inspection, Inspection):
        _show_file_inspection(inspection)
        return
    for file in inspection.files:
        _print_lines([f"{file.path}:"])
        _show_file_inspection(file)
    _print_lines([f"In all: {format_size(inspection.bytes)} ({inspection.bytes:,} bytes)."])


def _show_file_inspection(inspection: Inspection) -> None:
    rows = [
        (x.name, x.form, x.arithmetic, f"{x.weights:,}", f"{x.bits_per_weight:.2f}", f"{x.bytes:,}", x.note)
        for x in inspection.layers
    ]
    _print_table(["layer", "form", "runs in", "weights", "bits", "bytes", ""], rows)
    lines = [
        f"File: {format_size(inspection.bytes)} ({inspection.bytes:,} bytes). "
        f"Loaded weights: {format_size(inspection.loaded_bytes)}.",
        f"Inputs: {', '.join(map(str, inspection.inputs))}. Outputs: {', '.join(map(str, inspection.outputs))}.",
        f"Runs as: {', '.join(f'{count} {name}' for name, count in inspection.operators.items())}.",
    ]
    if inspection.version:
        settings = ", ".join(f"{name} {value}" for name, value in inspection.settings.items() if value is not None)
        lines.append(f"Written by onnxpress {inspection.version}: {settings}.")
    _print_lines(lines)


def show_benchmark(benchmark: Benchmark) -> None:
    def format_setting(timing: Timing) -> tuple[str, ...]:
        return str(timing.path), timing.provider, str(timing.threads), format_shapes(timing)

    def format_percentile(latency: Latency, name: str, format_spec: str = ".3g") -> str:
        return format_estimate(Estimate(getattr(latency, f"{name}_ms"), *latency.intervals_ms[name]), format_spec)

    def format_latency(timing: Timing) -> tuple[str, ...]:
        percentiles = [format_percentile(timing.latency, name) for name in timing.latency.intervals_ms]
        verdict = f"{timing.speedup.value:.2f}x, {timing.verdict}" if timing.speedup else ""
        if isinstance(timing, GenerationTiming):
            first_token = format_percentile(timing.first_token, "p50", ".4g")
            return first_token, percentiles[0], f"{timing.tokens_per_second:,.1f}", verdict
        return *percentiles, f"{timing.rows_per_second:,.0f}", verdict

    def format_load_cost(timing: Timing) -> tuple[str, ...]:
        peaks = (format_size(peak) if peak else "" for peak in (timing.load_peak_bytes, timing.peak_bytes))
        nodes = ", ".join(f"{count} {name}" for name, count in timing.nodes.items())
        slowest = ", ".join(f"{name} {fraction:.0%}" for name, fraction in list(timing.slowest.items())[:3])
        return format_size(timing.bytes), f"{timing.load_ms:.0f}", *peaks, nodes, slowest

    settings = [format_setting(timing) for timing in benchmark.timings]
    varying = [i for i, column in enumerate(zip(*settings, strict=True)) if not i or len(set(column)) > 1]
    names = ("file", "provider", "threads", "input")
    latency_headers = ["p50 ms", "p90 ms", "p99 ms", "rows/s"]
    if isinstance(benchmark.timings[0], GenerationTiming):
        latency_headers = ["first token ms", "next token ms", "tokens/s"]
    for headers, format_cells in (
        (["size", "load ms", "load peak", "peak", "nodes", "slowest"], format_load_cost),
        ([*latency_headers, "speed-up"], format_latency),
    ):
        rows = [
            [format_setting(timing)[i] for i in varying] + list(format_cells(timing)) for timing in benchmark.timings
        ]
        _print_table([*(names[i] for i in varying), *headers], rows)
    machine = benchmark.machine
    shared = "".join(f"{name} {settings[0][i]}; " for i, name in enumerate(names) if i not in varying)
    hardware = ", ".join([machine.cpu, f"{machine.cores} cores", *machine.gpus, machine.system])
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    lines = [f"Timed with {shared}95% intervals in brackets.", f"{hardware}; {versions}."]
    _print_lines([*lines, *(f"Over budget: {violation}." for violation in benchmark.over_budget)])


def show_serving(serving: Serving) -> None:
    notes = [f"Note: {note}." for note in serving.notes]
    _print_lines(
        [*notes, f"Serving {', '.join(serving.models)} at {serving.url}; its routes are at {serving.url}/docs"]
    )


def _print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for i, header in enumerate(headers):
        table.add_column(_escape_text(header), justify="right" if i else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_escape_text, row))
    console = Console()
    Console(width=None if console.is_terminal else 200).print(table)


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        Console().print(_escape_text(line), soft_wrap=True)


def _escape_text(text: str) -> Text:
    return Text("".join(character if character.isprintable() else "?" for character in text))
