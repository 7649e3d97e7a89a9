"""Ranks the channels of a group for pruning, given that their consumers compensate for each removal.

This is the Optimal Brain Surgeon (Hassibi and Stork, 1993) for whole channels, with a Kronecker-factored Fisher matrix
(K-FAC): each consumer's input Hessian and the covariance of its output gradients.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.column_blocks import MAX_DENSE_WIDTH
from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.gradients import FisherProbe, backpropagate
from onnxpress.compressor.calibration.hessian import HessianAccumulator, count_patches_per_batch, sample_patches
from onnxpress.compressor.data.batching import split_batches
from onnxpress.compressor.graph.channel_groups import CHANNEL_ALIGNMENT, ChannelGroup
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph, Values

# A ranking needs only a rough Hessian, and a bounded number of candidate widths.
_PATCHES_PER_COLUMN, _MAX_WIDTH_COUNT = 6, 32
# This part of each position's and output channel's weight is uniform; the rest follows its gradient.
_UNIFORM_FRACTION = 0.3


@dataclass(frozen=True)
class ChannelRanking:
    """A group's channels, most salient first.

    Attributes:
        widths: The candidate widths, descending from the full width.
        losses: The loss at each width, in units that are comparable within this group only.
    """

    order: Tensor
    widths: list[int]
    losses: list[float]

    def get_kept_channels(self, level: int) -> Tensor:
        return self.order[: self.widths[level]].sort().values


class KroneckerFactors:
    """The two K-FAC factors of one layer."""

    def __init__(self, layer: Layer, weight: Tensor) -> None:
        self.layer = layer
        self.matrix = layer.to_matrix(weight)[0]
        self._inputs = HessianAccumulator(is_centered=bool(layer.adjustable_bias))
        self._gradients = HessianAccumulator(is_centered=False)

    def observe(self, x: Tensor, gradient: Tensor, patch_count: int, generator: torch.Generator) -> None:
        # Gradients are normalized per sample, or the few low-confidence samples would dominate.
        norms = gradient.flatten(1).norm(dim=1).clamp(min=1e-30).view(-1, *[1] * (gradient.ndim - 1))
        patches, gradients = sample_patches(self.layer, x, gradient / norms, patch_count, generator)
        energies = gradients[0].square().sum(1)
        weights = (energies / energies.mean().clamp(min=1e-30)).mul_(1 - _UNIFORM_FRACTION).add_(_UNIFORM_FRACTION)
        self._inputs.add(patches, weights)
        self._gradients.add(gradients)

    @cached_property
    def factorization(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean patch, the inverse input Hessian, and the Cholesky factor of the gradient covariance."""
        if not self._inputs.sample_count:  # No gradient reaches the layer: rank its channels by weight magnitude.
            row_count, column_count = self.matrix.shape
            make_identity = partial(torch.eye, device=self.matrix.device)
            return self.matrix.new_zeros(column_count), make_identity(column_count), make_identity(row_count)
        (hessian,), (covariance,) = self._inputs.pop_hessian(), self._gradients.pop_hessian()
        diagonal = hessian.diagonal()
        diagonal += (diagonal + (1e-3 * float(diagonal.mean()) or 1.0)) * self._inputs.choose_damping()
        covariance.diagonal().add_(_UNIFORM_FRACTION * float(covariance.diagonal().mean()) or 1.0)
        inverse_hessian = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
        return self._inputs.mean.value.flatten(), inverse_hessian, torch.linalg.cholesky(covariance)


def has_dense_factors(layer: Layer) -> bool:
    """Whether both K-FAC factors are small enough to invert. A wider layer's input channels are not pruned."""
    return max(layer.column_count, layer.shape[0]) <= MAX_DENSE_WIDTH


def collect_kronecker_factors(
    graph: ModelGraph, layers: Iterable[Layer], calibration: CalibrationContext, probe: FisherProbe
) -> dict[str, KroneckerFactors]:
    """The factors of `layers`, by name."""
    generator = calibration.create_generator()
    batches = split_batches(calibration.dataset, graph)
    factors = {x.node: KroneckerFactors(x, graph.tensors[x.name]) for x in layers}

    def observe(node: fx.Node, values: Values, gradient: Tensor) -> None:
        layer = factors[node].layer
        patch_count = count_patches_per_batch(layer, _PATCHES_PER_COLUMN, len(batches))
        factors[node].observe(values[layer.input_node], gradient, patch_count, generator)

    for completed, indices in enumerate(batches if factors else ()):
        calibration.progress("Measuring channel saliency", completed, len(batches))
        backpropagate(graph, calibration.dataset.read(indices).inputs, factors, probe, observe)
    return {layer_factors.layer.name: layer_factors for layer_factors in factors.values()}


def rank_channels(graph: ModelGraph, group: ChannelGroup, consumers: Sequence[KroneckerFactors]) -> ChannelRanking:
    """Greedily remove the cheapest channels."""
    step = math.lcm(group.unit_size, CHANNEL_ALIGNMENT)
    step *= math.ceil(group.width / (step * _MAX_WIDTH_COUNT))
    widths = [group.width, *range((group.width - 1) // step * step, 0, -step)]
    solvers = [_ObsSolver(consumer, group) for consumer in consumers]
    remaining = torch.arange(group.width // group.unit_size, device=graph.device)
    removal_order = list[Tensor]()
    losses = [0.0]
    for width in widths[1:]:
        ascending = remaining[sum(solver.compute_costs(remaining) for solver in solvers).argsort(stable=True)]  # type: ignore[union-attr]
        removed, remaining = ascending.tensor_split([len(remaining) - width // group.unit_size])
        losses.append(losses[-1] + sum(solver.remove_units(removed) for solver in solvers))
        removal_order.insert(0, removed.flip(0))
    order = (
        torch.cat([remaining, *removal_order]).cpu()[:, None] * group.unit_size + torch.arange(group.unit_size)
    ).flatten()
    return ChannelRanking(order, widths, losses)


def compensate_removal(graph: ModelGraph, factors: KroneckerFactors, kept_channels: Tensor) -> dict[str, Tensor]:
    """The consumer's tensors once it reads only `kept_channels`. They keep their shapes, with zeros for the others."""
    layer, (mean, inverse_hessian, _) = factors.layer, factors.factorization
    is_removed = torch.ones(layer.shape[1], dtype=torch.bool).index_fill_(0, kept_channels, False)
    is_removed = is_removed.repeat(layer.tap_count).to(graph.device)
    rows = inverse_hessian[is_removed]
    change = factors.matrix[:, is_removed] @ torch.linalg.solve(rows[:, is_removed], rows)
    tensors = {layer.name: layer.from_matrix((factors.matrix - change)[None])}
    if bias := layer.adjustable_bias:
        tensors[bias] = graph.tensors[bias] + change @ mean
    return tensors


class _ObsSolver:
    """One consumer's weights under Optimal Brain Surgeon updates, as units are removed."""

    def __init__(self, factors: KroneckerFactors, group: ChannelGroup) -> None:
        layer, (_, inverse_hessian, gradient_cholesky) = factors.layer, factors.factorization
        self._inverse_hessian, self._weighted = inverse_hessian.clone(), gradient_cholesky.T @ factors.matrix
        columns = torch.arange(len(inverse_hessian), device=inverse_hessian.device)
        columns = columns.view(layer.tap_count, -1).narrow(1, group.offsets[layer.name, 1], group.width)
        self._columns = columns.unflatten(1, (-1, group.unit_size)).transpose(0, 1).flatten(1)

    def compute_costs(self, units: Tensor) -> Tensor:
        columns = self._columns[units]
        weights = self._weighted.T[columns]
        blocks = self._inverse_hessian[columns[:, :, None], columns[:, None]]
        return torch.linalg.solve(blocks, weights @ weights.mT).diagonal(dim1=1, dim2=2).sum(1)

    def remove_units(self, units: Tensor) -> float:
        columns = self._columns[units].flatten()
        rows, weights = self._inverse_hessian[columns], self._weighted[:, columns]
        block = rows[:, columns]
        updates = torch.linalg.solve(block, rows)
        self._weighted.addmm_(weights, updates, alpha=-1)
        self._inverse_hessian.addmm_(rows.T, updates, alpha=-1)
        return max(float(torch.linalg.solve(block, weights.T @ weights).trace()), 0.0)
