"""Measures the losses of pruning channels, ranks, blocks, resolution and tokens, and applies a plan."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import fx

from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.gradients import FisherProbe, count_sensitivity_samples
from onnxpress.compressor.calibration.proxy_losses import DistillationLoss
from onnxpress.compressor.calibration.reconstruction import is_regression_underdetermined, reconstruct_layers
from onnxpress.compressor.cost_model import CostModel
from onnxpress.compressor.graph.channel_groups import ChannelGroup, find_channel_groups, select_prunable_groups
from onnxpress.compressor.graph.channel_removal import KeptChannels, list_kept_indices, prune_channels
from onnxpress.compressor.graph.layers import Layer, count_macs, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.pruning.channel_saliency import (
    ChannelRanking,
    collect_kronecker_factors,
    compensate_removal,
    has_dense_factors,
    rank_channels,
)
from onnxpress.compressor.pruning.depth import find_skippable_blocks, remove_blocks
from onnxpress.compressor.pruning.loss_meter import LossMeter
from onnxpress.compressor.pruning.low_rank import (
    EXPANSION_SUFFIX,
    OutputBasis,
    estimate_rank_losses,
    factorize_layers,
    find_factorizable_layers,
    list_ranks,
    select_trial_levels,
)
from onnxpress.compressor.pruning.plans import PlanSearch, PruningPlan, reduce_positions
from onnxpress.compressor.pruning.resolution import list_lower_resolutions, measure_resolutions
from onnxpress.compressor.pruning.token_merging import (
    MERGING_SHARES,
    TRIAL_FRACTION,
    find_merge_sites,
    insert_token_merging,
    measure_schedules,
)
from onnxpress.runtime.data.dataset import Dataset

_TRIAL_MACS, _MIN_TRIAL_SAMPLE_COUNT = 1.6e13, 24  # Of all trials together, if each ran the whole graph.


class StructuredPruner:
    """Measures once the loss of each way to prune `graph`, and keeps the plans that combine them best.

    Args:
        cost_fraction: The approximate fraction of the cost to keep. Trial widths are chosen near it.
        can_add_operators: Whether the frontend can export token merging and low-rank factors.
        unfactorized_names: Layers that must remain one layer, since the user's options name them.

    Attributes:
        blocked_layers: For each operator that blocks pruning, the layers that it keeps at full width.
    """

    def __init__(
        self,
        graph: ModelGraph,
        calibration: CalibrationContext,
        probe: FisherProbe,
        distillation_loss: DistillationLoss,
        cost_model: CostModel,
        cost_fraction: float,
        can_add_operators: bool = True,
        unfactorized_names: Collection[str] = (),
    ) -> None:
        self._graph, self._calibration, self._probe = graph, calibration, probe
        self._groups, self.blocked_layers = select_prunable_groups(find_channel_groups(graph))
        self._groups = [group for group in self._groups if all(map(has_dense_factors, group.consumers))]
        self._blocks = find_skippable_blocks(graph)
        resolutions = list_lower_resolutions(graph)
        sites = find_merge_sites(graph, self._blocks) if can_add_operators else []
        factorizable = [
            x for x in find_factorizable_layers(graph) if can_add_operators and x.name not in unfactorized_names
        ]
        dataset = calibration.dataset
        sample_count = count_sensitivity_samples(graph, calibration)
        trial_count = len(self._groups) + len(self._blocks) + 2 * len(resolutions) + bool(factorizable)
        trial_count += len(sites) + len(MERGING_SHARES) * bool(sites)
        affordable_count = max(int(_TRIAL_MACS / max(trial_count * count_macs(graph), 1.0)), _MIN_TRIAL_SAMPLE_COUNT)
        trial_data = dataset.select_last(min(sample_count, affordable_count, dataset.sample_count // 2))
        meter = LossMeter(graph, trial_data, distillation_loss)
        trial_indices = itertools.count()

        def measure_trial(modified: ModelGraph, start: fx.Node | None = None) -> float:
            calibration.progress("Measuring pruning losses", next(trial_indices), trial_count)
            return meter.measure_loss(modified, start)

        self._saliency_calibration = replace(
            calibration, dataset=dataset.select_first(min(2 * sample_count, 4 * affordable_count))
        )
        consumers = [layer for group in self._groups for layer in group.consumers]
        self._factors = collect_kronecker_factors(graph, consumers + factorizable, self._saliency_calibration, probe)
        self._groups.sort(key=_get_first_consumer)
        trial_fraction = float(np.clip(cost_fraction, 0.25, 0.7))
        self._rankings = [self._rank_group(group, trial_fraction, measure_trial) for group in self._groups]
        block_losses = {block: measure_trial(remove_blocks(graph, [block]), block.entry) for block in self._blocks}
        rank_losses = self._measure_rank_losses(factorizable, trial_data, measure_trial) if factorizable else {}
        rankings = dict(zip(self._groups, self._rankings, strict=True))
        search = PlanSearch(graph, cost_model, rankings, rank_losses, block_losses)

        self._plans = search.trace_greedy_path(None, {}, 0.0)
        for resolution, loss in measure_resolutions(graph, resolutions, cost_fraction, measure_trial).items():
            self._plans += search.trace_greedy_path(resolution, {}, loss)
        site_losses = [
            measure_trial(insert_token_merging(graph, {site: TRIAL_FRACTION}), graph.nodes_by_name[site.attention])
            for site in sites
        ]
        if sites:
            for schedule, loss in measure_schedules(graph, sites, site_losses, cost_fraction, measure_trial):
                self._plans += search.trace_greedy_path(None, schedule, loss)

    def _rank_group(
        self, group: ChannelGroup, trial_fraction: float, measure_trial: Callable[[ModelGraph, fx.Node], float]
    ) -> ChannelRanking:
        """The group's ranking, with its losses scaled to one measured at about `trial_fraction` of its width."""
        ranking = rank_channels(self._graph, group, [self._factors[layer.name] for layer in group.consumers])
        level = min(sum(width > trial_fraction * group.width for width in ranking.widths), len(ranking.widths) - 1)
        measured = measure_trial(
            self._compensate({group: ranking.get_kept_channels(level)}), _get_first_consumer(group)
        )
        return replace(ranking, losses=[x * measured / max(ranking.losses[level], 1e-30) for x in ranking.losses])

    def _measure_rank_losses(
        self, layers: list[Layer], dataset: Dataset, measure_trial: Callable[[ModelGraph], float]
    ) -> dict[Layer, np.ndarray]:
        """Each layer's estimated losses, scaled to the measured loss of factorizing many of them together."""
        graph = self._graph
        bases = {layer: OutputBasis.fit(graph, self._factors[layer.name]) for layer in layers}
        losses = estimate_rank_losses(graph, bases, dataset, self._probe)
        has_gradient = losses.any(1)  # Otherwise nothing shows what a layer's rank costs.
        layers, losses = [*itertools.compress(layers, has_gradient)], losses[has_gradient]
        if not layers:
            return {}
        levels = select_trial_levels(graph, layers, losses)
        ranks = {layer: int(list_ranks(layer)[level]) for layer, level in levels.items()}
        estimated = sum(losses[layers.index(layer), level] for layer, level in levels.items())
        measured = measure_trial(factorize_layers(graph, ranks, bases))
        return dict(zip(layers, losses * measured / max(estimated, 1e-30), strict=True))

    def _factorize(self, pruned: ModelGraph, ranks: Mapping[str, int], reconstructs: bool) -> ModelGraph:
        """The bases are fitted again, since pruning and resizing have changed the layers' outputs."""
        layers = [layer for layer in find_layers(pruned)[0] if layer.name in ranks]
        if reconstructs:
            factors = collect_kronecker_factors(pruned, layers, self._saliency_calibration, self._probe)
            bases = {layer: OutputBasis.fit(pruned, factors.pop(layer.name)) for layer in layers}
        else:
            bases = {layer: OutputBasis.make_identity(pruned.tensors[layer.name]) for layer in layers}
        return factorize_layers(pruned, {layer: ranks[layer.name] for layer in layers}, bases)

    def _compensate(self, kept: KeptChannels) -> ModelGraph:
        """The graph at full width, whose consumers read only the `kept` channels and make up for the others."""
        graph = self._graph
        for (name, axis), channels in list_kept_indices(graph.tensors, kept).items():
            if axis == 1 and name in self._factors:
                graph = graph.with_tensors(compensate_removal(graph, self._factors[name], channels))
        return graph

    def _needs_regression(self, plan: PruningPlan, kept: KeptChannels) -> bool:
        """Whether to refit every layer to the original's outputs. `_compensate` would fill a sparse layer's zeros."""
        if any(layer.is_pruned for group in kept for layer in group.consumers):
            return True
        if plan.removed_blocks or any(x.target is torch.ops.aten.layer_norm.default for g in kept for x in g.nodes):
            return True
        return bool(kept) and not is_regression_underdetermined(self._graph, self._calibration)

    def get_cheapest_plan(self) -> PruningPlan:
        return min(self._plans, key=lambda plan: plan.cost)

    def select_plan(self, cost: float) -> PruningPlan:
        """The plan with the lowest loss within `cost`, or the cheapest plan if none is."""
        matching = [plan for plan in self._plans if plan.cost <= cost]
        return min(matching, key=lambda plan: plan.loss) if matching else self.get_cheapest_plan()

    def apply_plan(self, plan: PruningPlan, reconstructs: bool) -> ModelGraph:
        """The pruned graph. Unless it `reconstructs` the layers, the result is only valid for timing."""
        kept = {
            group: ranking.get_kept_channels(level)
            for group, ranking, level in zip(self._groups, self._rankings, plan.width_levels, strict=True)
            if level
        }
        refits = reconstructs and self._needs_regression(plan, kept)
        graph = self._compensate(kept) if reconstructs and not refits else self._graph
        pruned = prune_channels(remove_blocks(graph, [self._blocks[i] for i in plan.removed_blocks]), kept)
        rows = {name: x for (name, axis), x in list_kept_indices(self._graph.tensors, kept).items() if axis == 0}
        if refits:
            pruned = reconstruct_layers(self._graph, pruned, rows, self._calibration)
        pruned = reduce_positions(pruned, plan.resolution, plan.merged_fractions)
        pruned = self._factorize(pruned, plan.ranks, reconstructs) if plan.ranks else pruned
        # An expansion has few columns, so it can correct earlier errors without overfitting.
        if plan.ranks and reconstructs:
            reference = reduce_positions(self._graph, plan.resolution, plan.merged_fractions)
            rows = {name + EXPANSION_SUFFIX: x for name, x in rows.items()}
            names = [name + EXPANSION_SUFFIX for name in plan.ranks]
            pruned = reconstruct_layers(reference, pruned, rows, self._calibration, names)
        return replace(pruned, notes=(*pruned.notes, *self._describe_plan(plan, kept, pruned)))

    def _describe_plan(self, plan: PruningPlan, kept: KeptChannels, pruned: ModelGraph) -> list[str]:
        notes = [f"{len(plan.removed_blocks)} of {len(self._blocks)} blocks were dropped"] * bool(plan.removed_blocks)
        for is_attention, description in ((True, "attention heads"), (False, "prunable channels and neurons")):
            groups = [
                g
                for g in self._groups
                if (g.unit_size > 1) == is_attention and any(x.name in pruned.tensors for x in g.producers)
            ]
            removed = sum((g.width - len(kept[g])) // g.unit_size for g in groups if g in kept)
            notes += [
                f"{removed:,} of {sum(g.width // g.unit_size for g in groups):,} {description} were removed"
            ] * bool(removed)
        if plan.ranks:
            notes.append(f"low-rank factors replace {len(plan.ranks)} of the convolutions")
        if plan.resolution:
            notes.append("the file takes the same images, and resizes them to {} x {} inside".format(*plan.resolution))
        if plan.merged_fractions:
            notes.append(f"{max(plan.merged_fractions.values()):.0%} of the tokens are merged by the last layer")
        return notes


def _get_first_consumer(group: ChannelGroup) -> fx.Node:
    return min(layer.node for layer in group.consumers)
