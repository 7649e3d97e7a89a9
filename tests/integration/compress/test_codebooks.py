import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.models import FunctionModel, build_mlp, compute_relative_error, read_decoded_weights, run_file


@pytest.mark.usefixtures("single_size_trial")
def test_int8_codebooks_fuse_and_unpack_to_the_same_outputs(compressed, tmp_path):
    directory, model, x, _ = compressed
    options = {"data": directory / "data.npz", "activations": "int8"}
    result = onnxpress.compress(model, tmp_path / "m.onnx", size="20KB", method="pq", **options)
    assert result.bytes <= 20_000
    assert all(layer.form.startswith("codebook") for layer in result.layers if layer.weights > 5000)
    loaded = load_optimized_graph(result.path)
    assert (loaded.operators["QLinearConv"], loaded.unfolded_node_count) == (5, 0)
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.2

    plain = onnxpress.unpack(result.path, tmp_path / "plain.onnx").path
    onnx.checker.check_model(plain, full_check=True)
    assert not {"Gather", "Cast", "CumSum"} & {node.op_type for node in onnx.load(plain).graph.node}
    assert load_optimized_graph(plain).operators == loaded.operators
    np.testing.assert_array_equal(run_file(plain, x)[0], run_file(result.path, x)[0])
    with pytest.raises(ValueError, match="also an input"):
        onnxpress.unpack(plain, plain)


def test_palette_of_16_takes_an_eighth(tmp_path):
    model, x = nn.Linear(256, 256), torch.randn(64, 256)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, method="palette", codewords=16, activations="float")
    assert result.layers[0].form == "codebook 16x1"
    assert result.bytes < result.original_bytes / 7.4
    assert onnx.TensorProto.FLOAT16 in {
        t.data_type for t in onnx.load(result.path).graph.initializer if len(t.dims) == 2
    }
    assert max(len(set(row)) for row in read_decoded_weights(result.path)[0]) == 16
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.12


def test_every_layer_kind_accepts_a_fixed_rate_codebook(tmp_path):
    def forward(self, x):
        return self.tiny(self.up(self.depthwise(self.embedding(x).view(-1, 32, 2, 2))))

    parts = {"embedding": nn.Embedding(20, 32), "depthwise": nn.Conv2d(32, 32, 3, padding=1, groups=32)}
    model = FunctionModel(forward, up=nn.ConvTranspose2d(32, 4, 3), tiny=nn.Linear(4, 4), **parts)
    x = torch.randint(20, (200, 4))
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, method="pq", block=5, codewords=256)
    assert [layer.form[-2:] for layer in result.layers] == ["x5"] * 4
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.1


def test_distillation_reduces_the_error_at_the_same_size(tmp_path):
    model, x = build_mlp(32, 64), torch.randn(1200, 32)
    options = {"data": x, "method": "pq", "block": 4, "codewords": 16, "objective": "weights", "activations": "float"}
    plain, distilled = (onnxpress.compress(model, tmp_path / f"{n}.onnx", distil=n, **options) for n in (0, 30))
    assert abs(distilled.bytes - plain.bytes) < 200
    before, after = (compute_relative_error(run_file(result.path, x)[0], model(x)) for result in (plain, distilled))
    assert after < 0.9 * before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 4}, "--block goes with --method pq"),
        ({"method": "palette", "block": 4}, "--block goes with --method pq"),
        ({"method": "pq", "block": 0}, "block is small, large, or a number"),
        ({"method": "pq", "codewords": 1}, "codewords must be above 1"),
        ({"method": "pq", "distil": 1}, "--distil needs --data"),
    ],
)
def test_invalid_codebook_options_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        onnxpress.compress(build_mlp(), tmp_path / "m.onnx", **options)
