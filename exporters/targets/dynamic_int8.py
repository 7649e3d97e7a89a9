"""Matrix products on onnxruntime's MatMulNBits, which quantizes each block of a token's activations as it runs.

A language model's activations have outliers that no static range suits. A block holds channels of one token, so a
token's result depends on neither its batch nor its padding.
"""

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from onnxpress.exporters.encoding.graph_builder import GraphBuilder

_BLOCK_SIZE = 32  # The fastest on x86, and the least affected by an outlier.
_INT8_ACCURACY_LEVEL = 4
INT4_QMAX = 7


def find_matrix_products(node: ir.Node) -> list[ir.Node]:
    """If `node` is a weight's Transpose that only MatMul nodes read, as their right operand: those nodes."""
    uses = node.outputs[0].uses() if node.op_type == "Transpose" else ()
    is_linear = all(use.node.op_type == "MatMul" and use.idx == 1 for use in uses)
    return [use.node for use in uses] if is_linear else []


def convert_to_nbits(
    builder: GraphBuilder, matmuls: list[ir.Node], codes: ir.Value, scales: ir.Value, shape: tuple[int, ...], bits: int
) -> None:
    """Rewrite `matmuls` in place, for a weight of `shape` with int8 `codes` that fit in 4 or 8 `bits`.

    Args:
        scales: (rows, 1).
    """
    row_count, column_count = shape
    block_count = math.ceil(column_count / _BLOCK_SIZE)
    if padding := -column_count % _BLOCK_SIZE:
        codes = builder.add_node("Pad", codes, builder.add_int64([0, 0, 0, padding]))
    unsigned = builder.add_cast(codes, ir.DataType.UINT8)
    blocks = builder.add_node("Reshape", unsigned, builder.add_int64([row_count, block_count, _BLOCK_SIZE]))
    blocks = _add_nibble_packing(builder, blocks) if bits == 4 else blocks
    # Flipping a code's sign bit adds the kernel's default zero point.
    blocks = builder.add_node("BitwiseXor", blocks, builder.add_constant(0x88 if bits == 4 else 0x80, np.uint8))
    block_scales = builder.add_node("Expand", scales, builder.add_int64([row_count, block_count]))
    attributes = {"K": column_count, "N": row_count, "bits": bits, "block_size": _BLOCK_SIZE}
    for node in matmuls:
        node.op_type, node.domain = "MatMulNBits", "com.microsoft"
        node.resize_inputs(3)
        node.replace_input_with(1, blocks)
        node.replace_input_with(2, block_scales)
        for name, value in (attributes | {"accuracy_level": _INT8_ACCURACY_LEVEL}).items():
            node.attributes.add(ir.AttrInt64(name, value))


def merge_sibling_products(builder: GraphBuilder, graph: ir.Graph) -> None:
    """Run the MatMulNBits nodes that read one input as one, which quantizes it and wakes the threads only once."""
    siblings = defaultdict(list)
    for node in graph:
        if node.op_type == "MatMulNBits" and not node.outputs[0].is_graph_output():
            siblings[node.inputs[0], node.attributes.get_int("bits")].append(node)
    for (x, _), nodes in siblings.items():
        if len(nodes) == 1:
            continue
        row_counts = [node.attributes["N"].as_int() for node in nodes]
        weights = (builder.add_node("Concat", *(node.inputs[i] for node in nodes), axis=0) for i in (1, 2))
        attributes = {name: attribute.value for name, attribute in nodes[0].attributes.items()} | {"N": sum(row_counts)}
        product = builder.add_node("MatMulNBits", x, *weights, **attributes)
        builder.nodes[-1].domain = nodes[0].domain
        parts = builder.add_multi_output_node("Split", len(nodes), product, builder.add_int64(row_counts), axis=-1)
        for node, part in zip(nodes, parts, strict=True):
            node.outputs[0].replace_all_uses_with(part)


def _add_nibble_packing(builder: GraphBuilder, blocks: ir.Value) -> ir.Value:
    """Each pair of codes as one byte, with the first in its low bits."""
    low, high = (
        builder.add_node("Slice", blocks, *(builder.add_int64([x]) for x in (start, _BLOCK_SIZE, 2, 2)))
        for start in range(2)
    )
    low = builder.add_node("BitwiseAnd", low, builder.add_constant(0x0F, np.uint8))
    high = builder.add_node("BitShift", high, builder.add_constant(4, np.uint8), direction="LEFT")
    return builder.add_node("BitwiseOr", low, high)
