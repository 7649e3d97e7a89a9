import torch
from torch import nn

from onnxpress.compressor.passes.dead_channel_elimination import eliminate_dead_channels
from tests.fixtures.models import FunctionModel, build_conv_net, build_mlp, make_smooth_images, trace_graph


def list_shapes_after_elimination(model, x):
    pruned = eliminate_dead_channels(trace_graph(model, x))
    torch.testing.assert_close(pruned(x)[0], model(x).detach())
    return {name: tuple(tensor.shape) for name, tensor in pruned.tensors.items() if tensor.ndim > 1}


def test_elimination_removes_unread_and_constant_neurons_transitively():
    model = build_mlp()
    model[4].weight.data[:, :10] = 0  # Nothing reads these, and they alone read the first layer's neuron 0.
    model[2].weight.data[10:, 0] = 0
    model[0].weight.data[5:8], model[0].bias.data[5:8] = 0, 1.0
    assert list_shapes_after_elimination(model, torch.randn(5, 32)) == {
        "0.weight": (124, 32),
        "2.weight": (118, 124),
        "4.weight": (4, 118),
    }


def test_elimination_keeps_alignment_and_passes_a_flatten():
    def forward(self, x):
        return self.fc(nn.functional.max_pool2d(self.conv(x).relu(), 2).view(-1, 48 * 9))

    model = FunctionModel(forward, conv=nn.Conv2d(3, 48, 3), fc=nn.Linear(48 * 9, 4))
    model.fc.weight.data[:, : 20 * 9] = 0
    assert list_shapes_after_elimination(model, torch.randn(5, 3, 8, 8)) == {
        "conv.weight": (32, 3, 3, 3),
        "fc.weight": (4, 32 * 9),
    }


def test_elimination_keeps_a_constant_channel_before_padding():
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Conv2d(6, 2, 3, padding=1))
    model[0].weight.data[:2], model[0].bias.data[:2] = 0, torch.tensor([1.0, -1.0])
    assert list_shapes_after_elimination(model, torch.randn(2, 3, 5, 5))["0.weight"] == (5, 3, 1, 1)


def test_elimination_does_not_apply_without_dead_channels():
    graph = trace_graph(build_conv_net(), make_smooth_images(2))
    assert eliminate_dead_channels(graph) is None


def test_elimination_keeps_a_channel_that_a_second_consumer_reads():
    def forward(self, x):
        hidden = self.first(x).relu()
        return self.left(hidden) + self.right(hidden)

    model = FunctionModel(forward, first=nn.Linear(8, 8), left=nn.Linear(8, 2), right=nn.Linear(8, 2))
    model.left.weight.data[:, :4] = 0
    assert eliminate_dead_channels(trace_graph(model, torch.randn(2, 8))) is None
