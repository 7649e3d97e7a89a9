"""`bench` beside a plain timing loop, and each file against its own copy.

python benchmarks/agreement.py FILE.onnx...
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import click
import onnxruntime
from harness import format_interval, print_table, report_targets

import onnxpress
from onnxpress.runtime.hardware import count_usable_cores
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_random_inputs

REPEATS, SECONDS = 5, 1.0


def time_plain_loop(path: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_usable_cores()
    session = onnxruntime.InferenceSession(path, options)
    feed = {
        spec.name: x for spec, x in zip(session.get_inputs(), make_random_inputs(Session(path), 1, 64), strict=True)
    }
    times, deadline = [], time.perf_counter() + SECONDS
    while (start_time := time.perf_counter()) < deadline:
        session.run(None, feed)
        times.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(times)


@click.command(help=__doc__)
@click.argument("files", type=Path, nargs=-1, required=True)
def main(files: tuple[Path, ...]) -> None:
    rows, targets = [], {}
    for path in files:
        pairs = [(time_plain_loop(path), onnxpress.bench(path, seconds=SECONDS).timings[0]) for _ in range(REPEATS)]
        loop_ms = statistics.median(ms for ms, _ in pairs)
        bench_ms = statistics.median(timing.latency.p50_ms for _, timing in pairs)
        with tempfile.TemporaryDirectory() as directory:
            _, copy = onnxpress.bench(path, shutil.copy(path, directory)).timings
        rows.append(
            [path.name, f"{loop_ms:.4g}", f"{bench_ms:.4g}", f"{format_interval(copy.speedup, 2)}, {copy.verdict}"]
        )
        targets[f"{path.name}: within 5% of the loop ({bench_ms / loop_ms - 1:+.1%})"] = (
            abs(bench_ms / loop_ms - 1) <= 0.05
        )
        targets[f"{path.name}: a tie with its copy"] = copy.verdict == "tie"
    print_table(["File", "Plain loop, ms", "`bench`, ms", "Against its copy"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
