"""Early-Bird beside its dense twin, on four Conv-BatchNorm layers and 10,000 MNIST images.

python benchmarks/early_bird.py TRAIN.npz TEST.npz -o DIRECTORY
"""

import shutil
from pathlib import Path

import click
import numpy as np
from harness import format_interval, print_table, report_targets
from onnxruntime_int8 import quantize_static_int8
from torch import nn

import onnxpress

IMAGES, EPOCHS, SPARSITY, BATCH = 10_000, 24, 0.6, 100


def build_model() -> nn.Module:
    layers = []
    for inputs, width, stride in [(1, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]:
        layers += [nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


@click.command(help=__doc__)
@click.argument("train", type=Path)
@click.argument("test", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where runs and files are kept.")
def main(train: Path, test: Path, directory: Path) -> None:
    data = tuple(np.load(train)[key][:IMAGES] for key in "xy")
    common = {"data": data, "eval_data": test, "epochs": EPOCHS}
    for name in ("dense", "bird"):  # Whole calls are timed, so nothing may be resumed.
        shutil.rmtree(directory / name, ignore_errors=True)
    ticket = onnxpress.ticket(
        f"{__file__}:build_model", directory / "bird", method="early-bird", sparsity=SPARSITY, **common
    )
    dense = onnxpress.train(f"{__file__}:build_model", directory / "dense", **common)

    files = [directory / f"{name}.onnx" for name in ("dense", "dense-int8", "bird")]
    onnxpress.export(dense.path, files[0])
    quantize_static_int8(files[0], files[1], files[0], data)
    onnxpress.compress(ticket.path, files[2], data=data)
    timings = onnxpress.bench(*files, batches=[BATCH]).timings
    metrics = [onnxpress.evaluate(file, test, against=files[0]).outputs["output"] for file in files]
    names = ["dense, float32", "dense, onnxruntime int8", "Early-Bird, compressed"]
    rows = [
        [
            name,
            seconds,
            f"{t.bytes / 1e3:.0f}",
            f"{t.latency.p50_ms:.2f}",
            f"{f['top1'].value:.2f}",
            format_interval(f["drop"], 2),
        ]
        for name, seconds, t, f in zip(
            names, [f"{dense.seconds:.0f}", "", f"{ticket.seconds:.0f}"], timings, metrics, strict=True
        )
    ]
    print_table(["Network", "Training, s", "KB", f"Batch of {BATCH}, ms", "Accuracy", "Points lost"], rows)
    print(*ticket.notes, [layer.out_channels for layer in ticket.model if isinstance(layer, nn.Conv2d)], sep="\n")
    fraction, speed = ticket.seconds / dense.seconds, timings[1].latency.p50_ms / timings[2].latency.p50_ms
    report_targets(
        {
            "within 1 point of dense": metrics[2]["drop"].value <= 1,
            f"in at most 0.75 of the training time ({fraction:.2f})": fraction <= 0.75,
            f"at least 2x the speed of dense int8 ({speed:.1f}x)": speed >= 2,
        }
    )


if __name__ == "__main__":
    main()
