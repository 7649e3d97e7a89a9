"""The sequence of rounds for each training method. Completed rounds are replayed from the run's files."""

import copy
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from onnxpress.compressor.runs.executor import RoundSpec, RunExecutor
from onnxpress.compressor.seeding import derive_seed
from onnxpress.compressor.tickets.early_bird import STABLE_MASK_COUNT, EarlyBirdPruner
from onnxpress.compressor.tickets.magnitude_pruning import (
    MagnitudePruner,
    MaskEnforcer,
    PruningConfig,
    copy_state_dict,
    find_prunable_weights,
    permute_parameters,
)
from onnxpress.compressor.training.options import Scope
from onnxpress.runtime.messages import format_names

_MIN_MASK_CHECKS = 48  # Early-Bird checks its mask at least this often per schedule, and at least once per epoch.


def run_dense_training(executor: RunExecutor) -> None:
    """Train one round. A model that has masks keeps them."""
    model = copy.deepcopy(executor.setup.model)
    masks = executor.setup.loaded.masks
    nonzero_count = _count_prunable_weights(model) - sum(int((~mask).sum()) for mask in masks.values())
    remaining = nonzero_count / _count_prunable_weights(model) if masks else 1.0
    executor.train_round(
        RoundSpec("round-00", "dense", model, remaining, masks=masks, after_step=MaskEnforcer(model, masks))
    )


def run_magnitude_pruning(
    executor: RunExecutor,
    config: PruningConfig,
    rewind_step: int | None,
    controls: Collection[str],
    control_interval: int,
) -> list[str]:
    """Run magnitude pruning, with controls every `control_interval` rounds counted from the last. Returns notes."""
    model = copy.deepcopy(executor.setup.model)
    pruner = MagnitudePruner(model, config, rewind_step, executor.setup.loaded.masks)

    def restore_state(state: Mapping[str, Tensor], step: int) -> None:
        pruner.step = step
        pruner.rewind_state = dict(state) or pruner.rewind_state

    def make_round_spec(kind: str) -> RoundSpec:
        name = f"round-{pruner.round:02}"
        masks = pruner.masks if pruner.remaining < 1 else {}
        get_state = (lambda: pruner.rewind_state or {}) if pruner.round == 0 else dict
        return RoundSpec(
            name, kind, model, pruner.remaining, pruner.step, pruner.round, masks,
            after_step=pruner.after_step, get_search_state=get_state, restore_search_state=restore_state,
        )  # fmt: skip

    executor.train_round(make_round_spec("dense"))
    initial_state = pruner.rewind_state or copy_state_dict(model)
    while pruner.round < pruner.rounds:
        pruner.next_round()
        ticket = make_round_spec("ticket")
        executor.train_round(ticket)
        for kind in controls if (pruner.rounds - pruner.round) % control_interval == 0 else ():
            seed = derive_seed(executor.seed, kind, pruner.round)
            control = _reinitialize(executor.setup.model, seed)
            masks = ticket.masks
            first_step = 0
            if kind == "random-mask":
                control.load_state_dict(initial_state)
                masks = permute_parameters(masks, seed)
                first_step = ticket.first_step
            enforce_masks = MaskEnforcer(control, masks)
            enforce_masks()
            executor.train_round(
                RoundSpec(
                    f"{ticket.name}-{kind}",
                    kind,
                    control,
                    ticket.remaining,
                    first_step,
                    ticket.shuffle_index,
                    masks,
                    None,
                    enforce_masks,
                )
            )
    unpruned_names = [name for name, tensor in model.named_parameters() if tensor.ndim > 1 and name not in pruner.masks]
    return [f"not pruned, and not counted among the weights: {format_names(unpruned_names)}"] if unpruned_names else []


def run_early_bird(
    executor: RunExecutor, sparsity: float, l1: float, scope: Scope, controls: Collection[str]
) -> list[str]:
    """Train until the channel mask is stable, prune the channels, and finish the schedule. Returns notes."""
    setup, steps = executor.setup, executor.setup.config.steps
    if setup.loaded.masks:
        raise ValueError("Early-Bird needs a model without masks; remove channels first, and prune weights after")
    if steps < 4 * STABLE_MASK_COUNT:
        raise ValueError(f"Early-Bird needs a schedule of at least {4 * STABLE_MASK_COUNT} steps; got {steps}")
    pruner = EarlyBirdPruner(copy.deepcopy(setup.model), setup.run_example, sparsity, l1, scope)
    interval = max(min(setup.steps_per_epoch, steps // _MIN_MASK_CHECKS), 1)
    check_steps = frozenset(range(interval, steps // 2 + 1, interval))

    def restore_state(state: Mapping[str, Tensor], step: int) -> None:
        pruner.history = list(state.get("masks", ()))

    if "twin" in controls:
        executor.train_round(RoundSpec("round-00-twin", "twin", copy.deepcopy(setup.model)))
    search = RoundSpec(
        "round-00",
        "search",
        pruner.model,
        before_step=pruner.before_step,
        check_steps=check_steps,
        restore_search_state=restore_state,
    )
    search.should_stop = lambda step: pruner.check() or step == max(check_steps)
    search.get_search_state = lambda: {"masks": torch.stack(pruner.history)} if pruner.history else {}
    executor.train_round(search)

    pruning_step = interval * len(pruner.history)
    pruned = pruner.draw()
    remaining = _count_prunable_weights(pruned) / _count_prunable_weights(setup.model)
    reinitialized = (
        _reinitialize(pruner.draw(model=setup.model), derive_seed(executor.seed, "reinit"))
        if "reinit" in controls
        else None
    )
    executor.train_round(RoundSpec("round-01", "early-bird", pruned, remaining, pruning_step))
    if reinitialized:
        executor.train_round(RoundSpec("round-01-reinit", "reinit", reinitialized, remaining))
    if "random-mask" in controls:
        randomly_pruned = pruner.draw(
            permute_parameters(pruner.select_units(), derive_seed(executor.seed, "random-mask"))
        )
        executor.train_round(RoundSpec("round-01-random-mask", "random-mask", randomly_pruned, remaining, pruning_step))

    notes = [
        f"channels were removed at step {pruning_step:,} of {steps:,}"
        + ("" if pruner.is_stable else ", before their mask was stable")
    ]
    if pruner.unprunable_layers:
        notes.append(
            f"kept at full width, since pruning them would break the model: {format_names(pruner.unprunable_layers)}"
        )
    return notes


def _reinitialize(model: nn.Module, seed: int) -> nn.Module:
    """A copy of an untrained model with its trainable weights redrawn."""
    control = copy.deepcopy(model)
    trainable = {name: parameter.detach() for name, parameter in control.named_parameters() if parameter.requires_grad}
    control.load_state_dict(permute_parameters(trainable, seed), strict=False)
    return control


def _count_prunable_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in find_prunable_weights(model)[0].values()) or 1
