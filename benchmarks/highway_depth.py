"""The depth experiment: plain beside highway networks on MNIST with SGD. Then 900 layers, trained and exported.

python benchmarks/highway_depth.py TRAIN.npz -o DIRECTORY [--steps 1500]
"""

import itertools
import math
import time
from pathlib import Path

import click
import numpy as np
import torch
from harness import print_table, report_targets, run_in_parallel
from matplotlib.figure import Figure

import onnxpress
from onnxpress.runtime.inference.session import Session

DEPTHS, KINDS, RATES = (10, 20, 50, 100), ("plain", "highway"), (0.002, 0.02, 0.2)
IMAGES, MAX_DEPTH, MAX_DEPTH_STEPS = 5000, 900, 150


def train_for_curve(name: str, path: Path, train: Path, steps: int, lr: float) -> list[tuple]:
    """Each point's step, and the loss and accuracy on the training images. Empty if training diverged."""
    data = tuple(np.load(train)[key][:IMAGES] for key in "xy")
    options = onnxpress.TrainOptions("sgd", lr, batch_size=64, warmup="5%", weight_decay=0, precision="float32")
    try:
        final_round = onnxpress.train(
            f"zoo:{name}", path, data=data, eval_data=data, steps=steps, options=options
        ).final
    except onnxpress.Diverged:
        return []
    return [
        *((step, loss, accuracy) for step, _, loss, accuracy in final_round.curve[:-1]),
        (steps, final_round.loss, final_round.accuracy.value),
    ]


@click.command(help=__doc__)
@click.argument("train", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where runs, files and the image are kept.")
@click.option("--steps", default=1500, help="For each trial, in batches of 64.")
def main(train: Path, directory: Path, steps: int) -> None:
    deepest = f"highway-{MAX_DEPTH}"
    jobs = {deepest: ((deepest, directory / deepest, train, MAX_DEPTH_STEPS, max(RATES)), {})}
    for depth, kind, lr in itertools.product(reversed(DEPTHS), KINDS, RATES):
        jobs[kind, depth, lr] = (f"{kind}-{depth}", directory / f"{kind}-{depth}-{lr}", train, steps, lr), {}
    curves = run_in_parallel(train_for_curve, jobs)

    figure, final, rows = Figure(figsize=(9, 3), layout="constrained"), {}, []
    for depth, axes in zip(DEPTHS, figure.subplots(1, len(DEPTHS), sharey=True), strict=True):
        rows.append([depth])
        for kind in KINDS:
            losses = {lr: curves[kind, depth, lr][-1][1] if curves[kind, depth, lr] else math.inf for lr in RATES}
            lr = min(losses, key=losses.get)
            final[kind, depth] = losses[lr]
            rows[-1].append(f"{losses[lr]:.2g} (rate {lr})")
            axes.semilogy(*list(zip(*curves[kind, depth, lr], strict=True))[:2], label=kind)
        rows[-1].append(f"{final['plain', depth] / final['highway', depth]:,.1f}")
        axes.set(title=f"{depth} layers", xlabel="step")
    figure.axes[0].set_ylabel("training loss")
    figure.axes[0].legend()
    figure.savefig(directory / "depth.png", dpi=100)
    print_table(["Layers", "Plain, training loss", "Highway", "Ratio"], rows)

    seconds, x = {}, np.load(train)["x"][-64:, None].astype(np.float32) / 255
    onnxpress.export("zoo:highway-2", directory / "deep.onnx")  # The exporter's first call also loads it.
    for depth, model in ((MAX_DEPTH // 9, f"zoo:highway-{MAX_DEPTH // 9}"), (MAX_DEPTH, directory / deepest)):
        start_time = time.perf_counter()
        onnxpress.export(model, directory / "deep.onnx")
        seconds[depth] = time.perf_counter() - start_time
    expected = onnxpress.load(directory / deepest)(torch.tensor(x)).detach().numpy()
    error = np.abs(Session(directory / "deep.onnx")([x])[0] - expected).max()
    print_table(
        ["Layers", "Export, s", "ms a layer"], [[n, f"{s:.0f}", f"{1000 * s / n:.0f}"] for n, s in seconds.items()]
    )
    growth, accuracy = seconds[MAX_DEPTH] / seconds[MAX_DEPTH // 9], curves[deepest][-1][2]
    report_targets(
        {
            "at 100 layers, highway's loss is 100x lower": final["plain", 100] >= 100 * final["highway", 100],
            f"{MAX_DEPTH} layers learn ({accuracy:.1f}% after {MAX_DEPTH_STEPS} steps)": accuracy >= 85,
            f"their file matches PyTorch (within {error:.1e})": error < 1e-3,
            f"9x the depth exports in at most 9x the time ({growth:.1f}x)": growth <= 9,
        }
    )


if __name__ == "__main__":
    main()
