import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import onnxpress
from onnxpress.compressor.models.zoo import get_architecture
from onnxpress.compressor.tickets.magnitude_pruning import (
    MagnitudePruner,
    PruningConfig,
    compute_top_k_mask,
    copy_state_dict,
    permute_parameters,
)
from tests.fixtures.models import build_conv_net, build_mlp, make_smooth_images


def perturb_state(pruner):
    """One step that moves every parameter and statistic."""
    with torch.no_grad():
        for tensor in pruner.model.state_dict().values():
            tensor += torch.randn(tensor.shape).mul(0.01).to(tensor.dtype)
    pruner.after_step()


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_rounds_prune_only_remaining_weights_and_reach_the_sparsity(scope):
    pruner = MagnitudePruner(build_mlp(), PruningConfig(0.96, scope=scope), 0, {})
    assert pruner.rounds == 15
    while pruner.round < pruner.rounds:
        before, fraction = pruner.masks, pruner.remaining
        perturb_state(pruner)
        pruner.next_round()
        assert all((mask <= before[name]).all() for name, mask in pruner.masks.items())
        assert pruner.remaining / fraction == pytest.approx(0.04 ** (1 / 15), abs=0.005)
    assert 0.0398 < pruner.remaining <= 0.04
    assert set(pruner.masks) == {"0.weight", "2.weight", "4.weight"}


def test_pruning_uses_trained_weights_and_empties_no_layer():
    model = build_mlp()
    pruner = MagnitudePruner(model, PruningConfig(0.9, one_shot=True), 0, {})
    model[2].weight.data *= 1e-6
    trained = model[0].weight.detach().abs()
    pruner.next_round()
    kept = pruner.masks["0.weight"]
    assert model[0].weight.ne(0).equal(kept)
    assert trained[kept].min() >= trained[~kept].max() - 1e-9
    assert pruner.masks["2.weight"].float().mean() == pytest.approx(0.01, abs=1e-3)


@pytest.mark.parametrize("rewind", [0, 2, None])
def test_rewinding_restores_the_whole_state_of_that_step(rewind):
    pruner = MagnitudePruner(build_conv_net(), PruningConfig(0.5), rewind, {})
    states = [copy_state_dict(pruner.model)]
    for _ in range(4):
        perturb_state(pruner)
        states.append(copy_state_dict(pruner.model))
    pruner.next_round()
    assert pruner.step == (rewind or 0)
    for name, tensor in pruner.model.state_dict().items():
        assert torch.equal(tensor, states[-1 if rewind is None else rewind][name] * pruner.masks.get(name, 1))


def test_lenet_is_pruned_at_the_rates_of_the_paper():
    pruner = MagnitudePruner(
        get_architecture("lenet-300-100").build(), PruningConfig(0.1996, scope="layer", output_rate=0.5), 0, {}
    )
    pruner.next_round()
    assert [round(float(mask.float().mean()), 2) for mask in pruner.masks.values()] == [0.8, 0.8, 0.9]


def test_unreachable_sparsity_is_rejected():
    with pytest.raises(ValueError, match="never pruned"):
        MagnitudePruner(build_mlp(outputs=128), PruningConfig(0.9, output_rate=0.0), 0, {})
    with pytest.raises(ValueError, match="no trainable Linear"):
        MagnitudePruner(nn.LayerNorm(4), PruningConfig(0.9), 0, {})


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30), st.integers(1, 30))
def test_top_k_mask_is_exact_despite_ties(values, count):
    scores = torch.tensor(values, dtype=torch.float32)
    kept = compute_top_k_mask(scores, count)
    assert sorted(scores[kept].tolist()) == sorted(values)[-count:]


def test_permutation_keeps_the_values_of_each_tensor():
    weight = torch.randn(20, 20)
    redrawn = permute_parameters({"weight": weight}, 1)["weight"]
    assert torch.equal(redrawn.flatten().sort().values, weight.flatten().sort().values)
    assert (redrawn == weight).float().mean() < 0.05


def test_tickets_reject_a_loop_without_after_step():
    with pytest.raises(RuntimeError, match="after_step"):
        for model in onnxpress.Tickets(build_conv_net()):
            model(make_smooth_images(2))
