import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.reconstruction import RegressionSampler, reconstruct_layers
from onnxpress.compressor.calibration.regression import reconstruct_layer
from onnxpress.compressor.graph.channel_groups import find_channel_groups
from onnxpress.compressor.graph.channel_removal import prune_channels
from onnxpress.compressor.graph.layers import find_layers
from tests.fixtures.models import FunctionModel, compute_relative_error, make_calibration, trace_graph


def test_regression_recovers_the_linear_map_behind_its_targets():
    model, x = nn.Linear(16, 4), torch.randn(1, 5000, 16) + 2
    (layer,), _ = find_layers(trace_graph(model, x[0]))
    expected_weight, expected_bias = torch.randn(4, 16), torch.randn(4)
    pairs = [(x.clone(), x @ expected_weight.T + expected_bias)]
    result = reconstruct_layer(layer, model.weight.detach(), pairs, updates_weights=True)
    assert compute_relative_error(result.matrix[0], expected_weight) < 0.02
    mean_error = (
        x[0] @ (result.matrix[0] - expected_weight).T + result.compute_bias(result.matrix) - expected_bias
    ).mean(0)
    assert mean_error.abs().max() < 1e-3


def test_regression_rejects_non_finite_inputs():
    model, x = nn.Linear(4, 4), torch.full((1, 10, 4), torch.inf)
    (layer,), _ = find_layers(trace_graph(model, torch.randn(2, 4)))
    with pytest.raises(ValueError, match="NaN or infinite values at the input of weight"):
        reconstruct_layer(layer, model.weight.detach(), [(x, x.clone())], updates_weights=False)


def test_reconstruction_corrects_the_error_of_a_skip_connection():
    model = FunctionModel(
        lambda self, x: self.skip(x).neg() + self.branch(x), branch=nn.Linear(8, 8), skip=nn.Linear(8, 8)
    )
    x = torch.randn(3000, 8)
    reference = trace_graph(model, x)
    damaged = reference.with_tensors({"skip.weight": torch.zeros(8, 8)})
    branch = find_layers(damaged)[0][1]
    pairs = RegressionSampler(reference, make_calibration(x)).sample_pairs(damaged, branch)
    result = reconstruct_layer(branch, damaged.tensors["branch.weight"], pairs, updates_weights=True)
    assert compute_relative_error(result.matrix[0], model.branch.weight - model.skip.weight) < 0.02


def test_reconstruction_compensates_for_removed_duplicate_neurons():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(4000, 8)
    for parameter in model[0].parameters():
        parameter.data[16:] = 2 * parameter.data[:16]
    reference, kept = trace_graph(model, x), torch.arange(16)
    pruned = prune_channels(reference, {find_channel_groups(reference)[0]: kept})
    repaired = reconstruct_layers(reference, pruned, {"0.weight": kept}, make_calibration(x))
    assert compute_relative_error(pruned(x)[0], model(x)) > 0.3
    assert compute_relative_error(repaired(x)[0], model(x)) < 0.05


def test_constant_input_does_not_get_huge_weights():
    graph = trace_graph(nn.Linear(8, 4), x := 1 + 1e-7 * torch.randn(50, 8))
    (layer,) = find_layers(graph)[0]
    pairs = [(x[None], torch.randn(1, 50, 4))]
    assert reconstruct_layer(layer, graph.tensors[layer.name], pairs, updates_weights=True).matrix.abs().max() < 1


@pytest.mark.parametrize(
    ("select", "is_reordered"),
    [
        (lambda x, scores: x.gather(1, scores.argsort(1).expand_as(x)), True),
        (lambda x, scores: x[scores[..., 0] > 0], True),
        (lambda x, scores: torch.where(scores > 0, x, 2 * x).reshape(len(scores), 6, -1), False),
    ],
)
def test_layer_after_a_selection_is_not_regressed_toward_other_rows(select, is_reordered):
    model = FunctionModel(
        lambda self, x: self.head(select(x, self.scorer(x))), scorer=nn.Linear(8, 1), head=nn.Linear(8, 8)
    )
    x = torch.randn(500, 6, 8)
    reference = trace_graph(model, x)
    damaged = reference.with_tensors({"scorer.weight": torch.randn(1, 8)})
    head = find_layers(damaged)[0][1]
    pairs = RegressionSampler(reference, make_calibration(x)).sample_pairs(damaged, head)
    result = reconstruct_layer(head, model.head.weight.detach(), pairs, updates_weights=True)
    assert (compute_relative_error(result.matrix[0], model.head.weight) < 0.01) == is_reordered
