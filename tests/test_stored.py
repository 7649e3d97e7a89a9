"""What earlier releases wrote must keep opening. The files in `stored/` are never written again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import onnxpress
from tests.fixtures.models import compute_relative_error, run_file

STORED = Path(__file__).parent / "stored"


def build_model():
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda directory: directory.name)
def directory(request):
    return request.param


def test_stored_run_opens_with_its_edits_and_masks(directory, tmp_path):
    sample = np.load(directory / "sample.npz")
    model = onnxpress.load(directory / "run", source=build_model())
    assert (model[0].out_channels, int(model[4].weight.count_nonzero())) == (8, int(sample["survivors"]))
    onnxpress.export(directory / "run", tmp_path / "m.onnx", source=build_model())
    assert compute_relative_error(run_file(tmp_path / "m.onnx", sample["x"])[0], sample["output"]) < 1e-5
    assert compute_relative_error(model(torch.tensor(sample["x"])), sample["output"]) < 1e-5
    assert onnxpress.plot(directory / "run", output=tmp_path / "accuracy.png").stat().st_size > 5000


def test_stored_file_keeps_its_metadata(directory):
    inspection = onnxpress.inspect(directory / "model.onnx")
    assert (inspection.classes, inspection.preprocessing.std, inspection.settings["method"]) == (
        tuple("abcd"),
        (0.25,),
        "pq",
    )
    assert [(layer.name, layer.form[:15]) for layer in inspection.layers][-1] == ("4.weight", "sparse codebook")


def test_stored_file_evaluates_and_unpacks(directory, tmp_path):
    unpacked, x = (
        onnxpress.unpack(directory / "model.onnx", tmp_path / "m.onnx"),
        np.load(directory / "sample.npz")["x"],
    )
    accuracy = onnxpress.evaluate(directory / "model.onnx", x, against=unpacked.path)
    assert accuracy.outputs["output"]["agreement"].value == 100
