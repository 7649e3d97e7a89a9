"""A benchmark as a CSV file and as a plot."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpress.runtime.benchmark.generation import GenerationTiming
from onnxpress.runtime.file_output import write_atomically

if TYPE_CHECKING:
    from onnxpress.runtime.benchmark.runner import Benchmark, Timing


def format_shapes(timing: Timing) -> str:
    return " ".join(dict.fromkeys("x".join(map(str, shape)) for shape in timing.shapes.values()))


def format_label(timing: Timing) -> str:
    threads = f"{timing.threads} thread{'s' * (timing.threads > 1)}"
    return f"{timing.path} ({timing.provider}, {threads}, {format_shapes(timing)})"


def write_csv(benchmark: Benchmark, path: Path) -> None:
    rows = [_make_csv_row(timing, benchmark) for timing in benchmark.timings]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _escape_formula(cell) for name, cell in row.items()} for row in rows)
    write_atomically(text.getvalue().encode(errors="replace"), path)


def plot_benchmark(benchmark: Benchmark, path: Path) -> None:
    """Plot each row's median as a bar with its interval, and its p99 as a mark."""
    from onnxpress.reports.figures import (
        create_figure,  # matplotlib takes a while to import.
        save_figure,  # matplotlib takes a while to import.
    )

    timings = benchmark.timings
    figure, axes = create_figure(9, 1.4 + 0.35 * len(timings))
    latencies = [timing.latency for timing in timings]
    positions = range(len(timings))
    errors = [[abs(latency.intervals_ms["p50"][end] - latency.p50_ms) for latency in latencies] for end in (0, 1)]
    axes.barh(positions, [latency.p50_ms for latency in latencies], xerr=errors, label="p50")
    axes.scatter([latency.p99_ms for latency in latencies], positions, marker="|", s=150, color="crimson", label="p99")
    axes.set_yticks(positions, [f"{format_label(t)}, {t.bytes / 1e6:.3g} MB" for t in timings], parse_math=False)
    axes.set(xlabel="ms per call", title=benchmark.machine.cpu)
    axes.invert_yaxis()
    axes.legend()
    save_figure(figure, path)


def _make_csv_row(timing: Timing, benchmark: Benchmark) -> dict[str, object]:
    row: dict[str, object] = {"file": str(timing.path), "shapes": format_shapes(timing)}
    copied_fields = (
        "bytes",
        "provider",
        "threads",
        "batch",
        "load_ms",
        "load_peak_bytes",
        "peak_bytes",
        "rows_per_second",
    )
    row |= {name: getattr(timing, name) for name in copied_fields}
    for name, (low, high) in timing.latency.intervals_ms.items():
        row |= {f"{name}_ms": getattr(timing.latency, f"{name}_ms"), f"{name}_low_ms": low, f"{name}_high_ms": high}
    if isinstance(timing, GenerationTiming):
        row |= {"first_token_ms": timing.first_token.p50_ms, "tokens_per_second": timing.tokens_per_second}
    return row | {
        "speedup": timing.speedup and timing.speedup.value,
        "verdict": timing.verdict,
        "nodes": " ".join(f"{name}={count}" for name, count in timing.nodes.items()),
        "slowest": " ".join(f"{name}={fraction:.2f}" for name, fraction in timing.slowest.items()),
        "cpu": benchmark.machine.cpu,
        "onnxruntime": benchmark.machine.versions["onnxruntime"],
    }


def _escape_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
