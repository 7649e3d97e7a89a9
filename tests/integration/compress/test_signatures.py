"""Models whose inputs and outputs are not plain tensors with the batch first."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress import InputOptions
from onnxpress.runtime.inference.session import Session
from tests.fixtures.models import FunctionModel, build_mlp, compute_relative_error, run_file


class StreamingLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(12, 48, num_layers=2, batch_first=True)

    def forward(self, frames, hidden, cell):
        outputs, (hidden, cell) = self.lstm(frames, (hidden, cell))
        return outputs, hidden, cell


def run_stream(step, frames):
    state, outputs = [np.zeros((2, 1, 48), np.float32)] * 2, []
    for frame in frames:
        output, *state = step(frame, *state)
        outputs.append((output, *state))
    return [np.array(series) for series in zip(*outputs, strict=True)]


@torch.no_grad()
def test_streaming_lstm_stays_within_its_bound_on_its_own_state(tmp_path):
    model, frames = StreamingLSTM(), np.random.default_rng(0).normal(size=(300, 1, 2, 12)).astype(np.float32)
    model.lstm.bias_hh_l0[48:96] = 2.0  # Errors persist through the forget gates.
    outputs, hidden, cell = run_stream(lambda *x: [y.numpy() for y in model(*map(torch.tensor, x))], frames)
    for index in range(1, 100):
        np.savez(tmp_path / f"{index}.npz", frames=frames[index], hidden=hidden[index - 1], cell=cell[index - 1])
    with torch.enable_grad():
        result = onnxpress.compress(model, tmp_path / "m.onnx", data=tmp_path)
    session = Session(result.path)
    assert [spec.axis_names for spec in session.inputs] == [{0: "batch"}, {1: "batch"}, {1: "batch"}]
    assert result.bytes < 0.4 * result.original_bytes
    actual, outputs = run_stream(lambda *x: session(x), frames)[0][100:], outputs[100:]
    assert (np.sqrt(np.square(actual - outputs).mean((0, 1, 2))) / outputs.std((0, 1, 2))).max() < 0.03

    assert onnxpress.evaluate(result.path, tmp_path, against=result.path).samples == 99
    (timing,) = onnxpress.bench(result.path, batches=[3], seconds=0.001).timings
    assert (timing.batch, timing.shapes["hidden"]) == (3, (2, 3, 48))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32)

    def forward(self, tokens, gain):
        return gain * self.layer(tokens)


def test_batch_may_be_on_another_axis_beside_a_scalar(tmp_path):
    model, gain = SequenceFirst().eval(), torch.tensor(2.0)
    options = InputOptions(dynamic_axes={"tokens": {0: "length", 1: "batch"}})
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=(torch.randn(6, 40, 16), gain), inputs=options)
    tokens = torch.randn(9, 3, 16)
    assert compute_relative_error(run_file(result.path, tokens, gain / 2)[0], model(tokens, gain / 2)) < 0.05


class NestedInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = build_mlp(4, 8)

    def forward(self, features, repeat_count, extras, negates=False):
        y = self.mlp(features[0] + features[1]) + extras["offset"] * len(range(repeat_count))
        return {"first": -y if negates else y, "second": 2 * y}


def test_lists_dicts_and_constants_become_a_flat_signature(tmp_path):
    model, (a, b, offset) = NestedInputs(), torch.randn(3, 8, 4)
    data = {"features": [a, b], "repeat_count": 3, "extras": {"offset": offset}}
    options = InputOptions(constants={"negates": True})
    path = onnxpress.export(model, tmp_path / "m.onnx", data=data, inputs=options, outputs="first").path
    assert [spec.name for spec in Session(path).inputs] == ["features.0", "features.1", "extras.offset"]
    (actual,) = run_file(path, a, b, offset)
    assert compute_relative_error(actual, model(**data, negates=True)["first"]) < 1e-5
    assert onnxpress.evaluate(path, data, against=path).samples == 8
    with pytest.raises(ValueError, match="--outputs names third, but the model gives first, second"):
        onnxpress.export(model, path, data=data, outputs="third")


def test_output_whose_size_depends_on_the_data_is_compressed(tmp_path):
    def select_rows(self, x):
        rows = self.mlp(x).reshape(-1, 4)
        return rows[rows[:, 0] > self.mlp[4].bias[0]]

    model, x = FunctionModel(select_rows, mlp=build_mlp()), torch.randn(200, 5, 32)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x)
    assert result.bytes < 0.5 * result.original_bytes
    assert len(run_file(result.path, x)[0]) == pytest.approx(len(model(x)), rel=0.05)
    assert result.accuracy.outputs["output"]["unmatched"].value < 10


def test_bags_position_tables_and_einsum_weights_are_quantized(tmp_path):
    def embed(self, ids):
        pooled = self.bag(ids) + self.positions[: ids.shape[1]].mean(0)
        return torch.einsum("bi,ijk->bjk", pooled, self.mixer).flatten(1)

    parts = {
        name: nn.Parameter(torch.randn(shape)) for name, shape in (("positions", (200, 32)), ("mixer", (32, 9, 9)))
    }
    model, ids = FunctionModel(embed, bag=nn.EmbeddingBag(500, 32), **parts), torch.randint(500, (300, 5))
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=ids)
    assert {layer.name: layer.form for layer in result.layers} == dict.fromkeys(["bag.weight", *parts], "grid")
    assert compute_relative_error(run_file(result.path, ids[:7])[0], model(ids[:7])) < 0.03


def test_failure_names_the_line_and_what_to_try(tmp_path):
    model = FunctionModel(lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(ValueError, match=r"at .*test_signatures\.py:\d+: .* torch\.where"):
        onnxpress.export(model, tmp_path / "m.onnx", data=torch.randn(8, 4))
