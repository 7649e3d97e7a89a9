"""Removes the neurons and channels that weight pruning has disconnected."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from onnxpress.compressor.graph.channel_groups import CHANNEL_ALIGNMENT, ChannelGroup, find_channel_groups
from onnxpress.compressor.graph.channel_removal import slice_channels
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.graph.operators import ACTIVATION_FUNCTIONS, POOLS

_CHAIN_OPERATORS = {*ACTIVATION_FUNCTIONS, *POOLS, torch.ops.aten.view.default}


def eliminate_dead_channels(graph: ModelGraph) -> ModelGraph | None:
    """Remove the channels that no weight reads, and those that are constant because they read no input."""
    chains = [group for group in find_channel_groups(graph) if _is_chain(group)]
    pruned, tensors = graph.clone()
    total_count = 0
    # One removal can disconnect channels in the neighbouring layers.
    while count := sum(_remove_dead_channels(pruned, tensors, group) for group in chains):
        total_count += count
    if not total_count:
        return None
    return replace(pruned, notes=(*graph.notes, f"{total_count:,} dead neurons or channels were dropped"))


def _is_chain(group: ChannelGroup) -> bool:
    """Whether the group is one layer followed by activation functions, pools and a flatten, and then one layer."""
    is_sequential = len(group.producers) == len(group.consumers) == 1 and not group.blocking_operator
    return is_sequential and all(node.target in _CHAIN_OPERATORS for node in [*group.nodes][1:])


def _remove_dead_channels(graph: ModelGraph, tensors: dict[str, Any], group: ChannelGroup) -> int:
    (producer,), (consumer,) = group.producers, group.consumers
    producer_weight = tensors[producer.name]
    width = len(producer_weight)
    consumer_weight = tensors[consumer.name].reshape(len(tensors[consumer.name]), width, -1)
    constants = tensors[producer.bias] if producer.bias else producer_weight.new_zeros(width)
    for node in group.nodes:
        if node.target in ACTIVATION_FUNCTIONS:
            constants = graph.evaluate_node(node, {node.all_input_nodes[0]: constants})
    # A constant channel can move into the consumer's bias, unless padding makes it vary by position.
    can_fold = consumer.bias is not None and producer.kind == "linear"
    is_constant = ~producer_weight.flatten(1).any(1) & ((constants == 0) | can_fold)
    dead: Tensor = (is_constant | ~consumer_weight.any(2).any(0)).nonzero()[:, 0]
    alignment = CHANNEL_ALIGNMENT if producer.kind == "conv" and not width % CHANNEL_ALIGNMENT else 1
    dead = dead[: min(len(dead) // alignment * alignment, width - alignment)]
    if not len(dead):
        return 0
    if consumer.bias and can_fold:
        tensors[consumer.bias] = tensors[consumer.bias] + consumer_weight[:, dead].sum(2) @ constants[dead]
    slice_channels(graph, tensors, {group: torch.ones(width).index_fill_(0, dead, 0).nonzero()[:, 0]})
    return len(dead)
