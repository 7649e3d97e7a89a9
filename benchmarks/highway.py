"""Highway networks on MNIST: shipped shallow, compressed, and joined with a ticket and codebooks.

    python benchmarks/highway.py TRAIN.npz TEST.npz -o DIRECTORY [--cifar DIRECTORY]

Runs in DIRECTORY are resumed, so the command can be stopped and given again.
"""

from pathlib import Path

import click
from harness import format_interval, print_table, report_targets, run_in_parallel
from onnxruntime_int8 import export_with_torch
from torch import nn

import onnxpress


def deep() -> nn.Module:
    gated = [onnxpress.Highway(50, gate_bias=-4.0) for _ in range(99)]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 50), nn.ReLU(), *gated, nn.Linear(50, 10))


def wide() -> nn.Module:
    gated = [onnxpress.Highway(256) for _ in range(3)]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), *gated, nn.Linear(256, 10))


def run_training(function: str, model: str, path: Path, **options: object) -> onnxpress.Round:
    return getattr(onnxpress, function)(model, path, **options).final


def compare_files(title: str, files: dict[str, Path], test: Path, scored: Path) -> dict[str, tuple[float, ...]]:
    """Print the files beside the first, and give each one's accuracy, drop, and size and speed against the first.

    Args:
        scored: A lossless export, which knows the preprocessing.
    """
    timings, rows, results = onnxpress.bench(*files.values()).timings, [], {}
    for (name, path), timing in zip(files.items(), timings, strict=True):
        (metrics,) = onnxpress.evaluate(path, test, against=scored).outputs.values()
        speed, top1 = timings[0].latency.p50_ms / timing.latency.p50_ms, metrics["top1"].value
        results[name] = top1, round(metrics["drop"].value, 6), timings[0].bytes / timing.bytes, speed
        latency = f"{1000 * timing.latency.p50_ms:.0f} ({speed:.1f}x)"
        rows.append([name, f"{timing.bytes / 1e3:,.0f}", latency, f"{top1:.2f}", format_interval(metrics["drop"], 2)])
    print_table([title, "KB", "Latency, µs", "Accuracy", "Points lost"], rows)
    return results


@click.command(help=__doc__)
@click.argument("train", type=Path)
@click.argument("test", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where runs, files and the image are kept.")
@click.option("--cifar", type=Path, help="A directory with CIFAR-10's train.npz and test.npz, for short runs on it.")
@click.option("--deep-only", is_flag=True, help="Only the network that is shipped shallow.")
def main(train: Path, test: Path, directory: Path, cifar: Path | None, deep_only: bool) -> None:
    data = {"data": train, "eval_data": test}
    jobs = {
        "deep": ("train", f"{__file__}:deep", data | {"epochs": 8}),
        "conv": ("train", "zoo:highway-conv-32", data | {"epochs": 4}),
        "joined": ("ticket", f"{__file__}:wide", data | {"epochs": 5, "sparsity": 0.9, "rate": 0.4, "rewind": "lr"}),
    }
    for depth in (11, 19, 32) if cifar else ():
        short = {"data": cifar / "train.npz", "steps": 150, "options": onnxpress.TrainOptions(lr=1e-3, batch_size=32)}
        jobs[f"cifar-{depth}"] = "train", f"zoo:highway-cifar-{depth}", short
    jobs = {"deep": jobs["deep"]} if deep_only else jobs
    runs = run_in_parallel(
        run_training, {name: ((f, model, directory / name), options) for name, (f, model, options) in jobs.items()}
    )
    print_table(
        ["Run", "Accuracy", "Seconds on one core"],
        [[n, format_interval(r.accuracy, 2), f"{r.seconds:.0f}"] for n, r in runs.items()],
    )

    def export_run(name: str, run: str) -> Path:
        return onnxpress.export(directory / run, directory / f"{name}.onnx").path

    def compress_run(name: str, run: str, **goal: object) -> Path:
        result = onnxpress.compress(directory / run, directory / f"{name}.onnx", data=train, **goal)
        print(f"{name}: {result.seconds:.0f} s", *result.notes[1:], sep="; ")
        return result.path

    onnxpress.gates(directory / "deep", directory / "gates.png", data=train)
    export_with_torch(onnxpress.load(directory / "deep"), (28, 28), directory / "stock.onnx")
    files = {"stock export": directory / "stock.onnx", "`export`": export_run("deep", "deep")}
    files |= {f"`compress --speedup {n}`": compress_run(f"deep-{n}", "deep", speedup=n) for n in (3, 10)}
    shallow = compare_files("99 highway layers", files, test, files["`export`"])
    _, drop, _, speed = shallow["`compress --speedup 3`"]
    targets = {
        "99 layers reach 97%": shallow["`export`"][0] >= 97,
        "and ship 3x as fast within 0.5 points": speed >= 3 and drop <= 0.5,
    }
    if deep_only:
        report_targets(targets)

    files = {
        "`export`": export_run("conv", "conv"),
        "`compress --size 60KB`": compress_run("conv-60", "conv", size="60KB"),
    }
    conv = compare_files("zoo:highway-conv-32", files, test, files["`export`"])

    files = {
        "highway network": export_run("joined-dense", "joined/round-00"),
        "its ticket": export_run("joined", "joined"),
    }
    files["with codebooks"] = compress_run("joined-pq", "joined", method="pq", block=2, size="80KB")
    compare_files("3 highway layers of 256", files, test, files["highway network"])

    _, conv_drop, ratio, _ = conv["`compress --size 60KB`"]
    report_targets(
        {
            **targets,
            "the convolutional network reaches 99.2%": conv["`export`"][0] >= 99.2,
            "and compresses 10x within 0.3 points": ratio >= 10 and conv_drop <= 0.3,
            **{f"{name} learns": round_.accuracy.low > 20 for name, round_ in runs.items() if name.startswith("cifar")},
        }
    )


if __name__ == "__main__":
    main()
