"""Fuses attention into one node, so that its heads can be pruned and onnxruntime's kernel can run it."""

import operator
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from onnxpress.compressor.graph.model_graph import ModelGraph, Values, get_arguments, resize_inputs
from onnxpress.compressor.graph.operators import MASKED_SCORE, multi_head_attention

aten = torch.ops.aten
_LAYOUT_OPERATORS: set[object] = {
    aten.view,
    aten._unsafe_view,
    aten.reshape,
    aten.transpose,
    aten.permute,
    aten.clone,
    aten.contiguous,
}
_LAYOUT_OPERATORS |= {aten.unbind, aten.select, aten.split, aten.chunk, aten.slice, aten.squeeze, operator.getitem}
# Longer than any sliding window, so that a windowed mask is not mistaken for a padding mask.
_PROBE_SEQUENCE_LENGTH = 4099


def fuse_attention(graph: ModelGraph) -> ModelGraph | None:
    """Replace each subgraph that probe inputs show to be plain attention by `multi_head_attention`."""
    if not graph.fx_graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        return None
    graph, tensors = graph.clone()
    fx_graph = graph.fx_graph
    node_values = dict[fx.Node, Any]()
    with torch.no_grad():
        graph(*graph.example_inputs, hook=lambda node, values: node_values.update({node: values[node]}))

    @cache
    def find_padding_input(mask: fx.Node) -> fx.Node | bool:
        return _find_padding_input(graph, mask)

    for node in fx_graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        call = get_arguments(node)
        if node_values[node].ndim != 4 or call["is_causal"] or call["dropout_p"]:
            continue
        head_count, head_size = node_values[node].shape[1], node_values[node].shape[3]
        projections = [
            _find_projection(graph, call[role], node_values, head_count, head_size)
            for role in ("query", "key", "value")
        ]
        merge_node = _find_head_merge(graph, node, node_values)
        padding_input = call["attn_mask"] is None or find_padding_input(call["attn_mask"])
        if not (all(projections) and merge_node and padding_input):
            continue
        with fx_graph.inserting_before(node):
            operands = [
                _slice_linear(projection[0], projection[1], head_count * head_size, role, tensors)
                for projection, role in zip(projections, ("query", "key", "value"), strict=True)
                if projection
            ]
            mask = None if padding_input is True else padding_input
            scale = call["scale"] or head_size**-0.5
            merge_node.replace_all_uses_with(
                fused := fx_graph.call_function(multi_head_attention, (*operands, mask, head_size, scale))
            )
            node_values[fused] = node_values[merge_node]
    return _drop_unread_tokens(graph.eliminate_dead_code())


def _get_operator(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", node.target)


def _make_index_tensor(like: Tensor) -> Tensor:
    return torch.arange(like.numel()).view(like.shape)


def _find_projection(
    graph: ModelGraph, operand: fx.Node, node_values: Mapping[fx.Node, Any], head_count: int, head_size: int
) -> tuple[fx.Node, int] | None:
    """The linear layer whose output is only split into heads to give `operand`, and the first row used."""
    chain = list[fx.Node]()
    node = operand
    while _get_operator(node) in _LAYOUT_OPERATORS:
        chain.insert(0, node)
        node = node.all_input_nodes[0]
    if node.target is not aten.linear.default or node_values[node].ndim != 3:
        return None
    values = {**node_values, node: _make_index_tensor(node_values[node])}
    for layout_node in chain:
        values[layout_node] = graph.evaluate_node(layout_node, values)
    first_row = int(values[operand].min())
    width = head_count * head_size
    if first_row + width > node_values[node].shape[2] or any(n.op != "get_attr" for n in node.all_input_nodes[1:]):
        return None
    expected = values[node][:, :, first_row : first_row + width].unflatten(2, (head_count, head_size)).transpose(1, 2)
    return (node, first_row) if torch.equal(values[operand], expected) else None


def _find_head_merge(graph: ModelGraph, node: fx.Node, node_values: Mapping[fx.Node, Any]) -> fx.Node | None:
    """The node after `node` at which the heads are concatenated again."""
    values = {**node_values, node: _make_index_tensor(node_values[node])}
    expected = values[node].transpose(1, 2).flatten(2)
    while len(users := [user for user in node.users if _get_operator(user) is not aten.sym_size]) == 1:
        if _get_operator(node := users[0]) not in _LAYOUT_OPERATORS:
            break
        values[node] = graph.evaluate_node(node, values)
        if isinstance(values[node], Tensor) and torch.equal(values[node], expected):
            return node
    return None


def _find_padding_input(graph: ModelGraph, mask: fx.Node) -> fx.Node | bool:
    """The input that alone determines which keys `mask` hides; True if it hides none, False for any other mask."""
    ancestors = {mask}
    for node in reversed(graph.nodes):
        ancestors.update(node.all_input_nodes if node in ancestors else ())
    generator = torch.Generator().manual_seed(0)
    values: Values = {}
    is_sequence = len(graph.sample_axes) == 1
    sizes = {
        name: max(2 * graph.example_sizes[name], _PROBE_SEQUENCE_LENGTH * is_sequence) for name in graph.sample_axes
    }
    for node, x in zip(graph.inputs, resize_inputs(graph.example_inputs, graph.dynamic_axes, sizes), strict=True):
        values[node] = x if x.is_floating_point() else torch.randint(2, x.shape, generator=generator).to(x.dtype)
    input_dependent = set(graph.inputs)
    try:
        for node in (node for node in graph.nodes if node in ancestors):
            values[node] = graph.evaluate_node(node, values)
            if _get_operator(node) is not aten.sym_size and input_dependent & {*node.all_input_nodes}:
                input_dependent.add(node)
    except RuntimeError, IndexError:  # The mask depends on activations, for which the probe inputs are invalid.
        return False
    mask_value = values.get(mask)
    if (
        mask_value is None
        or mask_value.ndim != 4
        or (mask_value.is_floating_point() and ((mask_value != 0) & (mask_value > MASKED_SCORE)).any())
    ):
        return False
    is_visible = mask_value == 0 if mask_value.is_floating_point() else mask_value
    for node in graph.inputs:
        if (
            values[node].shape == (len(is_visible), is_visible.shape[3])
            and (is_visible == (values[node] != 0)[:, None, None]).all()
        ):
            return node
    return bool(is_visible.all()) and mask not in input_dependent


def _slice_linear(layer: fx.Node, first_row: int, row_count: int, role: str, tensors: dict[str, Any]) -> fx.Node:
    """A linear layer with `row_count` rows of `layer`, from `first_row`."""
    x, *parameters = layer.all_input_nodes
    if row_count == len(tensors[str(parameters[0].target)]):
        return layer
    rows = slice(first_row, first_row + row_count)
    for parameter in parameters:
        tensors[f"{parameter.target}_{role}"] = tensors[str(parameter.target)][rows].clone()
    sliced = (layer.graph.get_attr(f"{parameter.target}_{role}") for parameter in parameters)
    return layer.graph.call_function(aten.linear.default, (x, *sliced))


def _drop_unread_tokens(graph: ModelGraph) -> ModelGraph:
    """Where the outputs read only the first token, compute only that token in the last layer."""
    shapes = graph.shapes
    first_token_nodes = set[fx.Node]()

    def get_tokenwise_operands(node: fx.Node) -> list[fx.Node] | None:
        """The operands of which each token determines the same token of the result."""
        operands = node.all_input_nodes
        if node.target is multi_head_attention:
            return operands[:1] if node.args.count(operands[0]) == 1 else None
        if node.target is aten.linear.default or (node.target is aten.layer_norm.default and len(node.args[1]) == 1):  # type: ignore[arg-type]
            return operands[:1]
        token_operands = [n for n in operands if len(shapes.get(n, ())) == 3]
        vectors = [n for n in operands if n.op == "get_attr" and graph.tensors[str(n.target)].ndim <= 1]
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        return token_operands if is_pointwise and len(token_operands) + len(vectors) == len(operands) else None

    def reads_first_token_only(user: fx.Node, node: fx.Node) -> bool:
        if user.target in (aten.select.int, aten.sym_size.int):
            return user.args[1:] in ((1, 0), (0,))
        return user in first_token_nodes and node in (get_tokenwise_operands(user) or ())

    for node in reversed(graph.nodes):
        if (
            len(shapes.get(node, ())) == 3
            and get_tokenwise_operands(node)
            and all(reads_first_token_only(user, node) for user in node.users)
        ):
            first_token_nodes.add(node)
    for node in (node for node in graph.nodes if node in first_token_nodes):
        for operand in get_tokenwise_operands(node) or ():
            if operand not in first_token_nodes:
                with graph.fx_graph.inserting_before(node):
                    node.replace_input_with(
                        operand, graph.fx_graph.call_function(aten.slice.Tensor, (operand, 1, 0, 1))
                    )
    return graph.eliminate_dead_code()
