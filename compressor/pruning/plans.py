"""The greedy search for pruning plans, from measured losses and modelled costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.compressor.cost_model import CostModel, LayerCost
from onnxpress.compressor.graph.channel_groups import ChannelGroup
from onnxpress.compressor.graph.layers import Layer, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.pruning.channel_saliency import ChannelRanking
from onnxpress.compressor.pruning.depth import SkippableBlock
from onnxpress.compressor.pruning.low_rank import RANK_COUNT, list_ranks
from onnxpress.compressor.pruning.resolution import insert_input_resize
from onnxpress.compressor.pruning.token_merging import MergeSite, insert_token_merging

_MIN_BLOCK_LOSS_FRACTION = 0.1  # Removing a block adds this much of its loss, however far it has been narrowed.


@dataclass(frozen=True)
class PruningPlan:
    """What to prune. `cost` is a fraction of the unpruned graph's, and `loss` is an estimate.

    Attributes:
        width_levels: For each channel group, an index into its ranking's `widths`.
        ranks: Of the layers to factorize, by name.
        removed_blocks: Indices of the skippable blocks.
        merged_fractions: The fraction of the tokens that is merged by each site.
    """

    cost: float
    loss: float
    resolution: tuple[int, int] | None
    width_levels: tuple[int, ...]
    ranks: Mapping[str, int]
    removed_blocks: tuple[int, ...]
    merged_fractions: Mapping[MergeSite, float]


@dataclass(frozen=True)
class PlanSearch:
    """The structures of `graph` that can be pruned, with their losses.

    Attributes:
        rank_losses: For each factorizable layer, the loss at each of its `list_ranks`.
    """

    graph: ModelGraph
    cost_model: CostModel
    rankings: Mapping[ChannelGroup, ChannelRanking]
    rank_losses: Mapping[Layer, np.ndarray]
    block_losses: Mapping[SkippableBlock, float]

    def trace_greedy_path(
        self, resolution: tuple[int, int] | None, merged_fractions: Mapping[MergeSite, float], loss: float
    ) -> list[PruningPlan]:
        """The plans at these positions, from repeatedly taking the move with the least loss per cost saved."""
        total_cost = _estimate_layer_costs(self.graph, self.cost_model)[0].sum()
        resized = reduce_positions(self.graph, resolution, merged_fractions)
        table = _CostTable(resized, self.cost_model, [*self.rankings], [*self.rank_losses], [*self.block_losses])
        fractions = [np.array(ranking.widths) / ranking.widths[0] for ranking in self.rankings.values()]
        curves = [np.array(ranking.losses) for ranking in self.rankings.values()]
        rank_curves = np.zeros(table.ranks.shape)
        rank_curves[table.factorizable_indices, 1:] = np.reshape([*self.rank_losses.values()], (-1, RANK_COUNT))
        block_losses, layer_indices = np.array([*self.block_losses.values()]), np.arange(len(rank_curves))
        levels, rank_levels = [0] * len(curves), np.zeros(len(rank_curves), int)
        removed_blocks, path = list[int](), list[PruningPlan]()
        while True:
            current = np.array([values[level] for values, level in zip(fractions, levels, strict=True)])
            group_losses = np.array([curve[level] for curve, level in zip(curves, levels, strict=True)])
            terms = table.compute_terms(current, removed_blocks)
            level_costs = terms.sum(0)
            rank_levels[level_costs[layer_indices, rank_levels] >= level_costs[:, 0]] = 0  # It has become too narrow.
            costs, layer_losses = level_costs[layer_indices, rank_levels], rank_curves[layer_indices, rank_levels]
            is_removed = table.block_groups[removed_blocks].any(0)
            total_loss = (
                loss
                + group_losses[~is_removed].sum()
                + layer_losses.sum()
                + np.maximum(block_losses, table.block_groups @ group_losses)[removed_blocks].sum()
            )
            ranks = {
                layer.name: int(table.ranks[index, rank_levels[index]])
                for layer, index in zip(self.rank_losses, table.factorizable_indices, strict=True)
                if rank_levels[index]
            }
            cost = costs.sum() / total_cost
            path.append(
                PruningPlan(cost, total_loss, resolution, (*levels,), ranks, (*removed_blocks,), merged_fractions)
            )

            group_ratios = np.full(len(curves), np.inf)
            group_costs = table.compute_group_costs(terms[:, layer_indices, rank_levels])
            for i, (level, group_cost) in enumerate(zip(levels, group_costs, strict=True)):
                savings = group_cost * (1 - fractions[i][level + 1 :] / current[i])
                group_ratios[i] = _divide(curves[i][level + 1 :] - group_losses[i], savings).min(initial=np.inf)
            inner_losses = table.block_groups @ group_losses + table.block_layers @ layer_losses
            extra_losses = np.maximum(block_losses - inner_losses, _MIN_BLOCK_LOSS_FRACTION * block_losses)
            block_ratios = _divide(extra_losses, table.block_layers @ costs)
            rank_ratios = _divide(rank_curves - layer_losses[:, None], costs[:, None] - level_costs)
            best_ratio = min(ratios.min(initial=np.inf) for ratios in (group_ratios, block_ratios, rank_ratios))
            if best_ratio == np.inf:
                return path
            if best_ratio in group_ratios:
                levels[group_ratios.argmin()] += 1
            elif best_ratio in block_ratios:
                removed_blocks.append(int(block_ratios.argmin()))
            else:
                index, level = divmod(int(rank_ratios.argmin()), rank_ratios.shape[1])
                rank_levels[index] = level


def reduce_positions(
    graph: ModelGraph, resolution: tuple[int, int] | None, merged_fractions: Mapping[MergeSite, float]
) -> ModelGraph:
    graph = insert_input_resize(graph, resolution) if resolution else graph
    return insert_token_merging(graph, merged_fractions) if merged_fractions else graph


class _CostTable:
    """Each layer's cost as a function of the group widths, its rank and the removed blocks.

    Attributes:
        ranks: (layers, 1 + `RANK_COUNT`). Zero stands for a layer that is not factorized, as at level 0.
        block_layers: (blocks, layers): whether the layer is in the block.
        block_groups: (blocks, groups): whether removing the block removes the group.
    """

    def __init__(
        self,
        graph: ModelGraph,
        cost_model: CostModel,
        groups: Sequence[ChannelGroup],
        factorizable: Sequence[Layer],
        blocks: Sequence[SkippableBlock],
    ) -> None:
        costs, names = _estimate_layer_costs(graph, cost_model)
        self._compute, self._output, self._call = costs[:, :, None]
        # (groups, layers): the fraction of the layer's rows, and of its columns, that the group has.
        self._produces, self._consumes = np.zeros((2, len(groups), len(names)))
        for index, group in enumerate(groups):
            for axis, fractions, layers in ((0, self._produces, group.producers), (1, self._consumes, group.consumers)):
                for layer in (layer for layer in layers if layer.node.name in names):
                    fractions[index, names.index(layer.node.name)] = group.width / layer.shape[axis]
        self._group_layers = np.maximum(self._produces, self._consumes)
        self.block_layers = np.array(
            [np.isin(names, [x.name for x in block.layers]) for block in blocks], bool
        ).reshape(-1, len(names))
        self.block_groups = ~(~self.block_layers @ (self._group_layers > 0).T)
        self.factorizable_indices = [names.index(layer.node.name) for layer in factorizable]
        self.ranks, self._ranks_per_row, self._ranks_per_column = np.zeros((3, len(names), 1 + RANK_COUNT))
        for index, layer in zip(self.factorizable_indices, factorizable, strict=True):
            self.ranks[index, 1:] = list_ranks(layer)
            self._ranks_per_row[index] = self.ranks[index] / layer.shape[0]
            self._ranks_per_column[index] = self.ranks[index] / layer.column_count

    def compute_group_costs(self, layer_terms: np.ndarray) -> np.ndarray:
        """The part of the cost that scales with each group's width, from `compute_terms` at each layer's rank."""
        dense, reduction, expansion, _ = layer_terms
        return self._group_layers @ dense + self._consumes @ reduction + self._produces @ expansion

    def compute_terms(self, fractions: np.ndarray, removed_blocks: Sequence[int]) -> np.ndarray:
        """(4, layers, levels): the costs of the dense layer, of each factor, and those that no width changes."""
        rows, columns = (1 - ((1 - fractions) @ shares)[:, None] for shares in (self._produces, self._consumes))
        is_factorized = self.ranks > 0
        terms = [
            ~is_factorized * rows * (self._compute * columns + self._output),
            self._ranks_per_row * self._compute * columns,
            is_factorized * rows * (self._ranks_per_column * self._compute + self._output),
            self._ranks_per_row * self._output + (1 + is_factorized) * self._call,
        ]
        return np.array(terms) * ~self.block_layers[list(removed_blocks)].any(0)[:, None]


def _divide(losses: np.ndarray, savings: np.ndarray) -> np.ndarray:
    """The loss per cost saved; infinite for a move that saves nothing."""
    return np.divide(losses, savings, out=np.full(losses.shape, np.inf), where=(savings > 0) & ~np.isnan(losses))


def _estimate_layer_costs(graph: ModelGraph, cost_model: CostModel) -> tuple[np.ndarray, list[str]]:
    """For each layer: its compute, output and call costs; and the layers' node names."""
    layers = [layer for layer in find_layers(graph)[0] if layer.kind not in ("embedding", "table")]
    costs = [cost_model.estimate_layer_cost(graph, layer) for layer in layers]
    return np.array(costs or [LayerCost(0, 0, 1)], float).T, [layer.node.name for layer in layers] or [""]
