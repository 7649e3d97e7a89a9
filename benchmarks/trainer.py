"""The trainer beside the usual loop: a DataLoader, per-image transforms, and `torch.nn.utils.prune`.

python benchmarks/trainer.py MNIST_TRAIN.npz
"""

import copy
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch
from harness import print_table, report_targets
from PIL import Image
from torch import nn
from torch.nn.utils import prune
from torchvision import transforms

import onnxpress
from onnxpress.compressor.models.zoo import get_architecture

ROUNDS = 3
# For each network: its input's side and channels, the batch size, the steps that are timed, and the target.
CASES = {"lenet-300-100": (28, 1, 60, 600, 3.5), "conv-4": (32, 3, 60, 30, 2.0)}


class ImageDataset(torch.utils.data.Dataset):
    """As torchvision's MNIST and CIFAR-10 give them."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self.x, self.y = x, y
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.13, 0.31)])

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.x[i])), int(self.y[i])


def time_usual_loop(model: nn.Module, data: ImageDataset, batch: int, steps: int) -> float:
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.8)
    optimizer, start_time = torch.optim.Adam(model.parameters()), time.perf_counter()
    for x, y in itertools.islice(torch.utils.data.DataLoader(data, batch, shuffle=True), steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return (time.perf_counter() - start_time) / steps


def time_trainer(model: nn.Module, data: ImageDataset, batch: int, steps: int) -> float:
    """A masked round, with one look at its learning curve. The dataset is read once beforehand, for all rounds."""
    options = onnxpress.TrainOptions(batch_size=batch, curve_points=1)
    with tempfile.TemporaryDirectory() as directory:
        few = torch.utils.data.Subset(data, range(batch))
        search = {"method": "one-shot", "sparsity": 0.8, "rewind": 0, "device": "cpu"}
        return (
            onnxpress.ticket(
                model, directory, data=data, eval_data=few, steps=steps, options=options, **search
            ).final.seconds
            / steps
        )


@click.command(help=__doc__)
@click.argument("train", type=Path)
def main(train: Path) -> None:
    rows, targets = [], {}
    for name, (side, channels, batch, steps, target) in CASES.items():
        x, y = (np.load(train)[key][: batch * steps] for key in "xy")
        x = np.pad(x, [(0, 0), (0, side - 28), (0, side - 28)])
        data, model = ImageDataset(x if channels == 1 else np.stack([x] * 3, -1), y), get_architecture(name).build()
        pairs = [
            (time_usual_loop(model, data, batch, steps), time_trainer(model, data, batch, steps)) for _ in range(ROUNDS)
        ]
        before, after = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
        rows.append([name, f"{before:.1f}", f"{after:.1f}", f"{before / after:.1f}x"])
        targets[f"{name}: at least {target}x as fast"] = before / after >= target
    print_table(["Masked network, Adam, batch 60", "Usual loop, ms a step", "onnxpress", "Speed-up"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
