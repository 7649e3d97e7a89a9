"""Connects a decoded float weight to the nodes that read it, so that as little as possible is held in float32."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import torch

from onnxpress.compressor.quantization.encodings import CompressedWeight
from onnxpress.exporters.encoding.graph_builder import GraphBuilder
from onnxpress.exporters.targets.dynamic_int8 import INT4_QMAX, convert_to_nbits, find_matrix_products

_MIN_LOOKUP_WEIGHTS = 2**17  # A smaller embedding is not worth three more nodes in every call.


def has_int8_codes(weight: CompressedWeight) -> bool:
    return weight.scales is not None and weight.encoding.decode().dtype == torch.int8


def stays_encoded(weight_input: ir.Value, is_dynamic_int8: bool) -> bool:
    """Whether `connect_consumers` leaves no node that reads the weight in float32."""
    nodes = weight_input.consumers()
    return all(_is_row_lookup(node) or (is_dynamic_int8 and find_matrix_products(node)) for node in nodes)


def connect_consumers(
    builder: GraphBuilder, weight_input: ir.Value, weight: CompressedWeight, decoded: ir.Value, is_dynamic_int8: bool
) -> None:
    """Move lookups and transpositions ahead of the scaling in `decoded`, and matrix products to int8 kernels."""
    for node in weight_input.consumers():
        if is_dynamic_int8 and (matmuls := find_matrix_products(node)):
            values, scales = _get_operands(decoded)
            bits = 4 if weight.encoding.decode().abs().max() <= INT4_QMAX else 8
            convert_to_nbits(builder, matmuls, _get_operands(values)[0], scales, weight.shape, bits)
        elif _is_row_lookup(node) or (node.op_type == "Transpose" and not node.outputs[0].is_graph_output()):
            moved = _add_before_scaling(builder, decoded, partial(_add_copy, builder, node))
            node.outputs[0].replace_all_uses_with(moved)


def _is_row_lookup(node: ir.Node) -> bool:
    table = node.inputs[0]
    if node.op_type != "Gather" or node.attributes.get_int("axis") or not (table and table.shape):
        return False
    is_inner = node.graph is table.graph and not node.outputs[0].is_graph_output()
    return is_inner and torch.Size(table.shape.numpy()).numel() >= _MIN_LOOKUP_WEIGHTS


def _get_operands(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return list(filter(None, node.inputs if node else ()))


def _add_before_scaling(
    builder: GraphBuilder, value: ir.Value, add_selection: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Apply a Gather of rows or a Transpose to the codes and scales of `value`, and scale the result."""
    if (node := value.producer()) and node.op_type in ("Cast", "Mul", "Add", "Pow"):
        return _add_copy(builder, node, *(_add_before_scaling(builder, x, add_selection) for x in _get_operands(value)))
    return value if value.const_value and not value.const_value.shape.rank() else add_selection(value)


def _add_copy(builder: GraphBuilder, node: ir.Node, *inputs: ir.Value) -> ir.Value:
    """A node like `node`, with its first inputs replaced."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return builder.add_node(node.op_type, *inputs, *filter(None, node.inputs[len(inputs) :]), **attributes)
