import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.proxy_losses import make_distillation_loss, make_fisher_probe
from onnxpress.compressor.cost_model import ONNXRUNTIME_CPU_COSTS
from onnxpress.compressor.graph.channel_groups import find_channel_groups, select_prunable_groups
from onnxpress.compressor.graph.channel_removal import prune_channels
from onnxpress.compressor.pruning.resolution import insert_input_resize, list_lower_resolutions
from onnxpress.compressor.pruning.structured_pruner import StructuredPruner
from tests.fixtures.models import (
    FunctionModel,
    build_conv_net,
    compute_relative_error,
    make_calibration,
    make_smooth_images,
    trace_graph,
)


def make_conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def create_pruner(model, x):
    graph, data = trace_graph(model, x), make_calibration(x)
    probe = make_fisher_probe(["values"], graph, data)
    return StructuredPruner(graph, data, probe, make_distillation_loss(["values"]), ONNXRUNTIME_CPU_COSTS, 0.5)


def run_squeeze_excitation(self, x):
    y = self.depthwise(self.first(x).relu())
    return self.last((y * self.up(self.down(y.mean((2, 3), keepdim=True)).relu()).sigmoid()).mean((2, 3)))


def build_dense_block():
    """Concatenations, with the input among their parts, followed by BatchNorm, a depthwise layer and a scale."""

    def run_dense_block(self, x):
        first = self.first(x)
        features = torch.cat([first, x, self.second(first.relu())], 1)
        features = torch.cat([self.third(self.depthwise(self.norm(features).relu()) * self.scale), first], 1)
        return self.last(nn.functional.adaptive_avg_pool2d(features.relu(), 1).flatten(1))

    norm = nn.BatchNorm2d(83)
    for statistic in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        statistic.data.uniform_(0.5, 1.5)
    layers = {"first": make_conv(3, 48), "second": make_conv(48, 32), "third": make_conv(83, 32)}
    parts = {"depthwise": make_conv(83, 83, groups=83), "scale": nn.Parameter(torch.rand(83, 1, 1)), "norm": norm}
    return FunctionModel(run_dense_block, **layers, **parts, last=nn.Linear(80, 4))


@pytest.mark.parametrize(
    ("model", "producer_counts"),
    [
        (build_conv_net, [1, 1, 3]),
        (build_dense_block, [1, 2, 2]),
        (
            lambda: FunctionModel(
                run_squeeze_excitation,
                **{"first": make_conv(3, 64), "depthwise": make_conv(64, 64, groups=64), "last": nn.Linear(64, 3)},
                **{"down": nn.Conv2d(64, 8, 1), "up": nn.Conv2d(8, 64, 1)},
            ),
            [3],
        ),
    ],
)
def test_pruning_a_group_equals_zeroing_its_consumers(model, producer_counts):
    graph = trace_graph(model(), x := make_smooth_images(4))
    groups, blocked = select_prunable_groups(find_channel_groups(graph))
    assert (sorted(len(group.producers) for group in groups), blocked) == (producer_counts, {})
    kept, zeroed = {}, {}
    for group in groups:  # Each round prunes one more group.
        kept[group], removed = torch.randperm(group.width).tensor_split([16])
        for name in (layer.name for layer in group.consumers):
            zeroed[name] = zeroed.get(name, graph.tensors[name]).index_fill(1, group.offsets[name, 1] + removed, 0)
        assert compute_relative_error(prune_channels(graph, kept)(x)[0], graph.with_tensors(zeroed)(x)[0]) < 1e-5


def run_convnext_block(self, x):
    x = self.stem(x)
    y = self.down(self.up(self.norm(self.depthwise(x).permute(0, 2, 3, 1))).relu()) * self.scale
    return self.last((x + y.permute(0, 3, 1, 2)).mean((2, 3)))


def build_convnext_block():
    layers = {"stem": make_conv(3, 64), "depthwise": make_conv(64, 64, groups=64), "last": nn.Linear(64, 4)}
    parts = {"up": nn.Linear(64, 16), "down": nn.Linear(16, 64), "scale": nn.Parameter(torch.rand(64))}
    return FunctionModel(run_convnext_block, **layers, **parts, norm=nn.LayerNorm(64))


@pytest.mark.parametrize(("build_model", "name"), [(build_dense_block, "first"), (build_convnext_block, "stem")])
def test_reconstruction_repairs_pruning_through_concatenations_and_layer_norms(build_model, name):
    pruner = create_pruner(model := build_model().eval(), x := make_smooth_images(200))
    repaired, plain = (pruner.apply_plan(pruner.get_cheapest_plan(), flag) for flag in (True, False))
    assert len(repaired.tensors[f"{name}.weight"]) == 16
    assert compute_relative_error(repaired(x)[0], model(x)) < 0.3 * compute_relative_error(plain(x)[0], model(x))


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (lambda: make_conv(64, 64, groups=2), "a grouped convolution"),
        (lambda: make_conv(64, 64, groups=8), "a grouped convolution"),
        (lambda: nn.Sequential(nn.PixelShuffle(2), nn.PixelUnshuffle(2)), "pixel_shuffle"),
        (lambda: nn.GroupNorm(4, 64), "group_norm"),
        (lambda: nn.Softmax(1), "softmax"),
        (lambda: nn.PReLU(64), "prelu"),
        (lambda: nn.Linear(16, 16), "a layer along another axis"),
        (lambda: FunctionModel(lambda self, x: torch.cat([x, x], 1)[:, 32:96]), "cat"),
        (lambda: nn.LayerNorm([64, 16, 16]), "layer_norm"),
        (
            lambda: FunctionModel(
                lambda self, x: (x.relu() * self.a).sin() * self.a, a=nn.Parameter(torch.rand(64, 1, 1))
            ),
            "a product of fixed width",
        ),
    ],
)
def test_unsupported_operator_blocks_pruning_and_is_named(middle, cause):
    groups, blocked = select_prunable_groups(
        find_channel_groups(
            trace_graph(nn.Sequential(make_conv(3, 64), middle(), make_conv(64, 4)), make_smooth_images(2))
        )
    )
    assert not groups
    assert blocked[cause][0] == "0.weight"


def test_pruner_removes_duplicate_neurons_and_reconstruction_compensates():
    model, x = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 16)), torch.randn(3000, 24)
    for part in model[0].parameters():
        part.data[64:] = 2 * part.data[:64]
    pruner = create_pruner(model, x)
    half = max((pruner.select_plan(cost / 100) for cost in range(90, 100)), key=lambda plan: plan.width_levels == (3,))
    pruned = pruner.apply_plan(half, reconstructs=True)
    assert pruned.tensors["0.weight"].shape == (80, 24)
    assert compute_relative_error(pruned(x)[0], model(x)) < 0.3 * compute_relative_error(
        pruner.apply_plan(half, reconstructs=False)(x)[0], model(x)
    )


def test_layers_are_not_refitted_on_fewer_samples_than_columns():
    model = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 16), nn.Tanh(), nn.Linear(16, 16))
    for sample_count, is_refitted in ((100, False), (200, True)):
        pruner = create_pruner(model, torch.randn(sample_count, 24))
        pruned = pruner.apply_plan(pruner.get_cheapest_plan(), reconstructs=True)
        assert pruned.tensors["4.weight"].equal(model[4].weight) != is_refitted


def test_sparse_consumer_stays_sparse_on_few_samples():
    model = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 16))
    model[2].weight.data *= torch.rand(16, 128) < 0.3
    pruner = create_pruner(model, torch.randn(100, 24))
    weight = pruner.apply_plan(pruner.get_cheapest_plan(), reconstructs=True).tensors["2.weight"]
    assert (weight == 0).float().mean() > 0.4


def test_layer_without_gradients_is_not_factorized():
    def run_branches(self, x):
        return self.head(self.main(x).relu() * (self.mask(x) > 0))

    model = FunctionModel(run_branches, main=make_conv(32, 64), mask=make_conv(32, 64), head=nn.Conv2d(64, 8, 1))
    assert [*create_pruner(model, torch.randn(16, 32, 16, 16)).get_cheapest_plan().ranks] == ["main.weight"]


def test_every_plan_has_aligned_widths_and_runs():
    model = nn.Sequential(make_conv(3, 72), nn.ReLU(), make_conv(72, 72, groups=72), nn.ReLU(), nn.Conv2d(72, 8, 1))
    pruner = create_pruner(model, x := make_smooth_images(32))
    graphs = [pruner.apply_plan(pruner.select_plan(cost / 10), reconstructs=False) for cost in range(10)]
    assert {len(graph.tensors["2.weight"]) for graph in graphs} == {16, 32, 48}
    assert all(graph(x)[0].shape == (32, 8, 16, 16) for graph in graphs)


def test_lower_resolution_requires_a_global_pool():
    x, stem = make_smooth_images(2, size=64), [make_conv(3, 8), nn.ReLU()]
    pooled = trace_graph(nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)), x)
    assert list_lower_resolutions(pooled) == [(side, side) for side in range(60, 31, -4)]
    assert 0 < compute_relative_error(insert_input_resize(pooled, (48, 48))(x)[0], pooled(x)[0]) < 0.05
    assert not list_lower_resolutions(trace_graph(nn.Sequential(*stem, nn.Flatten(), nn.Linear(8 * 64 * 64, 3)), x))
    gated = FunctionModel(lambda self, x: self.stem(x) * self.stem(x).mean((2, 3), keepdim=True), stem=stem[0])
    assert not list_lower_resolutions(trace_graph(gated, x))


def test_flattened_feature_map_is_not_structurally_pruned():
    model = nn.Sequential(make_conv(3, 64), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 16 * 16, 4))
    groups = find_channel_groups(trace_graph(model, make_smooth_images(2)))
    assert groups[0].flattened_size == 256
    assert select_prunable_groups(groups) == ([], {"view": ["0.weight"]})
