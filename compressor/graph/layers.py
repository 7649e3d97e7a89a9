"""The compressible layers, each viewed as one matrix product per group: ``outputs = patches @ matrix.T``."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, fx

from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments

aten = torch.ops.aten
CONVOLUTIONS = tuple(
    overload for op in (aten.conv1d, aten.conv2d, aten.conv3d) for overload in (op.default, op.padding)
)
TRANSPOSED_CONVOLUTIONS = (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
LayerKind = Literal["linear", "conv", "conv_transpose", "embedding", "recurrent", "table"]
"""A table is any other learned matrix, such as positions that are added, or an operand of `einsum`."""
LAYER_KINDS: dict[object, LayerKind] = {
    aten.linear.default: "linear",
    aten.embedding.default: "embedding",
    **dict.fromkeys(CONVOLUTIONS, "conv"),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, "conv_transpose"),
}
_RECURRENT_OPERATORS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
GATE_META_KEY = "gate"
"""Marks, in a node's `meta`, the layer that feeds a highway gate."""
# Any model has a few zeros by chance. More than this fraction of a model or layer indicates pruning.
_MIN_MODEL_SPARSITY, _MIN_LAYER_SPARSITY = 0.005, 0.05
_MIN_TABLE_SIZE = 1024  # A smaller one, such as a class token, takes less than its decoder would save.


@dataclass(frozen=True)
class Layer:
    """One weight and the calls that apply it.

    Attributes:
        name: The weight's qualified name.
        bias: The bias's name, if the layer has a bias that no other node reads.
        calls: More than one if the weight is tied or the layer is reused.
        is_pruned: Whether its zeros must stay zero.
    """

    name: str
    kind: LayerKind
    shape: tuple[int, ...]
    groups: int
    bias: str | None
    calls: tuple[fx.Node, ...]
    is_pruned: bool = False

    @property
    def node(self) -> fx.Node:
        return self.calls[0]

    @property
    def input_node(self) -> fx.Node:
        """The input of the first call."""
        return get_arguments(self.node)["indices" if self.kind == "embedding" else "input"]

    @property
    def adjustable_bias(self) -> str | None:
        """The bias's name, if calibration may change it. A highway gate's bias must stay exact."""
        return None if self.node.meta.get(GATE_META_KEY) else self.bias

    @property
    def has_sliceable_bias(self) -> bool:
        """Whether the layer has no bias or its own, as opposed to a shared or computed one."""
        return self.bias is not None or get_arguments(self.node)["bias"] is None

    @property
    def weight_count(self) -> int:
        return math.prod(self.shape)

    @property
    def column_count(self) -> int:
        """The fan-in: the columns of `to_matrix`."""
        return self.weight_count // (self.shape[1] * self.groups if self.scale_axis else self.shape[0])

    @property
    def tap_count(self) -> int:
        """The number of weights in one kernel of a convolution."""
        return math.prod(self.shape[2:])

    @property
    def scale_axis(self) -> int:
        """The weight axis with one scale per entry: output channels, or an embedding's tokens."""
        return 1 if self.kind == "conv_transpose" else 0

    @property
    def channel_axis(self) -> int:
        """The channel axis of the layer's output."""
        return -1 if self.kind in ("linear", "embedding") else 1

    @property
    def has_input_hessian(self) -> bool:
        """Whether the layer has one call with observable inputs, whose Hessian determines its output error."""
        return self.kind != "embedding" and self.is_matrix_product and len(self.calls) == 1

    @property
    def is_matrix_product(self) -> bool:
        """If false, its sensitivity comes from the gradient of the weight itself."""
        return self.kind not in ("recurrent", "table")

    @property
    def is_embedding_only(self) -> bool:
        """Whether only embedding lookups read the weight."""
        return self.kind == "embedding" and all(call.target is aten.embedding.default for call in self.calls)

    @property
    def has_linear_call(self) -> bool:
        """True also for an embedding that is tied to an output head."""
        return any(call.target is aten.linear.default for call in self.calls)

    def count_macs(self, graph: ModelGraph) -> float:
        """Multiply-accumulate operations (MACs) per sample."""
        if self.kind in ("embedding", "table"):
            return 0.0
        if self.kind == "recurrent":
            return graph.count_elements(self.input_node) * self.weight_count / graph.shapes[self.input_node][-1]
        if self.kind == "conv_transpose":
            return graph.count_elements(self.input_node) * self.weight_count / self.shape[0]
        return sum(graph.count_elements(call) for call in self.calls) * self.weight_count / self.shape[0]

    def compute_mask(self, weight: Tensor) -> Tensor | None:
        """True at the nonzero weights, or None if the layer is not pruned."""
        return weight != 0 if self.is_pruned else None

    def to_matrix(self, weight: Tensor) -> Tensor:
        """`weight` as (groups, rows, columns). Rows are output channels; columns are kernel offsets, then inputs."""
        blocks = weight.reshape(self.groups, self.shape[0] // self.groups, self.shape[1], -1)
        return blocks.permute(self._axis_order).flatten(2)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """The inverse of `to_matrix`."""
        blocks = matrix.unflatten(2, (self.tap_count, -1))
        return blocks.permute([self._axis_order.index(axis) for axis in range(4)]).reshape(self.shape).contiguous()

    @property
    def _axis_order(self) -> tuple[int, ...]:
        return (0, 2, 3, 1) if self.kind == "conv_transpose" else (0, 1, 3, 2)

    def flatten_positions(self, y: Tensor) -> Tensor:
        """An input or output of the layer as (positions, channels)."""
        return y.movedim(self.channel_axis, -1).reshape(-1, y.shape[self.channel_axis])

    def gather_outputs(self, y: Tensor, position_indices: Tensor) -> Tensor:
        """The output `y` at `position_indices`, as (groups, positions, rows)."""
        return (
            self.flatten_positions(y)
            .index_select(0, position_indices)
            .view(len(position_indices), self.groups, -1)
            .transpose(0, 1)
        )

    def extract_patches(self, x: Tensor, y_shape: torch.Size, position_indices: Tensor) -> Tensor:
        """im2col of the input `x` for the output's `position_indices`, as (groups, positions, columns)."""
        flat = self.flatten_positions(x)
        if self.kind == "linear":
            return flat.index_select(0, position_indices)[None]
        sample, *coordinates = torch.unravel_index(position_indices, (y_shape[0], *y_shape[2:]))
        index = sample[:, None]
        is_inside = torch.ones_like(sample, dtype=torch.bool)[:, None]
        for axis, coordinate in enumerate(coordinates):
            source, is_source_inside = self._compute_input_coordinates(coordinate, axis, x.shape[2 + axis])
            index = (index[:, :, None] * x.shape[2 + axis] + source[:, None]).flatten(1)
            is_inside = (is_inside[:, :, None] & is_source_inside[:, None]).flatten(1)
        patches = flat.index_select(0, (index * is_inside).flatten())
        patches.index_fill_(0, (~is_inside).flatten().nonzero()[:, 0], 0.0)
        return patches.view(*index.shape, self.groups, -1).permute(2, 0, 1, 3).flatten(2)

    def _compute_input_coordinates(self, coordinate: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor]:
        """Along one spatial axis: the input coordinates that each output coordinate reads, and which are in bounds."""
        call = get_arguments(self.node)

        def get_setting(name: str) -> int:
            return call[name][axis % len(call[name])]

        kernel_offsets = torch.arange(self.shape[2 + axis], device=coordinate.device) * get_setting("dilation")
        if isinstance(call["padding"], str):
            padding = int(kernel_offsets[-1]) // 2 if call["padding"] == "same" else 0
        else:
            padding = get_setting("padding")
        if self.kind == "conv":
            source = coordinate[:, None] * get_setting("stride") - padding + kernel_offsets
            return source, (source >= 0) & (source < length)
        unstrided = coordinate[:, None] + padding - kernel_offsets
        source = unstrided // get_setting("stride")
        return source, (unstrided % get_setting("stride") == 0) & (source >= 0) & (source < length)


def find_layers(graph: ModelGraph) -> tuple[list[Layer], dict[str, str]]:
    """The layers in execution order, and for every other matrix or kernel the reason that it stays in float32."""
    calls = defaultdict(list)
    for node in graph.nodes:
        if node.target in LAYER_KINDS and (weight := get_arguments(node)["weight"]).op == "get_attr":
            calls[weight].append(node)

    layers, skipped_layers = [], {}
    for source in graph.fx_graph.find_nodes(op="get_attr"):
        tensor = graph.tensors[source.target]
        if not isinstance(tensor, Tensor) or tensor.ndim < 2 or not tensor.is_floating_point():
            continue
        other_users = [user for user in source.users if user not in calls.get(source, ())]
        is_supported = bool(tensor.numel()) and all(_is_supported_call(graph, call, tensor) for call in calls[source])
        if other_users and all(_is_recurrent(graph, user, source) for user in source.users):
            layers.append(Layer(source.target, "recurrent", tuple(tensor.shape), 1, None, tuple(other_users)))
        elif (other_users or not is_supported) and source.target in graph.parameter_names and _is_table(graph, source):
            layers.append(Layer(source.target, "table", tuple(tensor.shape), 1, None, tuple(sorted(source.users))))
        elif other_users:
            skipped_layers[source.target] = (
                f"read by {getattr(other_users[0].target, '__name__', 'the output').split('.')[0]}"
            )
        elif tensor.dtype == torch.float64:
            skipped_layers[source.target] = "the model needs float64"
        elif not is_supported:
            skipped_layers[source.target] = "applied to a constant, or without a batch axis"
        else:
            first_call = get_arguments(calls[source][0])
            bias = first_call.get("bias")
            owns_bias = bias is not None and bias.op == "get_attr" and len(bias.users) == 1
            owns_bias = owns_bias and graph.tensors[bias.target].ndim == 1  # type: ignore[union-attr]
            kind = LAYER_KINDS[calls[source][0].target]
            groups = first_call.get("groups", 1)
            name = bias.target if bias is not None and owns_bias else None
            layers.append(Layer(source.target, kind, tuple(tensor.shape), groups, name, tuple(calls[source])))
    weights = {layer.name: graph.tensors[layer.name] for layer in layers}
    zero_counts = {
        name: int(((w == 0) & w.flatten(1).any(1).view(-1, *[1] * (w.ndim - 1))).sum()) for name, w in weights.items()
    }
    if sum(zero_counts.values()) > _MIN_MODEL_SPARSITY * sum(layer.weight_count for layer in layers):
        layers = [replace(x, is_pruned=bool(weights[x.name].any() and not weights[x.name].all())) for x in layers]
    else:
        layers = [replace(x, is_pruned=zero_counts[x.name] > _MIN_LAYER_SPARSITY * x.weight_count) for x in layers]
    node_indices = {node: i for i, node in enumerate(graph.nodes)}
    return sorted(layers, key=lambda layer: node_indices[layer.node]), skipped_layers


def count_macs(graph: ModelGraph) -> float:
    """The multiply-accumulate operations (MACs) of all layers, per sample."""
    return sum(layer.count_macs(graph) for layer in find_layers(graph)[0])


def _is_table(graph: ModelGraph, weight: fx.Node) -> bool:
    tensor = graph.tensors[str(weight.target)]
    return tensor.dtype == torch.float32 and tensor.numel() >= _MIN_TABLE_SIZE and weight not in graph.outputs


def _is_recurrent(graph: ModelGraph, call: fx.Node, weight: fx.Node) -> bool:
    return (
        call.target in _RECURRENT_OPERATORS and weight in get_arguments(call)["params"] and call.args[0] in graph.shapes
    )


def _is_supported_call(graph: ModelGraph, call: fx.Node, weight: Tensor) -> bool:
    if LAYER_KINDS[call.target] == "embedding":
        return weight.dtype == torch.float32
    return call in graph.shapes and (LAYER_KINDS[call.target] == "linear" or len(graph.shapes[call]) == weight.ndim)


def find_output_layers(graph: ModelGraph, layers: Collection[Layer]) -> list[Layer]:
    """Those of `layers` that no other depends on."""
    calls, hidden = {call for layer in layers for call in layer.calls}, set[fx.Node]()
    for node in reversed(graph.nodes):
        hidden.update(node.all_input_nodes if node in calls or node in hidden else ())
    return [layer for layer in layers if layer.node not in hidden]
