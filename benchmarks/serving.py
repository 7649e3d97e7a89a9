"""`serve` beside LitServe, a bare route and onnxruntime itself; then under overload and SIGTERM.

It needs `pip install litserve`, and the load generator wrk.

python benchmarks/serving.py SMALL.onnx LARGE.onnx... [--only small|large|overload]
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import click
import numpy as np
from harness import print_table, report_targets

from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_random_inputs

ROUNDS, SECONDS, OVERLOAD_SECONDS = 3, 4, 60
SCRIPT = """wrk.method, wrk.body = "POST", io.open("{body}", "rb"):read("*a")
{headers}
function done(run, latency)
  local e = run.errors
  print(run.requests / run.duration * 1e6, latency:percentile(99) / 1000, e.status + e.read + e.write + e.timeout)
end"""
Request = tuple[bytes, dict[str, str]]


def make_request(path: Path, binary: bool) -> Request:
    session = Session(path)
    (x,) = make_random_inputs(session, 1, 64)
    entry = {"name": session.inputs[0].name, "datatype": "FP32", "shape": x.shape}
    if not binary:
        text = json.dumps({"inputs": [entry | {"data": x.ravel().astype(float).round(4).tolist()}]})
        return text.encode(), {"Content-Type": "application/json"}
    entry["parameters"] = {"binary_data_size": x.nbytes}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}})
    return text.encode() + x.tobytes(), {"Inference-Header-Content-Length": str(len(text))}


@contextlib.contextmanager
def start_server(kind: str, path: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    """A server's process, and the address of its inference route."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if kind == "onnxpress":
        command, route = ["-m", "onnxpress", "serve", path, "--port", port], f"/v2/models/{path.stem}/infer"
    else:
        command, route = [Path(__file__).with_name("serving_peers.py"), kind, path, port], "/predict"
    command = [sys.executable, *map(str, command)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield process, f"http://127.0.0.1:{port}{route}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_wrk(url: str, request: Request, connections: int, seconds: int) -> tuple[float, float]:
    """Requests a second, and the p99 in ms."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "body").write_bytes(request[0])
        headers = "\n".join(f'wrk.headers["{name}"] = "{value}"' for name, value in request[1].items())
        Path(directory, "post.lua").write_text(SCRIPT.format(body=Path(directory, "body"), headers=headers))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=60", f"-s{directory}/post.lua", url]
        rate, p99, errors = map(float, subprocess.check_output(command).splitlines()[-1].split())
    if errors:
        sys.exit(f"{url} failed {errors:.0f} requests")
    return rate, p99


def compute_medians(rounds: list[tuple[float, float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def benchmark_small(path: Path) -> dict[str, bool]:
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        for kind, binary in (("litserve", False), ("bare", False), ("onnxpress", False), ("onnxpress", True)):
            with start_server(kind, path) as (_, url):  # One at a time, since an idle LitServe polls.
                run_wrk(url, request := make_request(path, binary), 32, 1)
                rounds[kind, binary].append(run_wrk(url, request, 32, SECONDS))
    metrics = {key: compute_medians(measurements) for key, measurements in rounds.items()}
    rows = [
        [kind, "binary" if raw else "JSON", f"{rate:,.0f}", f"{p99:.1f}"]
        for (kind, raw), (rate, p99) in metrics.items()
    ]
    print_table([path.name, "Tensors", "Requests/s", "p99, ms"], rows)
    over_peer, of_bare = (metrics["onnxpress", False][0] / metrics[kind, False][0] for kind in ("litserve", "bare"))
    return {f"5x LitServe ({over_peer:.1f}x)": over_peer >= 5, f"80% of a bare route ({of_bare:.0%})": of_bare >= 0.8}


def benchmark_large(path: Path) -> dict[str, bool]:
    session, request, direct, served = Session(path), make_request(path, True), [], []
    with start_server("onnxpress", path) as (_, url):
        for _ in range(2 * ROUNDS):
            (latency,) = time_sessions([(session, make_random_inputs(session, 1, 64))], SECONDS / 2)
            direct.append((1000 / latency.mean_ms, latency.p99_ms))
            served.append(run_wrk(url, request, 4, SECONDS))
            time.sleep(0.2)
    metrics = {"onnxruntime, batch 1": compute_medians(direct), "onnxpress, 4 connections": compute_medians(served)}
    print_table(
        [path.name, "Requests/s", "p99, ms"], [[name, *(f"{x:.1f}" for x in row)] for name, row in metrics.items()]
    )
    fraction = compute_medians(served)[0] / compute_medians(direct)[0]
    return {f"{path.name}: 90% of onnxruntime's own rate ({fraction:.0%})": fraction >= 0.9}


async def send_at_rate(url: str, request: Request, rate: float, seconds: float) -> dict[object, list[float]]:
    """Send at a fixed rate, whatever comes back. Gives the ms that each outcome took."""
    outcomes = defaultdict(list)

    async def send(client: aiohttp.ClientSession) -> None:
        start_time = time.perf_counter()
        try:
            async with client.post(url, data=request[0], headers=request[1]) as response:
                await response.read()
                outcome = response.status
        except aiohttp.ClientError as error:
            outcome = type(error).__name__
        outcomes[outcome].append(1000 * (time.perf_counter() - start_time))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client, asyncio.TaskGroup() as sends:
        start_time = time.perf_counter()
        for sent in range(int(rate * seconds)):
            sends.create_task(send(client))
            await asyncio.sleep(start_time + sent / rate - time.perf_counter())
    return outcomes


def benchmark_overload(path: Path) -> dict[str, bool]:
    request, memory = make_request(path, True), []

    async def monitor_memory() -> dict[object, list[float]]:
        load = asyncio.create_task(send_at_rate(url, request, 10 * before, OVERLOAD_SECONDS))
        for _ in range(6):
            await asyncio.sleep(OVERLOAD_SECONDS / 6)
            memory.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1000)
        return await load

    async def terminate_under_load() -> dict[object, list[float]]:
        load = asyncio.create_task(send_at_rate(url, request, 10 * before, 2))
        await asyncio.sleep(2)
        process.terminate()
        return await load

    with start_server("onnxpress", path) as (process, url):
        before, _ = run_wrk(url, request, 4, SECONDS)
        outcomes = asyncio.run(monitor_memory())
        after, _ = run_wrk(url, request, 4, SECONDS)
        drained, code = asyncio.run(terminate_under_load()), process.wait()
    rows = [[key, len(ms), *(f"{x:.0f}" for x in np.percentile(ms, [50, 99]))] for key, ms in outcomes.items()]
    print_table([f"{path.name} at {10 * before:.0f} a second", "Requests", "p50, ms", "p99, ms"], rows)
    counts = {key: len(ms) for key, ms in drained.items()}
    return {
        "every request is served or refused": set(outcomes) <= {200, 429, 503},
        "refusals take under 100 ms": np.percentile(outcomes[429] + outcomes[503], 99) < 100,
        f"flat memory (MB every 10 s: {memory})": max(memory) <= 1.1 * memory[1],
        f"normal service afterwards ({after:.1f} a second, from {before:.1f})": after >= 0.9 * before,
        f"SIGTERM with a full queue loses nothing ({counts})": set(drained) == {200, 429} and code == 0,
    }


@click.command(help=__doc__)
@click.argument("files", type=Path, nargs=-1, required=True)
@click.option("--only", type=click.Choice(["small", "large", "overload"]))
def main(files: tuple[Path, ...], only: str | None) -> None:
    jobs = [
        (benchmark_small, files[0]),
        *((benchmark_large, file) for file in files[1:]),
        (benchmark_overload, files[-1]),
    ]
    results = [part(file) for part, file in jobs if part.__name__.endswith(only or "")]
    report_targets({name: met for result in results for name, met in result.items()})


if __name__ == "__main__":
    main()
