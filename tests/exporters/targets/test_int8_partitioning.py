import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams
from onnxpress.compressor.cost_model import ONNXRUNTIME_CPU_COSTS
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.exporters.targets.int8_partitioning import Int8Partitioner
from tests.fixtures.models import build_mlp, trace_graph


def partition(model, x, max_loss=1.0, losses=(), requires_speedup=True):
    graph = trace_graph(model, x)
    layers, _ = find_layers(graph)
    partitioner = Int8Partitioner(graph, layers, ONNXRUNTIME_CPU_COSTS, requires_speedup)
    activation_params = {
        node: ActivationQuantizationParams(0.1, 0, dict(losses).get(node.name, 0.01))
        for node in partitioner.range_sources
    }
    return partitioner.make_plan(activation_params, [layer.name for layer in layers], max_loss)


def build_wide_model(depth):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())))


@pytest.mark.parametrize(("width", "expected"), [(16, 0), (160, 0), (1024, 3)])
def test_partition_selects_only_profitable_layers(width, expected):
    assert len(partition(build_mlp(width, width, width), torch.randn(2, width)).layers) == expected


def test_partition_selects_small_layers_on_request():
    assert len(partition(build_mlp(16, 16, 16), torch.randn(2, 16), requires_speedup=False).layers) == 3


def test_partition_keeps_layers_around_a_sensitive_activation_in_float():
    plan = partition(build_wide_model(5), torch.randn(2, 128, 8, 8), losses={"relu_1": 5.0})
    assert plan.layers == {"0.weight", "6.weight", "8.weight"}
    assert plan.loss == pytest.approx(0.05)


def test_partition_is_empty_without_a_loss_budget():
    plan = partition(build_wide_model(2), torch.randn(2, 128, 8, 8), max_loss=0.0)
    assert (plan.layers, plan.activation_params) == (set(), {})
