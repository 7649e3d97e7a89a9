"""Formats results as text, for the console and the HTML report."""

from dataclasses import replace
from typing import TYPE_CHECKING

from onnxpress.runtime.metrics.confidence_intervals import Estimate
from onnxpress.runtime.metrics.output_kinds import get_statistics

if TYPE_CHECKING:
    from onnxpress.pipeline.result import Result
    from onnxpress.runtime.metrics.evaluation import Accuracy


def format_comparison_table(result: Result) -> tuple[list[str], list[tuple[str, ...]]]:
    """The headers and rows, with a column for the baseline if there is one."""
    headers, rows = ["", "float32", result.path.name], format_comparison_rows(result)
    if not (baseline := result.baseline):
        return headers, [*rows]
    other = replace(result, bytes=baseline.bytes, latency_ms=baseline.latency_ms, accuracy=baseline.accuracy, load=None)
    cells = {label: value for label, _, value in format_comparison_rows(other)}
    return [*headers, f"onnxruntime's {baseline.form}"], [(*row, cells.get(row[0], "")) for row in rows]


def format_comparison_rows(result: Result) -> list[tuple[str, str, str]]:
    """Rows of (label, float32 value, compressed value)."""
    size = format_size(result.bytes) + _format_ratio(result.original_bytes, result.bytes, "smaller", "larger")
    latency = f"{result.latency_ms:.3g} ms" + _format_ratio(
        result.original_latency_ms, result.latency_ms, "faster", "slower"
    )
    rows = [
        ("size", format_size(result.original_bytes), size),
        ("latency", f"{result.original_latency_ms:.3g} ms", latency),
    ]
    if (load := result.load) and (original := result.original_load):
        rows.append(("load time", f"{original.load_ms:,.0f} ms", f"{load.load_ms:,.0f} ms"))
        if load.peak_bytes and original.peak_bytes:
            rows.append(("peak memory", f"{original.peak_bytes / 1e6:,.0f} MB", f"{load.peak_bytes / 1e6:,.0f} MB"))
    return rows + format_accuracy_rows(result.accuracy)


def format_accuracy_rows(accuracy: Accuracy | None, includes_extremes: bool = True) -> list[tuple[str, str, str]]:
    outputs = {name: metrics for name, metrics in (accuracy.outputs if accuracy else {}).items() if metrics}
    rows = [
        (
            f"{name}: {statistic.label}" if len(outputs) > 1 else statistic.label,
            format_estimate(metrics.get(f"reference_{key}"), statistic.format_spec),
            format_estimate(metrics[key], statistic.format_spec),
        )
        for name, metrics in outputs.items()
        for key, statistic in get_statistics(metrics).items()
        if key in metrics and (includes_extremes or not statistic.is_extreme)
    ]
    if not (accuracy and accuracy.metric):
        return rows
    reference, value, drop = (
        format_estimate(accuracy.metric.get(key), ".4g") for key in ("reference", "value", "drop")
    )
    return [("metric", reference, value), *[("metric lost", "", drop)] * bool(drop), *rows]


def format_sample_note(accuracy: Accuracy) -> str:
    return f"Measured on {accuracy.samples:,} samples; 95% intervals in brackets."


def format_estimate(estimate: Estimate | None, format_spec: str) -> str:
    return (
        f"{estimate.value:{format_spec}} [{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]"
        if estimate
        else ""
    )


def _format_ratio(before: float, after: float, better: str, worse: str) -> str:
    ratio = max(before / after, after / before)
    return f" ({ratio:.1f}x {better if after < before else worse})" if ratio >= 1.05 else ""


def format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.2f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} KB"
