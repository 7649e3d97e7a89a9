"""Subtracts the mean row from embedding tables, so that quantization spends no bits on it."""

import math
import operator
from functools import partial

import torch

from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph

_MIN_SAVED_BITS = 256  # Per column, whose stored mean takes 32 bits.


def center_embeddings(graph: ModelGraph) -> ModelGraph | None:
    """Store each table's mean row separately, and add it after the lookup, where that saves bits."""
    means = {}
    for layer in find_layers(graph)[0]:
        if layer.is_embedding_only and not layer.is_pruned:
            table = graph.tensors[layer.name]
            mean = table.mean(0)
            mean_energy_fraction = float(mean.square().mean() / table.square().mean().clamp(min=1e-30))
            if -len(table) * math.log2(max(1 - mean_energy_fraction, 1e-6)) / 2 > _MIN_SAVED_BITS:
                means[layer] = mean
    if not means:
        return None

    edited, tensors = graph.clone()
    for layer, mean in means.items():
        tensors[layer.name], tensors[name := f"{layer.name}_centre"] = tensors[layer.name] - mean, mean
        with edited.fx_graph.inserting_before(edited.nodes_by_name[layer.node.name]):
            center = edited.fx_graph.get_attr(name)
        for call in (edited.nodes_by_name[call.name] for call in layer.calls):
            with edited.fx_graph.inserting_after(call):
                restored = edited.fx_graph.call_function(torch.ops.aten.add.Tensor, (call, center))
            call.replace_all_uses_with(restored, partial(operator.is_not, restored))
    return edited.eliminate_dead_code()
