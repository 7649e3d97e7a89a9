"""Load time and peak memory of a file, measured in a subprocess that imports little but onnxruntime."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxpress.runtime.inference.session import Session


@dataclass(frozen=True)
class LoadCost:
    """Peak resident memory of the whole process after loading and after inference; None except on Linux."""

    load_ms: float
    load_peak_bytes: int | None
    peak_bytes: int | None


def measure_load_cost(session: Session, inputs: Sequence[np.ndarray]) -> LoadCost:
    """Load the session's file in a subprocess, and run it on `inputs`."""
    return measure_in_subprocess(__name__, [str(session.path), session.provider, session.threads], pickle.dumps(inputs))


def measure_optional_costs[T](measure: Callable[[T], LoadCost], sessions: Sequence[T]) -> list[LoadCost | None]:
    """None for all of `sessions` if a subprocess fails: one that lacks memory must not cost the user a result."""
    try:
        return list(map(measure, sessions))
    except OSError, RuntimeError:
        return [None] * len(sessions)


def measure_in_subprocess(module_name: str, arguments: Sequence[object], stdin: bytes = b"") -> LoadCost:
    """Run a module that takes `arguments` as JSON, with a model's path first, and prints a `LoadCost` as JSON."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    process = subprocess.run(
        [sys.executable, "-P", "-m", module_name, json.dumps(arguments)],
        input=stdin,
        capture_output=True,
        env=environment,
    )
    if process.returncode:
        cause = (
            process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        )
        raise RuntimeError(f"{arguments[0]} failed in a subprocess: {cause}")
    return LoadCost(*json.loads(process.stdout.splitlines()[-1]))


def read_peak_bytes() -> int | None:
    """Read VmHWM, because `ru_maxrss` starts from the parent's value on Linux."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(peak[1]) if peak else None


def _measure_in_this_process(path: str, provider: str, threads: int) -> list[float | None]:
    start_time = time.perf_counter()
    session = Session(path, provider, threads)
    load_ms = 1000 * (time.perf_counter() - start_time)
    load_peak_bytes = read_peak_bytes()
    # A second call, which allocates by the first one's memory pattern.
    session.bind_inputs(pickle.load(sys.stdin.buffer))()
    # Linux counts pages approximately, so a later reading can be slightly lower.
    return [load_ms, load_peak_bytes, load_peak_bytes and max(load_peak_bytes, read_peak_bytes() or 0)]


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_measure_in_this_process(*json.loads(sys.argv[1])))}")
