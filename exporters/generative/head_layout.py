"""Converts between (batch, length, width) and (batch, heads, length, head size) values."""

import onnx_ir as ir

from onnxpress.exporters.encoding.graph_builder import GraphBuilder
from onnxpress.exporters.generative.graph_edits import find_producer

_SWAP_HEADS_AND_LENGTH = (0, 2, 1, 3)


def get_head_dimensions(value: ir.Value) -> tuple[int, int]:
    """The head count and the head size."""
    assert value.shape is not None
    head_count, head_size = value.shape[1], value.shape[3]
    assert isinstance(head_count, int) and isinstance(head_size, int)
    return head_count, head_size


def merge_heads(builder: GraphBuilder, value: ir.Value) -> ir.Value:
    """`value` as (batch, length, width). If it was split from such a value, no node is added."""
    head_count, head_size = get_head_dimensions(value)
    transpose = find_producer(value, "Transpose")
    if transpose and tuple(transpose.attributes["perm"].as_ints()) == _SWAP_HEADS_AND_LENGTH:
        swapped = transpose.inputs[0]
        assert swapped is not None
        reshape = find_producer(swapped, "Reshape")
        source = reshape.inputs[0] if reshape else None
        if source and source.shape and len(source.shape) == 3 and source.shape[2] == head_count * head_size:
            return source
    else:
        swapped = builder.add_node("Transpose", value, perm=_SWAP_HEADS_AND_LENGTH)
    return builder.add_node("Reshape", swapped, builder.add_int64([0, 0, head_count * head_size]))


def split_heads(builder: GraphBuilder, value: ir.Value, head_count: int, head_size: int) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([None, None, head_count * head_size])
    reshaped = builder.add_node("Reshape", value, builder.add_int64([0, 0, head_count, head_size]))
    split = builder.add_node("Transpose", reshaped, perm=_SWAP_HEADS_AND_LENGTH)
    split.dtype, split.shape = ir.DataType.FLOAT, ir.Shape([None, head_count, None, head_size])
    return split
