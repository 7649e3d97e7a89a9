"""Replaces placeholder attention nodes by onnxruntime's fused operators, or by standard ones."""

import onnx_ir as ir

from onnxpress.exporters.encoding.graph_builder import GraphBuilder
from onnxpress.exporters.generative.attention_interface import PLACEHOLDER_DOMAIN
from onnxpress.exporters.generative.graph_edits import add_contrib_node, find_producer, insert_nodes, replace_value
from onnxpress.exporters.generative.head_layout import get_head_dimensions, merge_heads


def lower_attention(model: ir.Model, allows_contrib_operators: bool) -> None:
    builder = GraphBuilder()
    for node in model.graph:
        if node.domain == PLACEHOLDER_DOMAIN:
            key, value = _get_inputs(node)[1:3]
            replace_value(node.outputs[0], add_attention(builder, node, key, value, allows_contrib_operators))
    insert_nodes(model, builder)


def add_attention(
    builder: GraphBuilder, placeholder: ir.Node, key: ir.Value, value: ir.Value, allows_contrib_operators: bool
) -> ir.Value:
    """The output of `placeholder` for `key` and `value`. A fused operator also takes over their concatenation."""
    query, _, _, *biases = _get_inputs(placeholder)
    bias = next(iter(biases), None)
    scale, softcap = (placeholder.attributes[name].as_float() for name in ("scale", "softcap"))
    (head_count, head_size), (key_head_count, value_size) = get_head_dimensions(query), get_head_dimensions(value)
    has_head_bias = bias is not None and (bias.shape is None or bias.shape[1] != 1)
    is_fusable = not softcap and value_size == head_size and not (has_head_bias and key_head_count != head_count)
    if allows_contrib_operators and is_fusable:
        return _add_fused_attention(builder, query, key, value, bias, scale)
    return _add_standard_attention(builder, query, key, value, bias, scale, softcap)


def _get_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _add_fused_attention(
    builder: GraphBuilder, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None, scale: float
) -> ir.Value:
    """MultiHeadAttention, with the query heads that share a key stacked along the length.

    GroupQueryAttention decodes no faster, and rejects a batch that appends several tokens to its cache.
    """
    (head_count, head_size), (key_head_count, _) = get_head_dimensions(query), get_head_dimensions(key)
    group_size = head_count // key_head_count

    def permute(x: ir.Value, shape: list[int], perm: list[int], new_shape: list[int]) -> ir.Value:
        permuted = builder.add_node("Transpose", builder.add_node("Reshape", x, builder.add_int64(shape)), perm=perm)
        return builder.add_node("Reshape", permuted, builder.add_int64(new_shape))

    query = merge_heads(builder, query)
    if group_size > 1:
        grouped_shape = [0, 0, key_head_count, group_size, head_size]
        query = permute(query, grouped_shape, [0, 3, 1, 2, 4], [0, -1, key_head_count * head_size])
        bias = bias and builder.add_node("Tile", bias, builder.add_int64([1, 1, group_size, 1]))
    concatenations = [node for x in (key, value) if x.is_graph_output() and (node := find_producer(x, "Concat"))]
    past: list[ir.Value] = []
    sources = [key, value]
    if len(concatenations) == 2:
        past, sources = map(list, zip(*map(_get_inputs, concatenations), strict=True))
    if past or not (key.is_graph_input() or key.is_graph_output()):  # A fixed cache is read in its own layout.
        sources = [merge_heads(builder, x) for x in sources]
    inputs = [query, *sources, None, None, bias, *past]
    output, *present = add_contrib_node(
        builder, "MultiHeadAttention", inputs, 1 + len(past), num_heads=key_head_count, scale=scale
    )
    for concatenated, fused in zip((key, value), present, strict=False):
        replace_value(concatenated, fused)
    if group_size == 1:
        return output
    stacked_shape = [0, group_size, -1, key_head_count, head_size]
    return permute(output, stacked_shape, [0, 2, 3, 1, 4], [0, 0, head_count * head_size])


def _add_standard_attention(
    builder: GraphBuilder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    bias: ir.Value | None,
    scale: float,
    softcap: float,
) -> ir.Value:
    """The query heads of a group are stacked along the length, so that no key or value is repeated."""
    add, constant = builder.add_node, builder.add_int64
    (head_count, head_size), (key_head_count, value_size) = get_head_dimensions(query), get_head_dimensions(value)
    is_grouped = head_count != key_head_count

    def regroup(x: ir.Value, count: int, last_size: ir.Value) -> ir.Value:
        return add("Reshape", x, add("Concat", constant([0, count, -1]), last_size, axis=0)) if is_grouped else x

    key_length = add("Shape", key, start=2, end=3)
    scores = add(
        "MatMul", regroup(query, key_head_count, constant([head_size])), add("Transpose", key, perm=[0, 1, 3, 2])
    )
    scores = add("Mul", scores, builder.add_constant(scale / (softcap or 1), "float32"))
    if softcap:
        scores = add("Mul", add("Tanh", scores), builder.add_constant(softcap, "float32"))
    if bias:
        scores = regroup(add("Add", regroup(scores, head_count, key_length), bias), key_head_count, key_length)
    output = regroup(add("MatMul", add("Softmax", scores, axis=-1), value), head_count, constant([value_size]))
    output.dtype, output.shape = ir.DataType.FLOAT, ir.Shape([None, head_count, None, value_size])
    return merge_heads(builder, output)
