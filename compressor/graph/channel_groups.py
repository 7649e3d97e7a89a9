"""The channel dependency analysis of a graph: which layers and tensors must lose the same channels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import fx

from onnxpress.compressor.graph.layers import Layer, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments
from onnxpress.compressor.graph.operators import ACTIVATION_FUNCTIONS, BATCH_NORM, POOLS, multi_head_attention

aten = torch.ops.aten
CHANNEL_ALIGNMENT = 16  # Layers of other widths miss onnxruntime's fast kernels.
_GRAPH_OUTPUT = "the output"
_OPERATOR_DESCRIPTIONS = {"add": "a sum of fixed width", "mul": "a product of fixed width"}

TensorAxis = tuple[str, int]
"""A stored tensor's name, and one of its axes."""


@dataclass(eq=False)
class ChannelGroup:
    """Coupled channels, which are kept or removed together.

    Attributes:
        producers: The layers that have a row for each channel.
        consumers: The layers that have columns for each channel.
        nodes: The values that hold the channels, each with the size of its whole channel axis.
        offsets: The index of the first channel in each tensor that has an entry for each. It is zero unless the
            channels have been concatenated after others.
        unit_size: The channel count of one attention head, or 1.
        flattened_size: The positions per channel, if the consumers read a flattened feature map; otherwise 1.
        blocking_operator: What prevents a change of width, if anything does.
    """

    width: int
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Layer] = field(default_factory=list)
    nodes: dict[fx.Node, int] = field(default_factory=dict)
    offsets: dict[TensorAxis, int] = field(default_factory=dict)
    unit_size: int = 1
    flattened_size: int = 1
    blocking_operator: str = ""

    def block(self, cause: str) -> None:
        self.blocking_operator = self.blocking_operator or cause

    def absorb(self, other: ChannelGroup) -> None:
        if self.nodes.keys() & other.nodes.keys():  # Some value would hold the channels twice.
            self.block("cat")
        self.producers += other.producers
        self.consumers += other.consumers
        self.nodes |= other.nodes
        self.offsets |= other.offsets
        self.unit_size = max(self.unit_size, other.unit_size)
        self.block(other.blocking_operator)


def find_channel_groups(graph: ModelGraph) -> list[ChannelGroup]:
    """The groups of the output channels of all linear layers and ungrouped convolutions, in execution order."""
    tracker = _ChannelTracker(graph)
    for node in [*graph.nodes, graph.fx_graph.output_node()]:
        tracker.visit(node)
    groups = dict.fromkeys(group for groups in tracker.groups.values() for group in groups)
    return [group for group in groups if any(layer.groups == 1 for layer in group.producers)]


def select_prunable_groups(groups: Iterable[ChannelGroup]) -> tuple[list[ChannelGroup], dict[str, list[str]]]:
    """The groups that structured pruning can narrow, and for each blocking operator the layers that it affects."""
    prunable = []
    blocked_layers: dict[str, list[str]] = {}
    for group in groups:
        # Saliency needs each consumer column to belong to one channel and kernel offset.
        blocker = "view" if group.flattened_size > 1 else group.blocking_operator
        if blocker and blocker != _GRAPH_OUTPUT:
            blocked_layers.setdefault(blocker, []).extend(layer.name for layer in group.producers)
        if not blocker and group.consumers and group.width >= 2 * max(group.unit_size, CHANNEL_ALIGNMENT):
            prunable.append(group)
    return prunable, blocked_layers


class _ChannelTracker:
    """Follows channels through a graph. `groups` has those of each value, in their order along its channel axis."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self._layers = {
            layer.node: layer
            for layer in find_layers(graph)[0]
            if layer.kind in ("linear", "conv") and layer.has_input_hessian and layer.has_sliceable_bias
        }
        self._shapes = dict(graph.shapes)
        self._axes: dict[fx.Node, int] = {}
        self.groups: dict[fx.Node, list[ChannelGroup]] = {}

    def visit(self, node: fx.Node) -> None:
        layer, sources = self._layers.get(node), [x for x in node.all_input_nodes if x in self.groups]
        if layer and layer.groups == 1:
            self._visit_dense_layer(layer)
        elif not sources or (node.target is aten.sym_size.int and node.args[1] != self._axes[sources[0]]):
            return
        elif not (self._follow_concatenation(node, sources) or self._follow_channelwise(node, sources)):
            name = getattr(node.target, "__name__", _GRAPH_OUTPUT).split(".")[0]
            for group in (group for source in sources for group in self.groups[source]):
                group.block("a grouped convolution" if layer else _OPERATOR_DESCRIPTIONS.get(name, name))

    def _visit_dense_layer(self, layer: Layer) -> None:
        axis = layer.channel_axis % len(self._shapes[layer.node])
        if self._axes.get(layer.input_node) == axis:
            for group in self._add_tensor_axes(layer.input_node, [(layer.name, 1)]):
                group.consumers.append(layer)
        else:
            for group in self.groups.get(layer.input_node, ()):
                group.block("a layer along another axis")
        self._record(layer.node, axis, [ChannelGroup(layer.shape[0], [layer])])
        self._add_tensor_axes(layer.node, [(name, 0) for name in (layer.name, layer.bias) if name])

    def _follow_concatenation(self, node: fx.Node, sources: list[fx.Node]) -> bool:
        if node.target is not aten.cat.default or node not in self._shapes:
            return False
        parts, axis = get_arguments(node)["tensors"], get_arguments(node)["dim"] % len(self._shapes[node])
        if any(self._axes[source] != axis for source in sources) or any(part not in self._shapes for part in parts):
            return False
        groups = [
            group
            for part in parts
            for group in self.groups.get(part) or [ChannelGroup(self._shapes[part][axis], blocking_operator="cat")]
        ]
        if len(set(groups)) < len(groups) or any(group.flattened_size > 1 for group in groups):
            return False
        self._record(node, axis, groups)
        return True

    def _follow_channelwise(self, node: fx.Node, sources: list[fx.Node]) -> bool:
        """If `node` keeps the channels of `sources` apart and in order, merge their groups and extend them to it."""
        if node.target is BATCH_NORM:  # It returns a tuple.
            self._shapes[node] = self._shapes[sources[0]]
        axis = self._axes[sources[0]]
        layouts = {(self._axes[x], *((g.width, g.flattened_size) for g in self.groups[x])) for x in sources}
        if len(layouts) > 1 or node not in self._shapes or not 0 < axis < len(self._shapes[sources[0]]):
            return False
        if (tensor_axes := self._find_sliced_tensors(node, sources, axis)) is None:
            return False
        for source in sources[1:]:
            for index in range(len(self.groups[source])):
                self._merge(self.groups[sources[0]][index], self.groups[source][index])
        shape, groups = self._shapes[node], self.groups[sources[0]]
        if node.target is aten.permute.default:
            axis = [x % len(shape) for x in get_arguments(node)["dims"]].index(axis)
        self._record(node, min(axis, len(shape) - 1), list(groups))
        for group in self._add_tensor_axes(node, tensor_axes):
            group.producers += [self._layers[node]] if node in self._layers else []
            if node.target is multi_head_attention:
                group.unit_size = max(group.unit_size, cast(int, node.args[4]))
            if node.target is aten.view.default:
                group.flattened_size = max(group.flattened_size, shape[1] // self._shapes[sources[0]][1])
        return True

    def _find_sliced_tensors(self, node: fx.Node, sources: list[fx.Node], axis: int) -> list[TensorAxis] | None:
        """The stored operands that have an entry for each channel. None unless `node` can take fewer channels."""
        before = self._shapes[sources[0]]
        if layer := self._layers.get(node):
            is_depthwise = axis == 1 and layer.groups == layer.shape[0] == before[1]
            return [(name, 0) for name in (layer.name, layer.bias) if name] if is_depthwise else None
        if node.target in (BATCH_NORM, aten.layer_norm.default):
            is_last_axis = axis == len(before) - 1 and node.args[1] == [before[axis]]
            vectors = node.all_input_nodes[1:]
            is_sliceable = (axis == 1 if node.target is BATCH_NORM else is_last_axis) and all(
                map(_is_private_tensor, vectors)
            )
            return [(str(x.target), 0) for x in vectors] if is_sliceable else None
        if node.target in ACTIVATION_FUNCTIONS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return self._find_broadcast_tensors(node, sources, axis)
        return [] if self._keeps_channels(node, sources, axis) else None

    def _keeps_channels(self, node: fx.Node, sources: list[fx.Node], axis: int) -> bool:
        """For an operator without stored operands."""
        before, after = self._shapes[sources[0]], self._shapes[node]
        if node.target is multi_head_attention:
            return set(node.args[:3]) == set(sources) and len(self.groups[sources[0]]) == 1
        if node.target in POOLS:
            return axis == 1 and str(node.target).endswith(f"{len(before) - 2}d.default")
        if node.target is aten.mean.dim:
            return axis == 1 and all(dim % len(before) > 1 for dim in get_arguments(node)["dim"] or [0])
        if node.target is aten.view.default:
            return axis == 1 and after == (before[0], before[1:].numel())
        return node.target is aten.permute.default or sources[0].target is BATCH_NORM

    def _find_broadcast_tensors(self, node: fx.Node, sources: list[fx.Node], axis: int) -> list[TensorAxis] | None:
        after, tensor_axes = self._shapes[node], []
        if any(len(self._shapes[x]) != len(after) or self._shapes[x][axis] != after[axis] for x in sources):
            return None
        for operand in (x for x in node.all_input_nodes if x not in sources):
            is_stored = operand.op == "get_attr"
            shape = self._graph.tensors[str(operand.target)].shape if is_stored else self._shapes.get(operand)
            if shape is None:
                return None
            if (own_axis := axis - len(after) + len(shape)) >= 0 and shape[own_axis] > 1:
                if not _is_private_tensor(operand):
                    return None
                tensor_axes.append((str(operand.target), own_axis))
        return tensor_axes

    def _record(self, node: fx.Node, axis: int, groups: list[ChannelGroup]) -> None:
        self._axes[node], self.groups[node] = axis, groups
        for group in groups:
            group.nodes[node] = self._shapes[node][axis]

    def _add_tensor_axes(self, node: fx.Node, tensor_axes: list[TensorAxis]) -> list[ChannelGroup]:
        """Record that `tensor_axes` run along the channels of `node`, and return its groups."""
        offset = 0
        for group in self.groups[node]:
            group.offsets |= dict.fromkeys(tensor_axes, offset)
            offset += group.width
        return self.groups[node]

    def _merge(self, group: ChannelGroup, other: ChannelGroup) -> None:
        if other is not group:
            group.absorb(other)
            for node in other.nodes:
                self.groups[node] = [group if x is other else x for x in self.groups[node]]


def _is_private_tensor(node: fx.Node) -> bool:
    return node.op == "get_attr" and len(node.users) == 1
