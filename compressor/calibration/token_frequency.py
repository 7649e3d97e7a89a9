"""Estimates how often each row of an embedding table will be read."""

import torch
from torch import Tensor, nn

from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments
from onnxpress.runtime.data.dataset import Dataset

_WINDOW_RADIUS = 255  # Good-Turing counts are pooled over nearby token IDs, which have similar frequencies.
_MIN_PSEUDO_COUNT = 0.02  # This keeps unseen tokens usable.
# A much smaller table, such as positions, is cheap, so up to half of its weight is spread uniformly.
_UNIFORM_PRIOR_ROWS = 2048


@torch.no_grad()
def estimate_token_weights(graph: ModelGraph, layer: Layer, dataset: Dataset) -> Tensor:
    """The fraction of the table's sensitivity that each row gets.

    An unseen token gets the Good-Turing estimate (Good, 1953) among nearby token IDs, since most vocabularies are
    sorted by frequency. Weights follow the square root of the counts, which hedges against a different corpus.
    """
    lookups = [call for call in layer.calls if call.target is torch.ops.aten.embedding.default]
    counts = torch.zeros(layer.shape[0])
    for inputs in iterate_inputs(dataset, graph):
        values = graph.bind_inputs(inputs)
        position = 0
        for call in lookups:
            graph.run_nodes(values, graph.nodes[position : (position := graph.nodes.index(call))])
            counts += (
                graph.get_value(get_arguments(call)["indices"], values).flatten().bincount(minlength=len(counts)).cpu()
            )
    singleton_rate, unseen_rate = nn.functional.avg_pool1d(
        torch.stack([counts == 1, counts == 0]).float(), 2 * _WINDOW_RADIUS + 1, 1, _WINDOW_RADIUS
    )
    weights = counts.where(counts > 0, (singleton_rate / unseen_rate).clamp(_MIN_PSEUDO_COUNT, 1)).sqrt()
    uniform_fraction = _UNIFORM_PRIOR_ROWS / (2 * _UNIFORM_PRIOR_ROWS + len(weights))
    return (1 - uniform_fraction) * weights / weights.sum() + uniform_fraction / len(weights)
