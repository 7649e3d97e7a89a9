import pytest
import torch
from torch import nn

from onnxpress.compressor.graph.layers import find_layers
from tests.fixtures.models import FunctionModel, trace_graph

LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (2, 3, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 5, stride=2, padding=3, dilation=2), (2, 4, 17)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), stride=(1, 2), padding=(1, 0), groups=2), (2, 4, 5, 7)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, padding=1, groups=4), (2, 4, 5, 5)),
    "same": (lambda: nn.Conv2d(3, 4, (4, 3), padding="same"), (2, 3, 6, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 3, padding=1), (2, 2, 4, 3, 5)),
    "transposed1d": (lambda: nn.ConvTranspose1d(3, 8, 4, stride=3, padding=1, dilation=2), (2, 3, 5)),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 3, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_patches_times_matrix_equals_the_layer(name):
    build, shape = LAYERS[name]
    module, x = build().requires_grad_(False), torch.randn(shape)
    (layer,), _ = find_layers(trace_graph(module, x))
    y, matrix = module(x), layer.to_matrix(module.weight)
    position_indices = torch.arange(len(layer.flatten_positions(y)))
    product = layer.extract_patches(x, y.shape, position_indices) @ matrix.mT + module.bias.view(layer.groups, 1, -1)
    torch.testing.assert_close(product, layer.gather_outputs(y, position_indices))
    assert torch.equal(layer.from_matrix(matrix), module.weight)


def test_tied_weight_is_one_layer():
    model = FunctionModel(
        lambda self, x: self.out(self.embedding(x)), embedding=nn.Embedding(9, 4), out=nn.Linear(4, 9)
    )
    model.out.weight = model.embedding.weight
    (layer,), skipped_layers = find_layers(trace_graph(model, torch.zeros(2, 3, dtype=torch.long)))
    assert (len(layer.calls), layer.has_input_hessian, skipped_layers) == (2, False, {})


def test_unsupported_weights_are_named():
    model = FunctionModel(lambda self, x: self.mix(x, x), mix=nn.Bilinear(4, 4, 2))
    assert find_layers(trace_graph(model, torch.randn(2, 4))) == ([], {"mix.weight": "read by bilinear"})
