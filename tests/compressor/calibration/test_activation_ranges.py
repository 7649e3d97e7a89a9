import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams
from onnxpress.compressor.calibration.activation_ranges import ActivationRanges
from tests.fixtures.models import FunctionModel, analyze_squared_error, trace_graph


def make_ranges(compute_loss, **options):
    """Sixteen clipped tensors, each with a predicted loss of 0.01."""
    params, unclipped = (dict.fromkeys(range(16), ActivationQuantizationParams(x, 0, 0.01)) for x in (1.0, 2.0))
    return ActivationRanges(
        params, unclipped, lambda chosen: sum(compute_loss(n, x.scale) for n, x in chosen.items()), **options
    )


def test_correct_prediction_is_confirmed():
    assert make_ranges(lambda node, scale: 0.012).confirm_or_repair(range(16))


def test_only_the_responsible_range_is_widened():
    ranges = make_ranges(lambda node, scale: 5.0 if (node, scale) == (11, 1.0) else 0.01)
    assert not ranges.confirm_or_repair(range(16))
    assert [node for node, params in ranges.params.items() if params.scale == 2.0] == [11]
    assert ranges.confirm_or_repair(range(16))


def test_discontinuous_graph_is_measured_once_and_blames_no_tensor():
    measured = []
    ranges = make_ranges(lambda node, scale: measured.append(node) or 5.0 * (node == 11), is_continuous=False)
    assert not ranges.confirm_or_repair(range(16))
    assert ranges.confirm_or_repair(range(16))
    assert measured == list(range(16))


def test_tensor_that_no_range_suits_gets_its_measured_loss():
    ranges = make_ranges(lambda node, scale: 5.0 * scale if node == 3 else 0.01)
    assert not ranges.confirm_or_repair(range(16))
    assert ranges.params[3] == ActivationQuantizationParams(1.0, 0, 5.0)


@pytest.mark.parametrize("loss", [0.018, 0.1])
def test_diffuse_excess_is_spread_over_all_tensors(loss):
    ranges = make_ranges(lambda node, scale: loss)
    assert not ranges.confirm_or_repair(range(16))
    assert [params.loss for params in ranges.params.values()] == pytest.approx([loss] * 16)


def test_channel_that_is_high_at_many_positions_is_not_clipped():
    x = torch.rand(64, 8, 24, 24)
    x[::8, 0] = 3.0
    graph = trace_graph(FunctionModel(lambda self, x: self.fc(x.mean((2, 3))), fc=nn.Linear(8, 64)), x)
    params = analyze_squared_error(graph, x).activation_params[graph.inputs[0]]
    assert 255 * params.scale >= 2.999
