"""Ways to rewind, a random mask and Early-Bird, on ResNet-20 and CIFAR-10 with a shortened schedule.

    python benchmarks/tickets_cifar.py TRAIN.npz TEST.npz -o DIRECTORY [--steps 30000]

Runs in DIRECTORY are resumed, so the command can be stopped and given again.
"""

import shutil
from pathlib import Path

import click
from harness import format_interval, print_table, run_in_parallel

import onnxpress

SPARSITY, CHANNELS = 0.8, 0.5


def run_ticket(path: Path, warmup: str, **options: object) -> tuple[onnxpress.Round, ...]:
    train_options = onnxpress.TrainOptions(lr=0.1, warmup=warmup, batch_size=64)
    return onnxpress.ticket("zoo:resnet-20", path, options=train_options, **options).rounds


@click.command(help=__doc__)
@click.argument("train", type=Path)
@click.argument("test", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where runs and images are kept.")
@click.option("--steps", default=1200, help="For each round, in batches of 64.")
def main(train: Path, test: Path, directory: Path, steps: int) -> None:
    common = {"data": train, "eval_data": test, "steps": steps}
    magnitude = common | {"method": "one-shot", "sparsity": SPARSITY}
    jobs = {
        "rewind to 0": ("0", magnitude | {"rewind": 0, "controls": ["random-mask"]}),
        "rewind to 0, with warmup": ("30%", magnitude | {"rewind": 0}),
        "rewind to 5%": ("0", magnitude | {"rewind": "5%"}),
        "rewind the learning rate": ("0", magnitude | {"rewind": "lr"}),
        "Early-Bird": ("0", common | {"method": "early-bird", "sparsity": CHANNELS}),
    }
    runs = run_in_parallel(
        run_ticket,
        {name: ((directory / f"run-{i}", warmup), options) for i, (name, (warmup, options)) in enumerate(jobs.items())},
    )
    rows = []
    for name, rounds in runs.items():
        for round_ in rounds:
            if round_.kind != "search" and (round_.kind != "dense" or name.startswith("rewind to 0")):
                cost = [other for other in rounds if other is round_ or other is rounds[0]]
                total_steps = sum(other.last_step - other.first_step for other in cost)
                drop = format_interval(round_.drop, 1) if round_.drop else ""
                seconds = f"{sum(other.seconds for other in cost):.0f}"
                rows.append(
                    [
                        name,
                        round_.kind,
                        f"{round_.remaining:.0%}",
                        f"{round_.accuracy.value:.1f}",
                        drop,
                        f"{total_steps:,}",
                        seconds,
                    ]
                )
    print_table(["Run", "Network", "Weights", "Accuracy", "Points lost", "Steps in all", "Seconds on one core"], rows)
    shutil.copy(directory / f"run-{len(jobs) - 1}/mask-distance.png", directory)


if __name__ == "__main__":
    main()
