import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import onnxpress
from onnxpress import Highway, HighwayConv2d
from tests.fixtures.models import build_mlp, compute_relative_error, make_blobs, run_file


def build_model(*gate_biases):
    return nn.Sequential(nn.Linear(16, 32), *(Highway(32, bias) for bias in gate_biases), nn.Linear(32, 4))


@pytest.fixture
def layer_based_speedup(monkeypatch):
    """Replace timing by the ratio of tensor counts, which is deterministic."""

    def measure_speedup(evaluator, candidate):
        return len(evaluator.original.graph.tensors) / len(candidate.graph.tensors)

    monkeypatch.setattr("onnxpress.pipeline.candidate_evaluator.CandidateEvaluator.measure_speedup", measure_speedup)


def test_every_highway_variant_exports(tmp_path):
    convs = [HighwayConv2d(8, stride=2, in_channels=3, resize="pad"), HighwayConv2d(8, learn_carry=True)]
    dense = [
        Highway(12, in_width=32, resize="subsample"),
        Highway(6, in_width=12, resize="plain", activation=nn.PReLU()),
    ]
    model, x = nn.Sequential(*convs, nn.Flatten(), *dense), torch.randn(5, 3, 4, 4)
    onnxpress.export(model, tmp_path / "m.onnx", data=x)
    assert compute_relative_error(run_file(tmp_path / "m.onnx", x)[0], model(x)) < 1e-5


@pytest.mark.parametrize(
    "options", [{"method": "grid"}, {"method": "pq", "block": 2, "distil": 1}, {"activations": "int8"}]
)
def test_highway_layers_compress_with_exact_gate_biases(tmp_path, options):
    model, x = build_model(-1.234), torch.randn(400, 16)
    nn.init.normal_(model[1].gate.bias, std=0.3)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, size="6KB", **options)
    assert "exact" not in {layer.form for layer in result.layers}
    stored = map(onnx.numpy_helper.to_array, onnx.load(result.path).graph.initializer)
    assert any(np.array_equal(tensor, (model[1].gate.bias - 1.234).detach()) for tensor in stored)
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < (0.2 if "block" in options else 0.06)


def test_speedup_removes_closed_layers_and_distils_the_rest(tmp_path, layer_based_speedup):
    model, (x, _) = build_model(-5.0, 0.0, -3.0, -4.0), make_blobs(3000)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, speedup=2, size="1MB")
    assert [layer.name for layer in result.layers] == ["0.weight", "2.transform.weight", "2.gate.weight", "5.weight"]
    assert "3 of 4 blocks were dropped" in result.notes[1]
    undistilled = compute_relative_error(nn.Sequential(model[0], model[2], model[5])(x), model(x))
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.6 * undistilled


@pytest.mark.parametrize(
    ("model", "message"),
    [(lambda: build_model(-2.0), "with maximal pruning"), (lambda: build_mlp(16, 16), "no blocks, channels")],
)
def test_unreachable_speedup_writes_nothing(tmp_path, layer_based_speedup, model, message):
    with pytest.raises(onnxpress.GoalNotMet, match=message):
        onnxpress.compress(model(), tmp_path / "m.onnx", data=make_blobs(64)[0], speedup=5, size="1MB")
    assert not list(tmp_path.iterdir())


def test_gates_identifies_the_active_layer(tmp_path):
    model, (x, y) = build_model(-30.0, 1.0), make_blobs(100)
    result = onnxpress.gates(model, tmp_path / "gates.png", data=(x, y))
    closed, used = result.layers
    assert closed.activity < 1e-6 < 0.5 < used.activity
    assert closed.closed_loss == pytest.approx(result.loss)
    assert used.closed_loss == pytest.approx(nn.functional.cross_entropy(model[3](model[0](x)), y).item(), rel=1e-4)
    assert Image.open(result.path).size == (770, 660)
    assert onnxpress.gates(model, tmp_path / "gates.svg", data=x).layers[0].closed_loss < 1e-6
