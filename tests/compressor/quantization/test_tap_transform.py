import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.quantization.encodings import TransformEncoding
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph


def make_smooth_kernels(layer):
    """Neighbouring taps are alike, as in a trained network."""
    weight = layer.weight.data
    layer.weight.data = weight.flatten(2).mean(2).view(*weight.shape[:2], *[1] * (weight.ndim - 2)) + 0.1 * weight
    return layer


@pytest.mark.parametrize(
    ("layer", "shape", "activations"),
    [
        (lambda: nn.Conv1d(64, 128, 5), (64, 12), "float"),
        (lambda: nn.Conv2d(64, 128, 3, groups=2), (64, 6, 6), "int8"),
        (lambda: nn.Conv3d(32, 64, (2, 3, 3)), (32, 3, 5, 5), "float"),
        (lambda: nn.ConvTranspose2d(64, 64, 3), (64, 4, 4), "float"),
    ],
    ids=["1-D", "2-D grouped", "3-D", "transposed"],
)
def test_transform_beats_uniform_quantization_at_equal_size_and_folds(layer, shape, activations, tmp_path):
    model, errors = nn.Sequential(make_smooth_kernels(layer())), {}
    options = {"data": torch.randn(400, *shape), "size": "12KB", "activations": activations}
    for method in ("grid", "auto"):
        result = onnxpress.compress(model, tmp_path / "m.onnx", method=method, **options)
        errors[result.layers[0].form] = result.accuracy.outputs["output"]["relative_error"].value
    assert errors["transform"] < 0.9 * errors["grid"]
    loaded = load_optimized_graph(result.path)
    assert (loaded.unfolded_node_count, loaded.operators["QLinearConv"]) == (0, activations == "int8")


@pytest.mark.parametrize("qmax", [1, 63, 127])
def test_decoded_kernels_stay_in_range_and_have_no_ties(qmax):
    codes, basis = torch.randint(-20, 21, (40, 30, 9)).char(), torch.randint(-63, 64, (9, 9)).char()
    encoding = TransformEncoding.from_codes(codes, basis, qmax, (40, 30, 3, 3))
    assert 0.9 * qmax <= encoding.decode().abs().max() <= qmax
    assert not (2 * (codes.long() @ basis.long()) % (2 * encoding.divisor) == encoding.divisor).any()
