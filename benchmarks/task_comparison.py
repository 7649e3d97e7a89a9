"""Compares a compressed file with float32 and with onnxruntime's int8, in a task's own measure."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import format_interval, print_table
from imagenet import compress_cached
from onnxruntime_int8 import write_int8_peers

from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.confidence_intervals import Estimate

RESAMPLE_COUNT = 400


class Score(NamedTuple):
    """`compute` maps sample indices, which may repeat, to a percentage for which higher is better."""

    sample_count: int
    compute: Callable[[np.ndarray], float]

    @classmethod
    def from_flags(cls, flags: Sequence[float]) -> Score:
        return cls(len(flags), lambda indices: 100 * float(np.mean(np.take(flags, indices))))

    def resample(self) -> np.ndarray:
        """The score, and then that of each bootstrap resample. Equal sample counts give equal resamples."""
        draws = np.random.default_rng(0).integers(self.sample_count, size=(RESAMPLE_COUNT, self.sample_count))
        return np.array([self.compute(indices) for indices in [np.arange(self.sample_count), *draws]])


class Row(NamedTuple):
    """Relative to float32."""

    compression_ratio: float
    speedup: float
    drop: float


def compare_on_task(
    files: tuple[Path, Path],
    arguments: Sequence[object],
    calibration: Path | None,
    sample: Sequence[np.ndarray],
    score_file: Callable[[Path], Score],
    score_name: str,
) -> tuple[Row, list[Row]]:
    """Compress, print the table, and return the rows of the compressed file and of the peers.

    Args:
        files: The float32 file, and the one to write.
        arguments: MODEL and the options of `compress`, without `--data`.
        sample: The inputs to time.
    """
    original, compressed = files
    _, seconds, _ = compress_cached(compressed, *arguments, *(["--data", calibration] if calibration else []))
    paths = {"float32": original, **write_int8_peers(original, compressed, calibration), "onnxpress": compressed}
    scores = []
    for path in paths.values():
        cache = compressed.with_name(f"{compressed.stem}.{path.stem}.{path.stat().st_size}.npy")
        if not cache.exists():
            np.save(cache, score_file(path).resample())
        scores.append(np.load(cache))
    latencies = time_sessions([(Session(path, spin="within_calls"), sample) for path in paths.values()], 4)
    rows, cells = [], []
    for (label, path), score, latency in zip(paths.items(), scores, latencies, strict=True):
        size, drops = path.stat().st_size, scores[0] - score
        rows.append(Row(original.stat().st_size / size, latencies[0].p50_ms / latency.p50_ms, drops[0]))
        drop = format_interval(Estimate(drops[0], *np.quantile(drops[1:], [0.025, 0.975])), 1)
        cells.append([label, f"{size / 1e6:.2f}", f"{latency.p50_ms:.3g}", f"{score[0]:.1f}", drop])
    print_table([compressed.stem, "MB", "Latency, ms", score_name, "Points lost"], cells)
    print(f"compressed in {seconds:.0f} s\n")
    return rows[-1], rows[1:-1]
