import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.calibration.proxy_losses import make_fisher_probe
from onnxpress.compressor.graph.layers import count_macs
from onnxpress.compressor.pruning.channel_saliency import collect_kronecker_factors
from onnxpress.compressor.pruning.low_rank import (
    OutputBasis,
    estimate_rank_losses,
    factorize_layers,
    find_factorizable_layers,
    list_ranks,
)
from tests.fixtures.models import compute_relative_error, make_calibration, run_file, trace_graph


def build_network(rank, conv=nn.Conv2d, **options):
    """The weight of layer 2 has `rank`, although none of its channels is redundant after the activation."""
    model = nn.Sequential(conv(64, 64, 1), nn.ReLU(), conv(64, 64, 3, **options), nn.ReLU(), conv(64, 64, 1))
    weight = model[2].weight.data
    model[2].weight.data = torch.tensordot(torch.randn(64, rank) / rank**0.5, weight[:rank], 1)
    return model.eval()


def fit_bases(graph, x):
    calibration, layers = make_calibration(x), find_factorizable_layers(graph)
    probe = make_fisher_probe(["values"], graph, calibration)
    factors = collect_kronecker_factors(graph, layers, calibration, probe)
    return {layer: OutputBasis.fit(graph, factors[layer.name]) for layer in layers}, calibration.dataset, probe


@pytest.mark.parametrize(
    ("conv", "sides", "options"),
    [
        (nn.Conv2d, (9, 9), {"stride": 2, "padding": 1}),
        (nn.Conv2d, (9, 9), {"padding": "same", "dilation": 2, "bias": False}),
        (nn.Conv1d, (40,), {}),
        (nn.Conv3d, (4, 4, 4), {}),
    ],
)
def test_factors_at_the_true_rank_are_exact_and_cheaper(conv, sides, options):
    model, x = build_network(16, conv, **options), torch.randn(32, 64, *sides)
    graph = trace_graph(model, x)
    bases, *_ = fit_bases(graph, x)
    factorized = factorize_layers(graph, {layer: 16 for layer in bases if layer.name == "2.weight"}, bases)
    assert compute_relative_error(factorized(x)[0], model(x)) < 1e-3
    assert count_macs(factorized) < 0.8 * count_macs(graph)


def test_estimated_loss_appears_only_below_the_true_rank():
    model, x = build_network(32), torch.randn(64, 64, 8, 8)
    bases, dataset, probe = fit_bases(graph := trace_graph(model, x), x)
    assert [layer.name for layer in bases] == ["0.weight", "2.weight"]
    losses, ranks = estimate_rank_losses(graph, bases, dataset, probe)[1], list_ranks([*bases][1])
    assert set(ranks) == {48, 32, 16}
    assert losses[ranks >= 32].max() < 1e-4 * losses[ranks < 32].min()


def test_sparse_and_grouped_convolutions_are_not_factorized():
    sparse, x = build_network(64), torch.randn(2, 64, 8, 8)
    sparse[2].weight.data *= torch.rand(64, 64, 3, 3) < 0.3
    for model in (sparse, build_network(64, groups=2)):
        assert "2.weight" not in [layer.name for layer in find_factorizable_layers(trace_graph(model, x))]


def test_speedup_factorizes_a_layer_of_low_rank(tmp_path, mac_based_speedup):
    model, x = build_network(16, padding=1), torch.randn(64, 64, 12, 12)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, speedup=2, size="1MB")
    assert "low-rank factors replace 1 of the convolutions" in result.notes
    assert "2.weight_expansion" in [layer.name for layer in result.layers]
    assert compute_relative_error(run_file(result.path, x[:3])[0], model(x[:3])) < 0.05
