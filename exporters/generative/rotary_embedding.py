"""Fuses `x * cos + rotate_half(x) * sin` into onnxruntime's RotaryEmbedding."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from onnxpress.exporters.encoding.graph_builder import GraphBuilder
from onnxpress.exporters.generative.graph_edits import add_contrib_node, insert_nodes, replace_value
from onnxpress.exporters.generative.head_layout import get_head_dimensions, merge_heads, split_heads


def fuse_rotary_embeddings(model: ir.Model) -> None:
    """The model's own cosines and sines of the current tokens serve as the operator's tables, so none is stored."""
    builder = GraphBuilder()
    rotation = pattern.Pattern(_describe_rotation, _is_fusable)
    tables: dict[tuple[ir.Value, ir.Value], list[ir.Value]] = {}
    for node in model.graph:
        if node.op_type == "Add" and (match := rotation.match(model, model.graph, node)):
            x, cos, sin = (match.bindings[name] for name in ("x", "cos", "sin"))
            head_count, head_size = get_head_dimensions(x)
            if (cos, sin) not in tables:
                tables[cos, sin] = _add_tables(builder, cos, sin, head_size)
            (rotated,) = add_contrib_node(builder, "RotaryEmbedding", [merge_heads(builder, x), *tables[cos, sin]])
            replace_value(node.outputs[0], split_heads(builder, rotated, head_count, head_size))
    insert_nodes(model, builder)


def _describe_rotation(
    op: Any, x: Any, cos: Any, sin: Any, start: Any, middle: Any, end: Any, axes: Any, steps: Any
) -> Any:
    first_half, second_half = op.Slice(x, start, middle, axes, steps), op.Slice(x, middle, end, axes, steps)
    return op.Add(op.Mul(x, cos), op.Mul(op.Concat(op.Neg(second_half), first_half, axis=-1), sin))


def _is_fusable(context: object, x: ir.Value, cos: ir.Value, sin: ir.Value, **bounds: ir.Value) -> bool:
    if not x.shape or len(x.shape) != 4 or not isinstance(head_size := x.shape[3], int):
        return False
    start, middle, end, axis, step = (_get_scalar(bounds[name]) for name in ("start", "middle", "end", "axes", "steps"))
    is_half_rotation = (start, middle, step) == (0, head_size / 2, 1) and axis in (-1, 3) and (end or 0) >= head_size
    expected_shape = [x.shape[0], 1, x.shape[2], head_size]
    return is_half_rotation and all(list(y.shape or ()) == expected_shape and _has_equal_halves(y) for y in (cos, sin))


def _get_scalar(value: ir.Value | None) -> float | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def _has_equal_halves(value: ir.Value | None) -> bool:
    """Whether `value` is an elementwise function of one tensor concatenated with itself on the last axis."""
    if not value or not value.shape or not (node := value.producer()):
        return False
    if node.op_type == "Concat":
        is_last_axis = node.attributes["axis"].as_int() in (-1, len(value.shape) - 1)
        return is_last_axis and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    is_scaled = node.op_type == "Mul" and _get_scalar(node.inputs[1]) is not None
    return (is_scaled or node.op_type in ("Cos", "Sin", "Unsqueeze")) and _has_equal_halves(node.inputs[0])


def _add_tables(builder: GraphBuilder, cos: ir.Value, sin: ir.Value, head_size: int) -> list[ir.Value]:
    """Each token's row index, with shape (batch, length), and the two tables, with a row for each token."""
    add, constant = builder.add_node, builder.add_int64
    tables = [
        add("Slice", add("Flatten", table, axis=3), constant([0]), constant([head_size // 2]), constant([1]))
        for table in (cos, sin)
    ]
    batch_shape = add("Gather", add("Shape", cos), constant([0, 2]))
    rows = add("Range", constant(0), add("ReduceProd", batch_shape, keepdims=0), constant(1))
    return [add("Reshape", rows, batch_shape), *tables]
