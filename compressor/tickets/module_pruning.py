"""Removes channels from an `nn.Module` with Torch-Pruning. Early-Bird needs this: it must return a trainable module."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from onnxpress.compressor.graph.flat_model import flatten_outputs
from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.runtime.messages import summarize_error

ExampleRunner = Callable[[nn.Module], Any]
"""Calls a model on a small example batch."""


@dataclass(frozen=True)
class ModuleChannelGroup:
    """Coupled channels of a module, such as all those that a residual stream adds up.

    Attributes:
        root: The name of the layer that produces them.
        unit_count: The number of independent choices. Around a grouped convolution, every group loses the same offsets,
            so channel i is unit ``i % unit_count``.
        norms: For each BatchNorm over them: its name, its channel indices, and the unit of each channel.
    """

    root: str
    width: int
    unit_count: int
    norms: tuple[tuple[str, Tensor, Tensor], ...]

    @property
    def alignment(self) -> int:
        """Widths are multiples of this many units; other widths miss the fast kernels."""
        return 16 if self.unit_count >= 48 else 8 if self.unit_count >= 16 else 1


def find_module_groups(model: nn.Module, run_example: ExampleRunner) -> tuple[list[ModuleChannelGroup], list[str]]:
    """The prunable groups that have a BatchNorm scale, and the roots of those that fail a trial pruning."""
    clone = _clone_for_tracing(model)
    names = {module: name for name, module in clone.named_modules()}
    groups = []
    try:
        dependency_groups = list(_build_dependency_graph(clone, run_example).get_all_groups())
    # Torch-Pruning raises arbitrary errors on unsupported graphs, such as a channel shuffle.
    except Exception as error:
        raise ValueError(
            f"cannot follow the channels through this model ({summarize_error(error)}); use --method imp"
        ) from error
    for group in dependency_groups:
        modules = [item.dep.target.module for item in group.items]
        width = len(group[0].idxs)
        conv_group_count = math.lcm(
            *(m.groups for m in modules if isinstance(m, _ConvNd) and m.groups != m.out_channels)
        )
        unit_count = width // conv_group_count
        norms = tuple(
            (names[module], torch.tensor(item.idxs), torch.tensor(item.root_idxs) % unit_count)
            for module, item in zip(modules, group.items, strict=True)
            if isinstance(module, _BatchNorm) and module.affine and module.weight.requires_grad
        )
        if norms and unit_count > 1:
            groups.append(ModuleChannelGroup(names[modules[0]], width, unit_count, norms))
    order = list(names.values())
    groups.sort(key=lambda group: order.index(group.root))
    if _passes_trial_pruning(clone, run_example, groups):
        return groups, []
    prunable = [group for group in groups if _passes_trial_pruning(clone, run_example, [group])]
    return prunable, [group.root for group in groups if not any(group is other for other in prunable)]


def remove_channels(
    model: nn.Module, run_example: ExampleRunner, groups: Sequence[ModuleChannelGroup], kept: Mapping[str, Tensor]
) -> nn.Module:
    """A copy of `model` with only the units that are true in `kept`, which is keyed by group root."""
    pruned = _clone_for_tracing(model)
    graph = _build_dependency_graph(pruned, run_example)
    for group in groups:
        if not kept[group.root].all():
            _get_pruning_group(graph, pruned, group, kept[group.root]).prune()
    for name, parameter in model.named_parameters():
        pruned.get_parameter(name).requires_grad_(parameter.requires_grad)
    return pruned


def _clone_for_tracing(model: nn.Module) -> nn.Module:
    """Dependencies are traced through autograd, so every parameter must require a gradient."""
    clone = copy.deepcopy(model).cpu().eval()
    clone.zero_grad()
    for parameter in clone.parameters():
        parameter.data = parameter.data.contiguous()
    return clone.requires_grad_()


def _build_dependency_graph(model: nn.Module, run_example: ExampleRunner) -> Any:
    with torch.enable_grad():
        return torch_pruning.DependencyGraph().build_dependency(
            model,
            (),
            forward_fn=lambda model, _: [y for _, y in flatten_outputs(run_example(model)) if y.requires_grad],
            verbose=False,
        )


def _get_pruning_group(graph: Any, model: nn.Module, group: ModuleChannelGroup, kept: Tensor) -> Any:
    root = model.get_submodule(group.root)
    removed = (~kept).repeat(group.width // group.unit_count).nonzero()[:, 0].tolist()
    return graph.get_pruning_group(root, graph.get_pruner_of_module(root).prune_out_channels, removed)


def _passes_trial_pruning(model: nn.Module, run_example: ExampleRunner, groups: Sequence[ModuleChannelGroup]) -> bool:
    """Whether removing some channels gives the same outputs as zeroing the weights that read them.

    It does not if the model's code hard-codes their count, or mixes them in a way that the dependency graph misses.
    """
    with fork_seeded_rng(0), torch.no_grad():
        trial = _clone_for_tracing(model)
        for norm in trial.modules():
            if isinstance(norm, _BatchNorm) and norm.affine:  # Scales that start at zero would hide a branch.
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_(0, 0.1)
        kept = {group.root: torch.randperm(group.unit_count) >= max(group.unit_count // 4, 1) for group in groups}
        try:
            graph = _build_dependency_graph(trial, run_example)
            for group in groups:
                for item in _get_pruning_group(graph, trial, group, kept[group.root]).items:
                    _zero_input_channels(
                        item.dep.target.module, item.idxs, graph.is_out_channel_pruning_fn(item.dep.handler)
                    )
            before, after = (
                dict(flatten_outputs(run_example(m)))
                for m in (trial, remove_channels(trial, run_example, groups, kept))
            )
        except Exception:  # A model's own code can raise anything.
            return False
    return all(
        y.shape == after[name].shape and (y.double() - after[name].double()).norm() <= 1e-4 * y.double().norm()
        for name, y in before.items()
    )


def _zero_input_channels(module: Any, channels: list[int], prunes_outputs: bool) -> None:
    if prunes_outputs or not isinstance(module, nn.Linear | _ConvNd):
        return
    if getattr(module, "transposed", False):
        module.weight[channels] = 0.0
    else:
        module.weight[:, [channel % module.weight.shape[1] for channel in channels]] = 0.0
