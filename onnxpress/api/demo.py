"""`demo`: train a small network on scikit-learn's handwritten digits, then compress it."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from onnxpress.api.compress import compress
from onnxpress.api.train import train
from onnxpress.compressor.training.options import TrainOptions
from onnxpress.pipeline.result import Result
from onnxpress.runtime.progress import Progress, ignore_progress

_TEST_SAMPLE_COUNT, _EPOCHS = 500, 8


def demo(
    folder: str | Path = "demo", *, seed: int = 0, device: str = "cpu", progress: Progress = ignore_progress
) -> Result:
    """Write `digits.onnx`, its run and its data into the directory `folder`. Nothing is downloaded."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    order = np.random.default_rng(seed).permutation(len(digits.target))
    x = (digits.images[order, None] / 16).astype(np.float32)
    y = digits.target[order]
    train_data, test_data = folder / "digits-train.npz", folder / "digits-test.npz"
    np.savez(train_data, x=x[_TEST_SAMPLE_COUNT:], y=y[_TEST_SAMPLE_COUNT:])
    np.savez(test_data, x=x[:_TEST_SAMPLE_COUNT], y=y[:_TEST_SAMPLE_COUNT])
    run = folder / f"digits-run-{seed}"
    common: dict[str, Any] = {
        "data": train_data,
        "eval_data": test_data,
        "seed": seed,
        "device": device,
        "progress": progress,
    }
    train("zoo:digits-cnn", run, epochs=_EPOCHS, options=TrainOptions(lr=5e-3, batch_size=64, warmup="20%"), **common)
    return compress(run, folder / "digits.onnx", **common)
