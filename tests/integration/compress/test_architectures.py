"""Models of many shapes, end to end."""

from collections import namedtuple

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.models import FunctionModel, build_mlp, compute_relative_error, run_file

Pair = namedtuple("Pair", ["low", "high"])


def build_tied_model():
    model = FunctionModel(
        lambda self, x: self.out(self.embedding(x).tanh()), embedding=nn.Embedding(200, 32), out=nn.Linear(32, 200)
    )
    model.out.weight = model.embedding.weight
    return model


def run_unet(self, x):
    top = self.down(x).relu()
    return self.out(torch.cat([top, self.up(self.middle(nn.functional.max_pool2d(top, 2)).relu())], 1))


def make_token_ids(count):
    return torch.randint(100, (count, 6))


def make_noise_factory(*shape):
    return lambda count: torch.randn(count, *shape)


MODELS = {
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(4, 32, 5, 2), nn.ReLU6(), nn.Conv1d(32, 4, 3, dilation=2)),
        make_noise_factory(4, 40),
    ),
    "conv3d": (
        lambda: nn.Sequential(nn.Conv3d(2, 16, 3), nn.GELU(), nn.Conv3d(16, 4, 2)),
        make_noise_factory(2, 5, 5, 5),
    ),
    "grouped": (
        lambda: nn.Sequential(nn.Conv2d(16, 32, 3, groups=4), nn.SiLU(), nn.Conv2d(32, 32, 3, groups=32, bias=False)),
        make_noise_factory(16, 7, 7),
    ),
    "transposed": (
        lambda: nn.Sequential(nn.ConvTranspose2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 12, 4, 2, groups=2)),
        make_noise_factory(3, 5, 5),
    ),
    "unet": (
        lambda: FunctionModel(
            run_unet,
            down=nn.Conv2d(3, 16, 3, padding=1),
            middle=nn.Conv2d(16, 16, 3, padding=1),
            up=nn.ConvTranspose2d(16, 16, 2, 2),
            out=nn.Conv2d(32, 4, 1),
        ),
        make_noise_factory(3, 8, 8),
    ),
    "tied": (build_tied_model, make_token_ids),
    "transformer": (
        lambda: nn.Sequential(nn.Embedding(200, 32), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)),
        make_token_ids,
    ),
}


@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_kind_is_quantized_and_stays_close(name, activations, tmp_path):
    build, data = MODELS[name]
    model = build().eval()
    goal = {"size": "1MB"} if activations == "int8" else {"method": "int8", "output_kind": "embedding"}
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=data(200), activations=activations, **goal)
    assert {layer.form for layer in result.layers} == {"grid"}
    assert sum(layer.weights for layer in result.layers) == sum(p.numel() for p in model.parameters() if p.ndim > 1)
    operators = load_optimized_graph(result.path).operators
    kernels = sum(operators[kernel] for kernel in ("QLinearConv", "QGemm", "MatMulIntegerToFloat", "QLinearMatMul"))
    assert kernels == sum(layer.arithmetic == "int8" for layer in result.layers)
    x = data(5) + (100 if data is make_token_ids else 0)  # Tokens that the data lacks must still be served.
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < (0.05 if activations == "int8" else 0.02)


def test_inputs_and_outputs_keep_their_names(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = build_mlp()

        def forward(self, table, ignored, scale=None):
            y = self.body(table) * scale
            return {"mean": y, "range": Pair(y.amin(1), y.amax(1)), "best": y.argmax(1), "table": table, "none": None}

    data = {"scale": torch.rand(300, 1) + 1, "table": torch.randn(300, 32), "ignored": torch.zeros(300, 2)}
    model = Model()
    onnxpress.compress(model, tmp_path / "m.onnx", data=data)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [(x.name, x.shape[0]) for x in session.get_inputs()] == [(n, "batch") for n in ("table", "ignored", "scale")]
    assert [y.name for y in session.get_outputs()] == ["mean", "range_low", "range_high", "best", "table_out"]
    outputs = session.run(None, {name: x.numpy() for name, x in data.items()})
    assert compute_relative_error(outputs[0], model(**data)["mean"]) < 0.03
    np.testing.assert_array_equal(outputs[-1], data["table"])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_weights_are_quantized_and_a_skipped_table_is_named(tmp_path, kind):
    rnn, positions = kind(32, 64, batch_first=True, bidirectional=True), nn.Parameter(torch.randn(5, 32))
    model = FunctionModel(lambda self, x: self.rnn(x + self.positions)[0].mean(1), rnn=rnn, positions=positions)
    x = torch.randn(400, 5, 32)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x)
    assert "kept in float32 (read by add): positions" in result.notes
    assert "--output-kind" in result.notes[0]
    assert result.bytes < result.original_bytes / 3
    assert compute_relative_error(run_file(result.path, x[:3])[0], model(x[:3])) < 0.03


def test_argmax_output_is_preserved(tmp_path):
    model, x = FunctionModel(lambda self, x: self.body(x).argmax(1), body=build_mlp(outputs=10)), torch.randn(2000, 32)
    onnxpress.compress(model, tmp_path / "m.onnx", data=x[:1000])
    assert (run_file(tmp_path / "m.onnx", x[1000:])[0] == model(x[1000:]).numpy()).mean() > 0.98


@pytest.mark.parametrize("batch", [1, 4])
def test_fixed_batch_model_compresses(batch, tmp_path):
    model, x = FunctionModel(lambda self, x: self.body(x.view(batch, 32)), body=build_mlp()), torch.randn(101, 32)
    inputs = onnxpress.InputOptions(shape=(batch, 32))
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, inputs=inputs, size="25KB")
    assert any(f"batches of {batch} only" in note for note in result.notes)
    assert compute_relative_error(run_file(result.path, x[:batch])[0], model(x[:batch])) < 0.03


def test_bfloat16_is_converted_and_noted(tmp_path):
    model, x = nn.Conv2d(3, 8, 3).bfloat16(), torch.randn(2, 3, 5, 5)
    result = onnxpress.export(model, tmp_path / "m.onnx", data=x.bfloat16())
    assert result.notes == ("bfloat16 weights were converted to float32",)
    assert model.weight.dtype == torch.bfloat16
    assert compute_relative_error(run_file(result.path, x)[0], model.float()(x)) < 1e-5


def test_model_without_weights_compresses(tmp_path):
    x = torch.randn(20, 4)
    onnxpress.compress(nn.Tanh(), tmp_path / "m.onnx", data=x)
    assert compute_relative_error(run_file(tmp_path / "m.onnx", x)[0], x.tanh()) < 1e-5


def test_untraceable_model_is_rejected(tmp_path):
    model = FunctionModel(lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(ValueError, match=r"torch\.export cannot trace"):
        onnxpress.export(model, tmp_path / "m.onnx", data=torch.randn(2, 4))
