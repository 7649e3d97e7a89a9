"""The README's table: onnxpress beside the stock float32 export and onnxruntime's static int8.

python benchmarks/imagenet.py CALIBRATION VALIDATION -o DIRECTORY [--only resnet50]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import click
import timm
from harness import print_table, report_targets
from onnxruntime_int8 import export_with_torch, quantize_static_int8

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph

# For each model and options: the maximum drop and KL, and the minimum compression ratio.
JOBS = {
    "resnet50.tv_in1k": {"--size 4MB": (2.4, 0.115, 25.5), "--size 5MB": (1.8, 0.065, 20.4), "": (1.2, 0.015, 11.1)},
    "resnet18.tv_in1k": {"--size 1.2MB": (3.9, 0.18, 39)},
    "resnet50.a1_in1k": {"--size 5MB": (4, 0.3, 20.4)},
    "mobilenetv3_small_100.lamb_in1k": {"": (1.2, 0.015, 4)},
}


def run_onnxpress(*arguments: object) -> tuple[dict, float, float]:
    """A command's result, its seconds and its peak bytes."""
    command = [sys.executable, "-m", "onnxpress", *map(str, arguments), "--json"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return json.loads(output), time.perf_counter() - start_time, 1024 * usage.ru_maxrss


def compress_cached(path: Path, *arguments: object) -> tuple[dict, float, float]:
    """The same for `compress`, unless the file has been made before."""
    if not (record := path.with_suffix(".json")).exists():
        record.write_text(json.dumps(run_onnxpress("compress", *arguments, "-o", path)))
    return json.loads(record.read_text())


def format_accuracy_cells(metrics: dict) -> list[str]:
    drop = metrics["drop"]
    return [
        f"{metrics['top1']['value']:.1f}",
        f"{drop['value']:.1f} [{drop['low']:.1f}, {drop['high']:.1f}]",
        f"{metrics['kl']['value']:.4f}",
    ]


@click.command(help=__doc__)
@click.argument("calibration", type=Path)
@click.argument("validation", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", default="", help="Only models whose name starts with this.")
def main(calibration: Path, validation: Path, directory: Path, only: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    rows, targets = [], {}
    for name, jobs in JOBS.items():
        if not name.startswith(only):
            continue
        short = name.removesuffix("_in1k").replace(".", "-")
        results = {}
        for options in jobs:
            path = directory / f"{short}{options.replace('--', '-').replace(' ', '-')}.onnx"
            results[options] = (
                path,
                *compress_cached(path, f"timm:{name}", "--data", calibration, "--eval", validation, *options.split()),
            )
        plain, peer = directory / f"{short}-float32.onnx", directory / f"{short}-onnxruntime-int8.onnx"
        export_with_torch(timm.create_model(name, pretrained=True), (3, 224, 224), plain)
        peer_seconds = quantize_static_int8(plain, peer, path, calibration)
        # The peer's file records no preprocessing, so it takes that of the file that it is compared with.
        run_onnxpress("export", f"timm:{name}", "-o", directory / "lossless.onnx")
        scored, _, _ = run_onnxpress("eval", peer, "--data", validation, "--against", directory / "lossless.onnx")
        (peer_metrics,) = scored["outputs"].values()

        timings = onnxpress.bench(plain, peer, *(job[0] for job in results.values()), seconds=5).timings
        cells = [
            [f"{t.bytes / 1e6:.2f}", f"{t.latency.p50_ms:.2f}", f"{t.load_ms:.0f}", f"{t.load_peak_bytes / 1e6:.0f}"]
            for t in timings
        ]
        rows.append([short, "float32", *cells[0], f"{peer_metrics['reference_top1']['value']:.1f}", "", "", ""])
        rows.append(["", "onnxruntime int8", *cells[1], *format_accuracy_cells(peer_metrics), f"{peer_seconds:.0f}"])
        for (options, (path, result, seconds, peak)), timing, row in zip(
            results.items(), timings[2:], cells[2:], strict=True
        ):
            metrics = result["accuracy"]["outputs"]["output"]
            rows.append(["", f"onnxpress {options}".strip(), *row, *format_accuracy_cells(metrics), f"{seconds:.0f}"])
            (drop, kl, ratio), job = jobs[options], f"{short} {options}".strip()
            speed = timings[1].latency.p50_ms / timing.latency.p50_ms
            targets |= {
                f"{job}: at most {drop} points lost": round(metrics["drop"]["value"], 6) <= drop,
                f"{job}: a KL of at most {kl}": metrics["kl"]["value"] <= kl,
                f"{job}: at least {ratio}x smaller": timings[0].bytes / timing.bytes >= ratio,
                f"{job}: at least 0.95x the speed of int8 ({speed:.2f}x)": speed >= 0.95,
                f"{job}: no decoder left after loading": not load_optimized_graph(path).unfolded_node_count,
                f"{job}: made in 10 minutes and 6 GB ({peak / 1e9:.1f} GB)": seconds <= 600 and peak <= 6e9,
            }
    headers = [
        "Model",
        "File",
        "MB",
        "Latency, ms",
        "Load, ms",
        "Load peak, MB",
        "Top-1",
        "Points lost",
        "KL",
        "Made in, s",
    ]
    print_table(headers, rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
