"""`--baseline`: builds onnxruntime's forms of int8, and measures the best of them as the result is measured."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onnxpress.exporters.baseline import list_int8_recipes
from onnxpress.pipeline.context import PipelineContext
from onnxpress.pipeline.result import Baseline
from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.inference.adapters import adapt_session
from onnxpress.runtime.inference.optimized_graph import count_file_bytes
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.evaluation import Accuracy
from onnxpress.runtime.metrics.tolerances import compute_loss, describe_large_loss


def measure_baseline(
    context: PipelineContext,
    reference_path: Path,
    inputs: Sequence[np.ndarray],
    seconds: float,
    measure_accuracy: Callable[[Session], Accuracy | None],
) -> Baseline | None:
    """The fastest form without a large loss, or else the most accurate one. None if the quantizer fails on all."""
    sessions = {}
    recipes = list_int8_recipes(reference_path, context.splits.calibration if context.splits else None)
    for index, (label, write_file) in enumerate(recipes.items()):
        context.progress("Building onnxruntime's int8", index, len(recipes))
        try:
            write_file(path := context.directory / f"baseline{index}.onnx")
            (session := adapt_session(Session(path), context.prepared.graph.is_per_call))(inputs)
            sessions[label] = session
        except Exception:  # The quantizer raises any type.
            continue
    latencies = time_sessions([(session, inputs) for session in sessions.values()], seconds) if sessions else []
    latencies_ms = dict(zip(sessions, (latency.get_quiet_median_ms() for latency in latencies), strict=True))
    lossy = []
    for label in sorted(sessions, key=latencies_ms.__getitem__):
        try:
            accuracy = measure_accuracy(sessions[label])
        except ValueError:  # It gives NaN, or fails on some input.
            continue
        baseline = Baseline(label, count_file_bytes(sessions[label].path), latencies_ms[label], accuracy)
        if accuracy is None or not describe_large_loss(accuracy):
            return baseline
        lossy.append((compute_loss(accuracy), baseline))
    return min(lossy, key=lambda pair: pair[0])[1] if lossy else None
