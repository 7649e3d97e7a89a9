"""Lottery tickets of LeNet-300-100 on MNIST, beside the paper's figures, and what a user's own LeNet ships as.

    python benchmarks/tickets_lenet.py TRAIN.npz TEST.npz -o DIRECTORY [--steps 50000]

Runs in DIRECTORY are resumed, so the command can be stopped and given again.
"""

from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from harness import format_interval, print_table, report_targets, run_in_parallel
from torch import Tensor, nn

import onnxpress

SEEDS = (0, 1, 2)
SPARSITY, ONE_SHOT = 0.96, (0.8, 0.96)
KINDS = ("ticket", "reinit", "random-mask", "one-shot")


class LeNet(nn.Module):
    """As a user would write it: PyTorch's own initialization, and default options."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 300), nn.Linear(300, 100), nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(self.fc2(self.fc1(x.view(len(x), -1)).relu()).relu())


def run_training(function: str, model: str, path: Path, **options: object) -> tuple[onnxpress.Round, ...]:
    return getattr(onnxpress, function)(model, path, **options).rounds


def find_early_stop_step(round_: onnxpress.Round) -> int:
    """The paper's measure of learning speed: the step at which the loss on unseen samples is least."""
    return min(round_.curve, key=lambda point: point[2])[0]


@click.command(help=__doc__)
@click.argument("train", type=Path)
@click.argument("test", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where runs, files and the image are kept.")
@click.option("--steps", default=6000, help="For each round of the paper's experiment.")
def main(train: Path, test: Path, directory: Path, steps: int) -> None:
    data = {"data": train, "eval_data": test}
    paper = data | {"steps": steps, "options": onnxpress.TrainOptions(curve_points=25)}
    controls = {"sparsity": SPARSITY, "controls": ["reinit", "random-mask"], "control_every": 4}
    own, zoo = f"{__file__}:LeNet", "zoo:lenet-300-100"
    jobs = {f"imp-{seed}": ("ticket", zoo, paper | controls | {"seed": seed}) for seed in SEEDS}
    jobs |= {"own-ticket": ("ticket", own, data | {"epochs": 10, "sparsity": SPARSITY})}
    jobs |= {
        f"one-shot-{sparsity}-{seed}": (
            "ticket",
            zoo,
            paper | {"method": "one-shot", "sparsity": sparsity, "seed": seed},
        )
        for sparsity in ONE_SHOT
        for seed in SEEDS
    }
    jobs |= {"own-dense": ("train", own, data | {"epochs": 10})}
    runs = run_in_parallel(
        run_training, {name: ((f, model, directory / name), options) for name, (f, model, options) in jobs.items()}
    )
    onnxpress.plot(*(directory / name for name in jobs if not name.startswith("own")), output=directory / "tickets.png")

    cells = defaultdict(list)
    for name, rounds in runs.items():
        for round_ in rounds:
            if name.startswith("imp"):
                cells[round(round_.remaining, 3), "ticket" if round_.kind == "dense" else round_.kind].append(round_)
            elif name.startswith("one-shot") and round_.kind == "ticket":
                cells[round(round_.remaining, 3), "one-shot"].append(round_)
    accuracy = {key: np.mean([round_.accuracy.value for round_ in rounds]) for key, rounds in cells.items()}
    stop = {key: np.mean(list(map(find_early_stop_step, rounds))) for key, rounds in cells.items()}

    def format_cell(key: tuple[float, str]) -> str:
        half_range = np.ptp([round_.accuracy.value for round_ in cells[key]]) / 2 if key in accuracy else None
        return "" if half_range is None else f"{accuracy[key]:.2f} ± {half_range:.2f} ({stop[key]:,.0f})"

    fractions = sorted({fraction for fraction, kind in cells if kind != "ticket" or fraction == 1}, reverse=True)
    print_table(
        ["Weights", *KINDS],
        [[f"{fraction:.1%}", *(format_cell((fraction, kind)) for kind in KINDS)] for fraction in fractions],
    )
    tickets = [key for key in accuracy if key[1] == "ticket"]
    dense, fifth = (1.0, "ticket"), min(tickets, key=lambda key: abs(key[0] - 0.2))
    worst = min(accuracy[key] for key in tickets) - accuracy[dense]
    targets = {
        f"tickets match the dense network down to 4% (worst {worst:+.2f} points)": worst >= -0.1,
        f"at {fifth[0]:.0%} they learn faster ({stop[fifth] / stop[dense]:.2f} of the steps)": stop[fifth]
        < stop[dense],
        "they beat both controls": all(accuracy[s, "ticket"] > accuracy[s, k] for s, k in accuracy if k in KINDS[1:3]),
    }

    onnxpress.export(directory / "own-dense", directory / "dense.onnx")
    onnxpress.export(directory / "own-ticket", directory / "lossless.onnx")
    for size in ("20KB", "13KB"):
        onnxpress.compress(directory / "own-ticket", directory / f"{size}.onnx", data=train, size=size)
    rows, drops, sizes = [], {}, {}
    for name in ("dense", "lossless", "20KB", "13KB"):
        path = directory / f"{name}.onnx"
        metrics = onnxpress.evaluate(path, test, against=directory / "dense.onnx").outputs["output"]
        drops[name], sizes[name] = round(metrics["drop"].value, 6), path.stat().st_size
        rows.append([name, f"{sizes[name]:,}", f"{metrics['top1'].value:.2f}", format_interval(metrics["drop"], 2)])
    print_table(["File", "Bytes", "Accuracy", "Points lost"], rows)
    targets |= {
        "the ticket is within 0.3 points of train": drops["lossless"] <= 0.3,
        "its lossless file takes at most 60 KB": sizes["lossless"] <= 60_000,
        "in 13 KB it is within 0.5 points": drops["13KB"] <= 0.5,
    }
    report_targets(targets)


if __name__ == "__main__":
    main()
