"""The README's image, from the ResNet files that imagenet.py has left in DIRECTORY.

python benchmarks/frontier.py DIRECTORY -o OUT.png
"""

import json
from pathlib import Path

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxpress.reports.figures import save_figure

STOCK, PQF, DKM = "Stock et al., retrained", "PQF, retrained with labels", "DKM, retrained with labels"
CERWU = "CERWU, 40,000 images, convolutions only"
# Size in MB, and points lost as each paper reports them: CERWU on 16,000 validation images, the others on all 50,000.
PAPERS = {
    "resnet18": {
        STOCK: [(1.08, 8.58), (1.62, 3.95)],
        PQF: [(1.08, 6.43), (1.62, 3.02)],
        CERWU: [(1.82, 3.20), (2.55, 0.59)],
    },
    "resnet50": {
        STOCK: [(3.34, 7.94), (5.34, 2.36)],
        PQF: [(3.34, 3.97), (5.34, 1.11)],
        DKM: [(3.3, 1.65)],
        CERWU: [(3.93, 3.53), (5.08, 1.02), (5.58, 0.70)],
    },
}
COLORS = {STOCK: "C1", PQF: "C2", DKM: "C3", CERWU: "C4"}


def draw_model(axes: Axes, name: str, directory: Path) -> None:
    results = [json.loads(file.read_text())[0] for file in directory.glob(f"{name}-tv*.json")]
    results.sort(key=lambda result: result["bytes"])
    drops = [result["accuracy"]["outputs"]["output"]["drop"] for result in results]
    error_bars = [[abs(drop[end] - drop["value"]) for drop in drops] for end in ("low", "high")]
    sizes, label = [result["bytes"] / 1e6 for result in results], "onnxpress, 1,000 unlabelled images"
    axes.errorbar(sizes, [drop["value"] for drop in drops], error_bars, marker="o", capsize=3, label=label)
    for paper, points in PAPERS[name].items():
        axes.plot(*zip(*points, strict=True), "s--", color=COLORS[paper], label=paper)
    axes.set_xlabel(f"ResNet-{name.removeprefix('resnet')}, MB")
    axes.grid(alpha=0.3)


@click.command(help=__doc__)
@click.argument("directory", type=Path)
@click.option("-o", "output", type=Path, required=True)
def main(directory: Path, output: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(PAPERS), sharey=True)
    for axes, name in zip(panels, PAPERS, strict=True):
        draw_model(axes, name, directory)
    panels[0].set_ylabel("top-1 points lost")
    panels[-1].legend(fontsize="small")
    save_figure(figure, output)


if __name__ == "__main__":
    main()
