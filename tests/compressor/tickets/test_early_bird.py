import copy

import pytest
import torch
from torch import nn

from onnxpress import EarlyBird
from onnxpress.compressor.tickets.module_edits import apply_edits, diff_structure
from tests.fixtures.models import (
    FunctionModel,
    build_conv_net,
    calibrate_batch_norm,
    compute_relative_error,
    make_smooth_images,
)


def make_stage(inputs, outputs, groups=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1, groups=groups), nn.BatchNorm2d(outputs), nn.ReLU())


def build_model(*stages, width):
    return calibrate_batch_norm(
        nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)), make_smooth_images(8)
    )


def list_widths(model):
    return [layer.num_features for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]


def test_draw_removes_the_weakest_channels_and_keeps_other_weights():
    model, x = build_model(make_stage(3, 32), make_stage(32, 32), width=32), make_smooth_images(4)
    for block in model[:2]:
        block[1].weight.data[::2] = block[1].bias.data[::2] = 0
    pruned = EarlyBird(model, x, 0.5).draw()
    assert (list_widths(pruned), list_widths(model)) == ([16, 16], [32, 32])
    assert compute_relative_error(pruned(x), model(x)) < 1e-5


def test_draw_keeps_one_block_of_a_layer_with_tiny_scales():
    model = build_model(make_stage(3, 64), make_stage(64, 64), make_stage(64, 64), width=64)
    model[1][1].weight.data[1:] *= 1e-6
    kept = list_widths(EarlyBird(model, make_smooth_images(2), 0.6).draw())
    assert (kept[1], sum(kept)) == (16, 80)


def test_draw_shares_one_mask_between_residual_branches():
    model, x = build_conv_net(), make_smooth_images(2)
    model[1].weight.data, model[4].bn2.weight.data = torch.linspace(0, 1, 32), torch.linspace(1, 0, 32)
    pruned = EarlyBird(model, x, 0.6).draw()
    assert 0 < pruned[1].num_features == pruned[4].bn2.num_features == pruned[5].bn2.num_features < 32
    assert pruned(x).shape == (2, 10)


def test_draw_keeps_depthwise_widths_aligned():
    model = build_model(make_stage(3, 64), make_stage(64, 64, groups=64), make_stage(64, 64), width=64)
    kept = list_widths(EarlyBird(model, make_smooth_images(2), 0.3).draw())
    assert sum(kept) < 192
    assert [width % 16 for width in kept] == [0, 0, 0]


@pytest.mark.parametrize("groups", [2, 8])
def test_draw_shrinks_grouped_convolutions(groups):
    model, x = build_model(make_stage(3, 64), make_stage(64, 64, groups), width=64), make_smooth_images(2)
    pruner = EarlyBird(model, x, 0.5)
    pruned = pruner.draw()
    assert (pruner.unprunable_layers, pruned[1][0].groups, pruned(x).shape) == ([], groups, (2, 4))
    assert sum(list_widths(pruned)) == 64


@pytest.mark.parametrize(
    ("middle", "channels"),
    [
        (nn.PixelShuffle(2), 8),
        (FunctionModel(lambda _, x: x.view(-1, 2, 16, 16, 16).transpose(1, 2).flatten(1, 2)), 32),
    ],
)
def test_rearranged_channels_are_unprunable_and_named(middle, channels):
    model, x = build_model(make_stage(3, 32), middle, make_stage(channels, 32), width=32), make_smooth_images(2)
    pruner = EarlyBird(model, x, 0.5)
    assert (pruner.unprunable_layers, list_widths(pruner.draw())) == (["0.0"], [32, 16])


def test_draw_handles_an_lstm_after_the_channels():
    def forward(self, x):
        return self.lstm(self.second(self.first(x)).flatten(2).mT)[0][:, -1]

    model = FunctionModel(
        forward, first=make_stage(3, 32), second=make_stage(32, 32), lstm=nn.LSTM(32, 8, batch_first=True)
    )
    pruner = EarlyBird(calibrate_batch_norm(model, make_smooth_images(8)), make_smooth_images(2), 0.5)
    pruned = pruner.draw()
    assert pruned(make_smooth_images(2)).shape == (2, 8)
    assert list_widths(pruned)[0] < 32
    assert (list_widths(pruned)[1] == 32) == ("second.0" in pruner.unprunable_layers)


def test_check_needs_five_masks_and_detects_slow_drift():
    pruner = EarlyBird(build_model(make_stage(3, 100), width=100), make_smooth_images(2), 0.5, scope="global")
    scales, verdicts = pruner.model[0][1].weight, []
    for shift in (0, 3, 6, 9, 12, 12, 12, 12):  # Each step changes 6% of the mask.
        scales.data = torch.arange(100.0).roll(shift)
        verdicts.append(pruner.check())
    assert verdicts == [False] * 7 + [True]


@pytest.mark.parametrize(("scope", "expected"), [("layer", [32, 32]), ("global", [59, 5])])
def test_monitored_mask_is_the_applied_mask(scope, expected):
    model = build_model(make_stage(3, 64), make_stage(64, 64), width=64)
    model[0][1].weight.data, model[1][1].weight.data = 10 * torch.arange(0.5, 64), 0.8 * torch.arange(0.5, 64)
    pruner = EarlyBird(model, make_smooth_images(2), 0.5, scope=scope)
    pruner.check()
    pruned = pruner.draw()
    assert list_widths(pruned) == expected
    for index, mask in enumerate(pruner.history[0].split(64)):
        assert torch.equal(pruned[index][1].weight, model[index][1].weight[mask])


def test_before_step_adds_the_l1_gradient():
    pruner = EarlyBird(build_model(make_stage(3, 16), width=16), make_smooth_images(2), 0.5, l1=0.25)
    scales = pruner.model[0][1].weight
    scales.data[0], scales.grad = -1.0, torch.ones(16)
    pruner.before_step()
    assert scales.grad.tolist() == [0.75] + [1.25] * 15


def test_model_without_batch_norm_is_rejected():
    with pytest.raises(ValueError, match="this model has none"):
        EarlyBird(nn.Linear(4, 4), torch.randn(2, 4))


def test_untraceable_model_is_rejected():
    import torchvision

    with pytest.raises(ValueError, match="cannot follow the channels"):
        EarlyBird(torchvision.models.shufflenet_v2_x0_5(), torch.randn(2, 3, 64, 64))


def test_edits_rebuild_the_pruned_structure():
    model, x = build_model(make_stage(3, 64), make_stage(64, 64, groups=64), width=64), make_smooth_images(2)
    pruned, rebuilt = EarlyBird(model, x, 0.5).draw(), copy.deepcopy(model)
    apply_edits(rebuilt, diff_structure(model, pruned))
    rebuilt.load_state_dict(pruned.state_dict())
    assert torch.equal(rebuilt(x), pruned(x))
