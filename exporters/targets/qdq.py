"""Inserts the QuantizeLinear and DequantizeLinear (Q/DQ) pairs that onnxruntime fuses into int8 kernels."""

import numpy as np
import onnx_ir as ir

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams
from onnxpress.exporters.encoding.graph_builder import GraphBuilder


def insert_qdq(builder: GraphBuilder, value: ir.Value, params: ActivationQuantizationParams) -> None:
    """Route every use of `value` through a uint8 Q/DQ pair."""
    uses = list(value.uses())
    operands = builder.add_constant(params.scale, np.float32), builder.add_constant(params.zero_point, np.uint8)
    codes = builder.add_node("QuantizeLinear", value, *operands)
    dequantized = builder.add_node("DequantizeLinear", codes, *operands)
    for node, index in uses:
        node.replace_input_with(index, codes if node.op_type == "Shape" else dequantized)
    if value.graph and value.is_graph_output():
        dequantized.type, dequantized.shape = value.type, value.shape
        dequantized.name, value.name = value.name, f"{value.name}.unrounded"
        value.graph.outputs[value.graph.outputs.index(value)] = dequantized
