"""Runs a benchmark's jobs, prints its table, and checks its results against their targets."""

import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from unittest import mock

from onnxpress.runtime.hardware import count_usable_cores
from onnxpress.runtime.metrics.confidence_intervals import Estimate


def run_in_parallel(function: Callable, calls: dict[str, tuple[tuple, dict]]) -> dict:
    """Each call's result by its name. A call gets one core, which suits small networks better than sharing all."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), ProcessPoolExecutor(count_usable_cores(), context) as pool:
        futures = {name: pool.submit(function, *args, **options) for name, (args, options) in calls.items()}
        return {name: future.result() for name, future in futures.items()}


def format_interval(estimate: Estimate, digits: int) -> str:
    return f"{estimate.value:.{digits}f} [{estimate.low:.{digits}f}, {estimate.high:.{digits}f}]"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [headers, ["---"] * len(headers), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "torch"))
    print(f"\n{count_usable_cores()} cores, {platform.machine()}, {versions}\n")


def report_targets(targets: dict[str, bool]) -> None:
    """Print which targets were met, and exit with 1 if any was not."""
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED':6} {target}")
    sys.exit(0 if all(targets.values()) else 1)
