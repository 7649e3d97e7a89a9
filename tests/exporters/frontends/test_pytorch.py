import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.exporters.frontends.pytorch import export_template
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.models import trace_graph


@pytest.mark.parametrize(("channel_count", "pooled_side"), [(3, 2), (1, 1)])
def test_export_template_is_independent_of_the_memory_format(channel_count, pooled_side):
    layers = nn.Conv2d(channel_count, 8, 3), nn.AdaptiveAvgPool2d(pooled_side), nn.Flatten()
    graph = trace_graph(nn.Sequential(*layers, nn.Linear(8 * pooled_side**2, 4)), torch.randn(2, channel_count, 6, 6))
    channels_last = graph.to("cpu")
    assert channels_last.tensors["0.weight"].stride(1) == 1
    expected, actual = (
        [node.op_type for node in export_template(g, find_layers(g)[0], [], 21, False).model.graph]
        for g in (graph, channels_last)
    )
    assert actual == expected


@pytest.mark.parametrize("groups", [2, 4])
def test_group_norm_runs_on_one_normalization_kernel(tmp_path, groups):
    model, x = torch.nn.GroupNorm(groups, 4), torch.randn(8, 4, 5)
    torch.nn.init.normal_(model.weight)
    path = onnxpress.export(model, tmp_path / "m.onnx", data=x).path
    assert load_optimized_graph(path).operators["InstanceNormalization"] == 1
