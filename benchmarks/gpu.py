"""`--target gpu` on a GPU provider, beside a plain float16 export: speed, node placement, accuracy and serving.

    python benchmarks/gpu.py MODEL CALIBRATION VALIDATION -o DIRECTORY [--provider cuda] [--device cuda]

MODEL must take one float input. With `--provider cpu --device cpu`, it checks everything but the speed.
"""

import http.client
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import onnx
from harness import print_table, report_targets
from onnxruntime.transformers import float16

import onnxpress
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.tolerances import compute_loss

BATCH_SIZES = (1, 32)
SERVED_BATCH_SIZES = (1, 3, 2, 8, 1, 5, 4, 1) * 2
MAX_LOSS = 2.0  # Relative to the near-lossless bound, which was met on the CPU and on other samples.


def write_float16_export(source: Path, path: Path) -> None:
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def measure_serving_error(path: Path, provider: str, x: np.ndarray) -> float:
    """The largest relative error of concurrent requests of mixed sizes, against direct calls on the CPU."""
    command = [sys.executable, "-m", "onnxpress", "serve", path, "--provider", provider, "--port", "0", "--json"]
    reference = Session(path)

    def send_request(size: int) -> float:
        headers = {"Inference-Header-Content-Length": "0"}
        with closing(http.client.HTTPConnection(address, timeout=300)) as connection:
            connection.request("POST", f"/v2/models/{path.stem}/infer", x[:size].tobytes(), headers)
            response = connection.getresponse()
            content = response.read()[int(response.headers["Inference-Header-Content-Length"]) :]
        expected = reference([x[:size]])[0].ravel()
        return np.linalg.norm(np.frombuffer(content, np.float32, expected.size) - expected) / np.linalg.norm(expected)

    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            address = json.loads(process.stdout.readline())["url"].removeprefix("http://")
            with ThreadPoolExecutor(len(SERVED_BATCH_SIZES)) as pool:
                return max(pool.map(send_request, SERVED_BATCH_SIZES))
        finally:
            process.terminate()


@click.command(help=__doc__)
@click.argument("model")
@click.argument("calibration", type=Path)
@click.argument("validation", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--provider", default="cuda")
@click.option("--device", default="cuda", help="Where to calibrate.")
@click.option("--seconds", default=5.0, help="How long to time each row.")
def main(
    model: str, calibration: Path, validation: Path, directory: Path, provider: str, device: str, seconds: float
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    exact, plain, small = (directory / f"{name}.onnx" for name in ("float32", "float16", "onnxpress"))
    onnxpress.compress(model, small, data=calibration, target="gpu", device=device)
    onnxpress.export(model, exact, data=calibration, target="portable")
    write_float16_export(exact, plain)

    rows, targets = [], {}
    timings = onnxpress.bench(plain, small, providers=provider, batches=BATCH_SIZES, seconds=seconds).timings
    for timing in timings:
        cpu_node_count = 0 if provider == "cpu" else timing.nodes.get("cpu", 0)
        latency = f"{timing.latency.p50_ms:.3g}"
        rows.append([timing.path.name, f"{timing.bytes / 1e6:.2f}", timing.batch, latency, cpu_node_count])
        if timing.path == small and provider != "cpu":
            peer = next(x for x in timings if x.path == plain and x.batch == timing.batch)
            targets[f"batch {timing.batch}: at least 0.95x the speed of float16"] = timing.speedup.value >= 0.95
            targets[f"batch {timing.batch}: no more nodes on the CPU"] = cpu_node_count <= peer.nodes.get("cpu", 0)
    print_table(["File", "MB", "Batch", "Latency, ms", "Nodes left on the CPU"], rows)

    loss = compute_loss(onnxpress.evaluate(small, validation, against=exact, provider=provider))
    targets[f"on {provider}, at most {MAX_LOSS:g} times the near-lossless bound ({loss:.2f})"] = loss <= MAX_LOSS
    (x,) = open_data_for_session(Session(small), validation).read_head(max(SERVED_BATCH_SIZES)).inputs
    error = measure_serving_error(small, provider, x)
    targets[f"mixed batch sizes are served within 2% ({error:.2%})"] = error <= 0.02
    report_targets(targets)


if __name__ == "__main__":
    main()
