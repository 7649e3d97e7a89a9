import torch
from torch import nn

from onnxpress import Highway
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.pruning.depth import find_skippable_blocks, measure_block_changes, remove_blocks
from tests.fixtures.models import build_conv_net, build_mlp, make_smooth_images, trace_graph


def test_closed_highway_layers_rank_last_and_are_removable():
    model = nn.Sequential(Highway(8, -1.0), Highway(8, -30.0), Highway(8, -3.0), nn.Linear(8, 8), nn.Linear(8, 2))
    x = torch.randn(32, 8)
    graph = trace_graph(model, x)
    blocks = find_skippable_blocks(graph)
    assert [block.name for block in blocks] == ["0", "1", "2"]
    changes = measure_block_changes(graph, blocks, make_tensor_dataset([x]))
    assert changes[1] < 1e-6 < changes[2] < changes[0]
    shallow = remove_blocks(graph, blocks[1:])
    torch.testing.assert_close(shallow(x)[0], model[3:](model[0](x)).detach())
    assert not any(name.startswith(("1.", "2.")) for name in shallow.tensors)


def test_residual_blocks_are_skippable():
    model, x = build_conv_net(), make_smooth_images(4)
    graph = trace_graph(model, x)
    blocks = find_skippable_blocks(graph)
    assert [block.name for block in blocks] == ["4", "5"]
    model[4] = nn.Identity()
    torch.testing.assert_close(remove_blocks(graph, blocks[:1])(x)[0], model(x).detach(), atol=1e-3, rtol=1e-3)


def test_plain_model_has_no_skippable_block():
    assert find_skippable_blocks(trace_graph(build_mlp(), torch.randn(2, 32))) == []
