"""Codebooks on ResNet-18 and ResNet-50, and each step from plain k-means to `--method pq` at one size.

python benchmarks/codebooks.py CALIBRATION VALIDATION -o DIRECTORY [--only sizes|methods]
"""

from pathlib import Path

import click
import numpy as np
import timm
from harness import format_interval, print_table, report_targets
from onnxruntime_int8 import export_with_torch, quantize_static_int8

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_random_inputs

# For each model: the size, and the maximum drop.
SIZES = {"resnet18.tv_in1k": ("2.3MB", 4.0), "resnet50.tv_in1k": ("5.34MB", None)}
PAPER = {"method": "pq", "block": "small"}
HEADERS = ["MB", "Top-1", "Points lost", "Top-1 agreement, %", "KL", "Made in, s"]


def format_cells(result: onnxpress.Result) -> list[str]:
    metrics = result.accuracy.outputs["output"]
    return [
        f"{result.bytes / 1e6:.2f}",
        f"{metrics['top1'].value:.1f}",
        format_interval(metrics["drop"], 1),
        f"{metrics['agreement'].value:.1f}",
        f"{metrics['kl'].value:.3f}",
        f"{result.seconds:.0f}",
    ]


def benchmark_sizes(data: dict, directory: Path) -> dict[str, bool]:
    rows, targets = [], {}
    for name, (size, max_drop) in SIZES.items():
        path, plain, peer = (directory / f"{name}-{kind}.onnx" for kind in ("pq", "unpacked", "int8"))
        result = onnxpress.compress(f"timm:{name}", path, method="pq", size=size, **data)
        export_with_torch(timm.create_model(name, pretrained=True), (3, 224, 224), peer)
        quantize_static_int8(peer, peer, path, data["data"])
        latency_ms, peer_ms = (timing.latency.p50_ms for timing in onnxpress.bench(path, peer, seconds=6).timings)
        blocked = sum(x.weights for x in result.layers if x.form.startswith("codebook") and not x.form.endswith("x1"))
        fraction = blocked / sum(layer.weights for layer in result.layers)
        rows.append([name, *format_cells(result), f"{fraction:.1%}", f"{latency_ms:.2f}", f"{peer_ms:.2f}"])
        onnxpress.unpack(path, plain)
        x = make_random_inputs(Session(path), 5, 0)
        targets |= {
            f"{name}: made in 20 minutes": result.seconds <= 1200,
            f"{name}: blocks of 2 or more for 95% of the weights": fraction >= 0.95,
            f"{name}: at least 0.95x the speed of int8": peer_ms / latency_ms >= 0.95,
            f"{name}: no decoder left after loading": not load_optimized_graph(path).unfolded_node_count,
            f"{name}: unpacked, the same outputs": np.array_equal(Session(path)(x)[0], Session(plain)(x)[0]),
        }
        if max_drop:
            targets[f"{name}: at most {max_drop} points lost"] = (
                result.accuracy.outputs["output"]["drop"].value <= max_drop
            )
    print_table(["Model", *HEADERS, "In blocks", "Latency, ms", "onnxruntime int8, ms"], rows)
    return targets


def benchmark_methods(data: dict, directory: Path) -> dict[str, bool]:
    def compress_resnet(**options: object) -> onnxpress.Result:
        return onnxpress.compress("timm:resnet18.tv_in1k", directory / "method.onnx", **data, **options)

    results = {
        "plain k-means": compress_resnet(**PAPER, objective="weights"),
        "the paper's objective": compress_resnet(**PAPER, objective="outputs"),
        "the same, distilled for 4 epochs": compress_resnet(**PAPER, objective="outputs", distil=4),
    }
    size = min(result.bytes for result in results.values())
    results |= {f"`--method {method}`": compress_resnet(method=method, size=size) for method in ("pq", "grid")}
    print_table(["ResNet-18", *HEADERS], [[name, *format_cells(result)] for name, result in results.items()])
    kmeans, paper, distilled, pq, _ = (result.accuracy.outputs["output"]["kl"].value for result in results.values())
    return {
        "the paper's objective beats plain k-means": paper < kmeans,
        "pq beats them all": pq < min(kmeans, paper, distilled),
    }


@click.command(help=__doc__)
@click.argument("calibration", type=Path)
@click.argument("validation", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", type=click.Choice(["sizes", "methods"]))
def main(calibration: Path, validation: Path, directory: Path, only: str | None) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    data = {"data": calibration, "eval_data": validation}
    parts = [
        part(data, directory) for part in (benchmark_sizes, benchmark_methods) if part.__name__.endswith(only or "")
    ]
    report_targets({name: met for part in parts for name, met in part.items()})


if __name__ == "__main__":
    main()
