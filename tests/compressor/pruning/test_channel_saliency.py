import torch
from torch import nn

from onnxpress.compressor.graph.channel_groups import find_channel_groups
from onnxpress.compressor.pruning.channel_saliency import collect_kronecker_factors, compensate_removal, rank_channels
from tests.fixtures.models import (
    FunctionModel,
    build_mlp,
    compute_relative_error,
    make_calibration,
    probe_squared_error,
    trace_graph,
)


def rank_hidden_channels(model, x):
    graph = trace_graph(model, x)
    group = find_channel_groups(graph)[0]
    (factors,) = collect_kronecker_factors(graph, group.consumers, make_calibration(x), probe_squared_error).values()
    ranking = rank_channels(graph, group, [factors])
    return graph.with_tensors(compensate_removal(graph, factors, ranking.order[: group.width // 2])), ranking


def test_channels_with_negligible_weights_rank_last():
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 8))
    model[2].weight.data[:, ::4] *= 1e-3
    _, ranking = rank_hidden_channels(model, torch.randn(2000, 128))
    assert ranking.widths == [64, 48, 32, 16]
    assert sorted(ranking.order[48:].tolist()) == list(range(0, 64, 4))
    assert ranking.losses == sorted(ranking.losses)
    assert ranking.losses[1] < 1e-3 * ranking.losses[2]


def test_obs_update_equals_least_squares_on_the_kept_channels():
    model, x = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(4000, 24)
    graph, ranking = rank_hidden_channels(model, x)
    kept, removed = ranking.order.tensor_split([32])
    assert graph.tensors["2.weight"][:, removed].abs().max() < 1e-4
    with torch.no_grad():
        features, expected = nn.functional.pad(model[:2](x)[:, kept], (0, 1), value=1.0), model(x)
    best_error = compute_relative_error(features @ torch.linalg.lstsq(features, expected).solution, expected)
    assert compute_relative_error(graph(x)[0], expected) < 1.03 * best_error


def test_consumer_without_gradients_is_ranked_by_weight_magnitude():
    model = FunctionModel(lambda self, x: self.body(x).argmax(1), body=build_mlp(8, 32)[:3])
    model.body[2].weight.data[:, :16] *= 0.01
    _, ranking = rank_hidden_channels(model, torch.randn(50, 8))
    assert sorted(ranking.order[16:].tolist()) == list(range(16))
