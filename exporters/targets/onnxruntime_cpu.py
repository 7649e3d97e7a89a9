"""Graph rewrites that make onnxruntime's CPU provider select the intended int8 kernels."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxpress.exporters.encoding.graph_builder import GraphBuilder

_LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# onnxruntime propagates Q/DQ pairs across these operators, or removes them.
_QDQ_TRANSPARENT_OPERATORS = (
    "MaxPool",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Relu",
    "Clip",
    "Identity",
)


def pad_input_channels(builder: GraphBuilder, conv: ir.Node) -> None:
    """Pad an int8 convolution from three input channels to four, since the fast kernel reads groups of four."""
    for index, operand in enumerate(conv.inputs[:2]):
        dequantize = operand and operand.producer()
        assert dequantize
        codes, *params = (value for value in dequantize.inputs if value)
        padded = builder.add_node("Pad", codes, builder.add_int64([0, 0, 0, 0, 0, 1, 0, 0]))
        attributes = {name: attribute.value for name, attribute in dequantize.attributes.items()}
        conv.replace_input_with(index, builder.add_node("DequantizeLinear", padded, *params, **attributes))


def fuse_bias(builder: GraphBuilder, matmul: ir.Node, bias: ir.Value) -> None:
    """Write an int8 MatMul and its bias as one MatMulIntegerToFloat. onnxruntime would leave the Add separate."""
    x, weight = (value and value.producer() for value in matmul.inputs)
    add, *others = matmul.outputs[0].consumers()
    if others or not (x and weight and x.op_type == "DequantizeLinear" and bias in add.inputs):
        return
    operands = [value for pair in zip(x.inputs, weight.inputs, strict=True) for value in pair if value]
    fused = builder.add_node("MatMulIntegerToFloat", *operands, bias)
    builder.nodes[-1].domain = "com.microsoft"
    add.op_type = "Identity"  # The sum's value keeps its name and shape.
    add.resize_inputs(1)
    add.replace_input_with(0, fused)


def insert_fusion_barriers(builder: GraphBuilder, nodes: Iterable[ir.Node]) -> None:
    """Insert a no-op Max wherever onnxruntime would otherwise apply a harmful fusion."""

    def insert_barrier(node: ir.Node, x: ir.Value) -> None:
        node.replace_input_with(0, builder.add_node("Max", x, builder.add_constant(-np.inf, np.float32)))

    for node in nodes:
        if node.op_type not in _LAYER_OPERATORS:
            continue
        (x, weight), y = node.inputs[:2], node.outputs[0]
        if x and _is_dequantized(x) and not _is_dequantized(weight) and _is_quantized_next(y):
            # Between two Q/DQ pairs, onnxruntime would quantize a float layer's weights itself.
            insert_barrier(node, x)
        elif _is_dequantized(weight) and [user.op_type for user in y.consumers()] in (["Relu"], ["Clip"]):
            (user,) = y.consumers()
            if [consumer.op_type for consumer in user.outputs[0].consumers()] != ["QuantizeLinear"]:
                # onnxruntime does not fuse an int8 layer whose ReLU output is not quantized.
                insert_barrier(user, y)


def _is_dequantized(value: ir.Value | None) -> bool:
    producer = value and value.producer()
    if producer and producer.op_type in _QDQ_TRANSPARENT_OPERATORS:
        return _is_dequantized(producer.inputs[0])
    return bool(producer and producer.op_type == "DequantizeLinear")


def _is_quantized_next(value: ir.Value) -> bool:
    return any(
        node.op_type == "QuantizeLinear"
        or (node.op_type in _QDQ_TRANSPARENT_OPERATORS and _is_quantized_next(node.outputs[0]))
        for node in value.consumers()
    )
