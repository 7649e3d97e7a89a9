"""Low-rank factors: a convolution computes fewer channels, and a pointwise one expands them.

The subspace that is kept has the least error under the layer's K-FAC factors.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.gradients import FisherProbe, backpropagate
from onnxpress.compressor.data.batching import split_batches
from onnxpress.compressor.graph.channel_groups import CHANNEL_ALIGNMENT
from onnxpress.compressor.graph.layers import Layer, count_macs, find_layers, find_output_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, Values, get_arguments
from onnxpress.compressor.pruning.channel_saliency import KroneckerFactors, has_dense_factors
from onnxpress.runtime.data.dataset import Dataset

EXPANSION_SUFFIX = "_expansion"  # Of the names of the second factor's tensors.
RANK_COUNT = 12  # The candidate ranks of each layer.
_MIN_MAC_FRACTION = 0.1  # If the factorizable layers have less of the graph's work, they are not worth measuring.
_TRIAL_MAC_FRACTION = 0.75  # Of the factorizable layers' work, in the trial that scales their losses.
_BATCH_COUNT = 64  # Each batch counts equally, or the few low-confidence samples would dominate.
_MIN_RELATIVE_EIGENVALUE = 1e-6


class OutputBasis(NamedTuple):
    """A layer's outputs y are about ``synthesis[:, :r] @ analysis[:r] @ (y - mean) + mean`` at rank r."""

    mean: Tensor
    analysis: Tensor
    synthesis: Tensor

    @classmethod
    def fit(cls, graph: ModelGraph, factors: KroneckerFactors) -> OutputBasis:
        """Each side takes the fourth root of the eigenvalues, which minimizes the loss of int8 values between them."""
        (mean_patch, inverse_hessian, gradient_cholesky), bias = factors.factorization, factors.layer.bias
        weighted = gradient_cholesky.T @ factors.matrix
        eigenvalues, eigenvectors = torch.linalg.eigh(weighted @ torch.linalg.solve(inverse_hessian, weighted.T))
        roots = (eigenvalues / eigenvalues[-1]).nan_to_num(1.0).clamp(min=_MIN_RELATIVE_EIGENVALUE).flip(0) ** 0.25
        eigenvectors, cholesky = eigenvectors.flip(1), gradient_cholesky / gradient_cholesky.diagonal().mean()
        return cls(
            factors.matrix @ mean_patch + (graph.tensors[bias] if bias else 0.0),
            (cholesky @ eigenvectors / roots).T,
            torch.linalg.solve_triangular(cholesky.T, eigenvectors * roots, upper=True),
        )

    @classmethod
    def make_identity(cls, weight: Tensor) -> OutputBasis:
        """A basis whose factors are valid only for timing."""
        identity = torch.eye(len(weight), device=weight.device)
        return cls(weight.new_zeros(len(weight)), identity, identity)


def find_factorizable_layers(graph: ModelGraph) -> list[Layer]:
    """The dense convolutions that some rank makes cheaper. An output layer keeps the outputs that the data lacks."""
    all_layers = find_layers(graph)[0]
    output_layers = find_output_layers(graph, all_layers)
    layers = [
        layer
        for layer in all_layers
        if (layer.kind, layer.groups) == ("conv", 1)
        and layer.has_input_hessian
        and layer.has_sliceable_bias
        and layer.bias == layer.adjustable_bias
        and not (layer.is_pruned or layer in output_layers)
        and has_dense_factors(layer)
        and _compute_break_even_rank(layer) > CHANNEL_ALIGNMENT
    ]
    return layers if sum(layer.count_macs(graph) for layer in layers) >= _MIN_MAC_FRACTION * count_macs(graph) else []


def list_ranks(layer: Layer) -> np.ndarray:
    """`RANK_COUNT` aligned ranks, descending from the largest that saves work. A narrow layer repeats some."""
    max_step_count = math.ceil(_compute_break_even_rank(layer) / CHANNEL_ALIGNMENT) - 1
    return CHANNEL_ALIGNMENT * np.ceil(max_step_count * np.arange(RANK_COUNT, 0, -1) / RANK_COUNT).astype(int)


def estimate_rank_losses(
    graph: ModelGraph, bases: Mapping[Layer, OutputBasis], dataset: Dataset, probe: FisherProbe
) -> np.ndarray:
    """(layers, `RANK_COUNT`): the second-order loss at each of `list_ranks`, up to a factor common to all layers.

    Errors are projected onto the gradients sample by sample, since they add up over the positions before a pool.
    """
    layers = {layer.node: (index, layer) for index, layer in enumerate(bases)}
    total_losses, batch_losses = np.zeros((2, len(bases), RANK_COUNT))

    def observe(node: fx.Node, values: Values, gradient: Tensor) -> None:
        index, layer = layers[node]
        (mean, analysis, synthesis), ranks = bases[layer], list_ranks(layer)
        outputs, gradients = values[node].flatten(2).mT - mean, gradient.flatten(2).mT
        components = ((outputs @ analysis[: ranks[0]].T) * (gradients @ synthesis[:, : ranks[0]])).sum(1)
        errors = (outputs * gradients).sum((1, 2))[:, None] - components.cumsum(1)[:, (ranks - 1).tolist()]
        batch_losses[index] = errors.double().square().sum(0).numpy(force=True)

    for indices in split_batches(dataset, graph, max(dataset.sample_count // _BATCH_COUNT, 1)):
        backpropagate(graph, dataset.read(indices).inputs, layers, probe, observe)
        total_losses += batch_losses / (batch_losses[:, RANK_COUNT // 2].sum() or 1.0)
    return np.maximum.accumulate(total_losses, 1)


def select_trial_levels(graph: ModelGraph, layers: list[Layer], losses: np.ndarray) -> dict[Layer, int]:
    """Indices into `list_ranks` that save a typical part of the work, at equal marginal `losses`."""
    macs = np.array([layer.count_macs(graph) for layer in layers])
    savings = macs[:, None] * np.array([1 - list_ranks(x) / _compute_break_even_rank(x) for x in layers])
    for loss_per_mac in np.unique(losses / savings):
        net_losses = losses - loss_per_mac * savings
        levels, is_factorized = net_losses.argmin(1), net_losses.min(1) <= 0
        if savings[range(len(layers)), levels] @ is_factorized >= (1 - _TRIAL_MAC_FRACTION) * macs.sum():
            break
    return {layer: int(levels[index]) for index, layer in enumerate(layers) if is_factorized[index]}


def factorize_layers(graph: ModelGraph, ranks: Mapping[Layer, int], bases: Mapping[Layer, OutputBasis]) -> ModelGraph:
    """A copy of `graph` in which each layer of `ranks` is two convolutions. The second has the layer's node name."""
    edited, tensors = graph.clone()
    generator = torch.Generator().manual_seed(0)
    for layer, rank in ranks.items():
        (mean, analysis, synthesis), weight = bases[layer], tensors[layer.name]
        # A random rotation gives all channels one range, as their shared int8 scale needs.
        rotation = torch.linalg.qr(torch.randn(rank, rank, generator=generator)).Q.to(weight.device)
        reduction, expansion = rotation @ analysis[:rank], synthesis[:, :rank] @ rotation.T
        factors = {
            layer.name: torch.tensordot(reduction, weight, 1),
            layer.name + EXPANSION_SUFFIX: expansion.view(*expansion.shape, *[1] * (weight.ndim - 2)),
        }
        if layer.bias:
            factors |= {layer.bias: reduction @ (tensors[layer.bias] - mean), layer.bias + EXPANSION_SUFFIX: mean}
        tensors |= {name: graph.move_to_device(tensor) for name, tensor in factors.items()}
        node = edited.nodes_by_name[layer.node.name]
        with edited.fx_graph.inserting_before(node):
            reduced = edited.fx_graph.create_node(
                "call_function", node.target, tuple(get_arguments(node).values()), name=f"{node.name}_reduction"
            )
            parameters = [edited.fx_graph.get_attr(name) for name in factors if name not in graph.tensors]
        node.args, node.kwargs = (reduced, *parameters), {}
    return edited.eliminate_dead_code()


def _compute_break_even_rank(layer: Layer) -> float:
    return layer.weight_count / (layer.shape[0] + layer.column_count)
