import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from onnxpress.compressor.graph.layers import find_layers
from tests.fixtures.models import FunctionModel, calibrate_batch_norm, trace_graph


def run_with_shared_output(self, x):
    y = self.conv(x)
    return self.norm(y) + y


CASES = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)), (8, 4, 5, 5), True),
    "transposed": (lambda: nn.Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)), (8, 4, 5, 5), True),
    "dropout": (lambda: nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.BatchNorm1d(6)), (8, 4), True),
    "another axis": (lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), (8, 6, 4), False),
    "after relu": (lambda: nn.Sequential(nn.Conv1d(4, 6, 1), nn.ReLU(), nn.BatchNorm1d(6)), (8, 4, 5), False),
    "shared output": (
        lambda: FunctionModel(run_with_shared_output, conv=nn.Conv1d(4, 6, 1), norm=nn.BatchNorm1d(6)),
        (8, 4, 5),
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_batch_norm_folds_only_where_valid(name):
    build, shape, folds = CASES[name]
    x = torch.randn(shape)
    model = calibrate_batch_norm(build(), x)
    graph = trace_graph(model, x)
    torch.testing.assert_close(graph(x)[0], model(x))
    assert any("running_mean" in name for name in graph.tensors) != folds


@pytest.mark.parametrize(
    "build",
    [
        lambda: parametrizations.weight_norm(nn.Linear(4, 6)),
        lambda: prune.l1_unstructured(nn.Linear(4, 6), "weight", 0.5),
        lambda: FunctionModel(lambda self, x: x @ self.matrix, matrix=nn.Parameter(torch.randn(4, 6))),
        lambda: FunctionModel(lambda self, x: x @ self.matrix.T, matrix=nn.Parameter(torch.randn(6, 4))),
        lambda: FunctionModel(
            lambda self, x: torch.addmm(self.b, x, self.w),
            w=nn.Parameter(torch.randn(4, 6)),
            b=nn.Parameter(torch.randn(6)),
        ),
    ],
    ids=["weight norm", "pruned", "matmul", "transposed matmul", "addmm"],
)
def test_equivalent_forms_become_linear_layers(build):
    model, x = build(), torch.randn(3, 4)
    graph = trace_graph(model, x)
    torch.testing.assert_close(graph(x)[0], model(x))
    assert [layer.shape for layer in find_layers(graph)[0]] == [(6, 4)]
    assert sum(tensor.ndim == 2 for tensor in graph.tensors.values()) == 1


@pytest.mark.parametrize(("shape", "is_folded"), [((1, 4, 1, 1), True), ((1,), True), ((4,), False)])
def test_constant_per_channel_is_folded_into_a_convolution(shape, is_folded):
    model = FunctionModel(
        lambda self, x: self.gain.exp() * self.conv(x) + self.gain, conv=nn.Conv2d(3, 4, 1, bias=False)
    )
    model.register_buffer("gain", torch.randn(shape))
    graph = trace_graph(model, x := torch.randn(2, 3, 4, 4))
    assert (len(graph.nodes) == 1) == is_folded
    torch.testing.assert_close(graph(x)[0], model(x))
