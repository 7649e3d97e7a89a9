"""Removes channels of `ChannelGroup`s from the tensors and operators of a graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onnxpress.compressor.graph.channel_groups import ChannelGroup, TensorAxis
from onnxpress.compressor.graph.layers import CONVOLUTIONS
from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments

aten = torch.ops.aten
KeptChannels = Mapping[ChannelGroup, Tensor]
"""For each group to narrow, the indices of the channels that remain."""


def prune_channels(graph: ModelGraph, kept_channels: KeptChannels) -> ModelGraph:
    """A copy of `graph` with only `kept_channels`. The groups may come from a graph that had more blocks."""
    pruned, tensors = graph.clone()
    slice_channels(pruned, tensors, kept_channels)
    return pruned.eliminate_dead_code()


def slice_channels(graph: ModelGraph, tensors: dict[str, Any], kept_channels: KeptChannels) -> None:
    """Keep only `kept_channels`, by mutating a cloned `graph` and its `tensors`."""
    for (name, axis), indices in list_kept_indices(tensors, kept_channels).items():
        tensors[name] = tensors[name].index_select(axis, indices.to(tensors[name].device))
    widths: dict[str, int] = {}
    for group, channels in kept_channels.items():
        for node, width in group.nodes.items():
            scale = group.flattened_size if node.target is aten.view.default else 1
            widths[node.name] = widths.get(node.name, width) - scale * (group.width - len(channels))
    for node, width in ((graph.nodes_by_name[name], x) for name, x in widths.items() if name in graph.nodes_by_name):
        if node.target in (aten.view.default, aten.layer_norm.default):
            node.update_arg(1, [-1, width] if node.target is aten.view.default else [width])
        elif node.target in CONVOLUTIONS and get_arguments(node)["groups"] > 1:
            node.args, node.kwargs = tuple((get_arguments(node) | {"groups": width}).values()), {}


def list_kept_indices(tensors: Mapping[str, Any], kept_channels: KeptChannels) -> dict[TensorAxis, Tensor]:
    """The entries that remain along each axis of `tensors` that loses some."""
    masks: dict[TensorAxis, Tensor] = {}
    for group, channels in kept_channels.items():
        for (name, axis), offset in group.offsets.items():
            if name in tensors:
                mask = masks.setdefault((name, axis), torch.ones(tensors[name].shape[axis], dtype=torch.bool))
                by_channel = mask.view(-1, group.flattened_size if axis else 1)[offset : offset + group.width]
                by_channel.fill_(False).index_fill_(0, channels, True)
    return {key: mask.nonzero()[:, 0] for key, mask in masks.items()}
