"""`--max-drop` on data that the search never saw, `--time`, and how the work grows with the samples.

IMAGENET holds the directories calibration and validation, and MNIST the files train.npz and test.npz.

python benchmarks/goals.py IMAGENET MNIST -o DIRECTORY [--only drop|time|growth]
"""

from pathlib import Path

import click
from harness import print_table, report_targets
from imagenet import compress_cached, format_accuracy_cells

import onnxpress
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.data.images import list_image_suffixes

RESNET = "timm:resnet18.tv_in1k"
HEADERS = ["KB", "Top-1", "Points lost", "KL", "Made in, s"]


def get_metrics(result: dict) -> dict:
    return result["accuracy"]["outputs"]["output"]


def format_cells(result: dict, seconds: float, peak: float) -> list[str]:
    return [f"{result['bytes'] / 1e3:,.0f}", *format_accuracy_cells(get_metrics(result)), f"{seconds:.0f}"]


def compress_resnet(imagenet: Path, directory: Path, name: str, *options: object, data: Path | None = None) -> tuple:
    dataset = "--data", data or imagenet / "calibration", "--eval", imagenet / "validation"
    return compress_cached(directory / f"resnet18-tv{name}.onnx", RESNET, *dataset, *options)


def benchmark_drop(imagenet: Path, mnist: Path, directory: Path) -> dict[str, bool]:
    onnxpress.train("zoo:lenet-300-100", directory / "lenet", data=mnist / "train.npz", epochs=6)
    digits = directory / "lenet", "--data", mnist / "train.npz", "--eval", mnist / "test.npz"
    runs = {
        "LeNet, with labels": {
            n: compress_cached(directory / f"lenet-{n}.onnx", *digits, "--max-drop", n) for n in (0.3, 1.5)
        },
        "ResNet-18, without": {n: compress_resnet(imagenet, directory, f"-drop-{n}", "--max-drop", n) for n in (1, 3)},
    }
    rows = [[name, points, *format_cells(*run)] for name, both in runs.items() for points, run in both.items()]
    print_table(["Model", "`--max-drop`", *HEADERS], rows)
    targets = {}
    for name, both in runs.items():
        tight, loose = (result["bytes"] for result, _, _ in both.values())
        targets[f"{name}: a larger allowance gives a smaller file"] = loose < tight
        targets[f"{name}: both hold"] = all(get_metrics(run[0])["drop"]["value"] <= n for n, run in both.items())
    return targets


def benchmark_time(imagenet: Path, mnist: Path, directory: Path) -> dict[str, bool]:
    runs = {
        limit: compress_resnet(
            imagenet, directory, f"-size-1.615MB{limit}", "--size", "1.615MB", *["--time", limit] * bool(limit)
        )
        for limit in ("60s", "", "10m")
    }
    print_table(["`--time`", *HEADERS], [[limit or "none", *format_cells(*run)] for limit, run in runs.items()])
    kl = [get_metrics(result)["kl"]["value"] for result, _, _ in runs.values()]
    return {"more time gives a closer file": kl[0] > kl[1] > kl[2]}


def benchmark_growth(imagenet: Path, mnist: Path, directory: Path) -> dict[str, bool]:
    if not (few := directory / "hundred").exists():
        few.mkdir()
        for file in FileListing.scan(imagenet / "calibration", list_image_suffixes()).files[::10]:
            (few / file.name).symlink_to(file.resolve())
    small = compress_resnet(imagenet, directory, "-hundred", "--size", "1.615MB", data=few)
    large = compress_resnet(imagenet, directory, "-size-1.615MB", "--size", "1.615MB")
    rows = [[count, *format_cells(*run), f"{run[2] / 1e9:.1f}"] for count, run in ((100, small), (1000, large))]
    print_table(["Images", *HEADERS, "Peak, GB"], rows)
    return {"at most 10x the time": large[1] <= 10 * small[1], "at most 2x the memory": large[2] <= 2 * small[2]}


@click.command(help=__doc__)
@click.argument("imagenet", type=Path)
@click.argument("mnist", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", type=click.Choice(["drop", "time", "growth"]))
def main(imagenet: Path, mnist: Path, directory: Path, only: str | None) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    results = [
        part(imagenet, mnist, directory)
        for part in (benchmark_drop, benchmark_time, benchmark_growth)
        if part.__name__.endswith(only or "")
    ]
    report_targets({name: met for result in results for name, met in result.items()})


if __name__ == "__main__":
    main()
