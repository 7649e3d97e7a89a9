import numpy as np
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.training.augmentation import append_augmented_copies
from tests.fixtures.models import make_smooth_images


def test_copies_follow_the_unchanged_originals_and_are_repeatable():
    x = make_smooth_images(10)
    dataset = append_augmented_copies(make_tensor_dataset([x]), copy_count=2, seed=0)
    (first,), (second,) = (dataset.read(np.arange(dataset.sample_count)).inputs for _ in range(2))
    assert len(first) == 30
    assert torch.equal(first, second)
    assert torch.equal(first[:10], x)
    assert all(any(torch.equal(copy, image) for copy in first[10:20]) for image in x.flip(3))
    assert not any(torch.equal(copy, image) for copy in first[20:] for image in [*x, *x.flip(3)])


def test_spare_time_calibrates_on_augmented_copies_and_widens_the_beam(tmp_path, monkeypatch):
    def raise_calibration(graph, allocation, quantizers, rate_policy, calibration, *_):
        beam_width = quantizers["0.weight"].beam_width
        raise InterruptedError([calibration.dataset.sample_count, calibration.augmentation_factor, beam_width])

    monkeypatch.setattr("onnxpress.pipeline.candidate_builder.quantize_layers", raise_calibration)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
    pixels = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
    inputs = onnxpress.InputOptions(shape=(1, 3, 16, 16), mean=(0.5,) * 3, std=(0.25,) * 3)
    with pytest.raises(InterruptedError) as error:
        onnxpress.compress(model, tmp_path / "m.onnx", data=pixels, inputs=inputs, size="10KB", time="1h")
    assert error.value.args[0] == [4 * 32, 4, 256]
