import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.models import build_mlp, compute_relative_error, prune_by_magnitude, read_decoded_weights, run_file


@pytest.mark.parametrize(("sparsity", "max_ratio"), [(0.01, 1.0), (0.1, 0.95), (0.9, 0.13)])
def test_lossless_file_shrinks_with_sparsity(tmp_path, sparsity, max_ratio):
    model = prune_by_magnitude(nn.Linear(256, 256), sparsity)
    result = onnxpress.export(model, tmp_path / "m.onnx", data=torch.randn(2, 256))
    assert result.bytes <= max_ratio * result.original_bytes
    assert result.original_bytes > 4 * 256 * 256
    assert not load_optimized_graph(result.path).unfolded_node_count
    np.testing.assert_array_equal(read_decoded_weights(result.path)[0], model.weight.detach())


def test_torch_pruning_masks_are_stored_sparse(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)), torch.randn(3, 16, 5, 5)
    prune.l1_unstructured(model[0], "weight", 0.9)
    result = onnxpress.export(model, tmp_path / "m.onnx", data=x)
    assert [layer.form for layer in result.layers] == ["sparse exact"]
    assert compute_relative_error(run_file(result.path, x)[0], model.eval()(x)) < 1e-5


@pytest.mark.parametrize(("method", "activations"), [("grid", "int8"), ("pq", "int8"), ("palette", "float")])
@pytest.mark.usefixtures("single_size_trial")
def test_compress_preserves_pruned_zeros(tmp_path, method, activations):
    model, x = prune_by_magnitude(build_mlp(64, 64, 48)[:3], 0.7), torch.randn(400, 16) @ torch.randn(16, 64)
    options = {"method": method, "activations": activations} | ({"block": 2, "distil": 1} if method == "pq" else {})
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, size="7KB", **options)
    assert {layer.form.rstrip("0123456789x ") for layer in result.layers} == {
        "grid" if method == "grid" else "sparse codebook"
    }
    for weight, layer in zip(read_decoded_weights(result.path), model[::2], strict=True):
        assert not weight[layer.weight == 0].any()
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.1
