"""Makes a file fail on the input sizes for which its graph differs from the model."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpress.compressor.graph.size_limits import format_size_limit

_MAX_SIZE = 2**31 - 1
SIZE_CHECK_PREFIX = "this file needs "  # Starts a node's name, which onnxruntime prints when the node fails.


def insert_size_checks(onnx_graph: ir.Graph, value: ir.Value, limits: Mapping[int, tuple[str, range]]) -> ir.Value:
    """Route the input `value` through a Reshape to the nearest valid shape, which fails unless that is its own.

    Args:
        limits: By axis, its name and its valid sizes.
    """
    rank, input_name = len(value.shape or ()), value.name
    for axis, (name, sizes) in limits.items():
        uses, nodes = list(value.uses()), [ir.node("Shape", [value])]
        operations = [("Div", sizes.step, 1), ("Mul", sizes.step, 1)] if sizes.step > 1 else []
        for op_type, bound, default in [*operations, ("Max", sizes.start, 0), ("Min", sizes[-1], _MAX_SIZE)]:
            bounds = [min(bound, _MAX_SIZE) if index == axis else default for index in range(rank)]
            constant = ir.node("Constant", [], {"value_ints": bounds})
            nodes += [constant, ir.node(op_type, [nodes[-1].outputs[0], constant.outputs[0]])]
        node_name = f"{SIZE_CHECK_PREFIX}{format_size_limit(name, sizes)} in {input_name}"
        check = ir.node("Reshape", [value, nodes[-1].outputs[0]], name=node_name)
        onnx_graph.insert_before(onnx_graph[0], [*nodes, check])
        check.outputs[0].type, check.outputs[0].shape = value.type, value.shape
        value = check.outputs[0]
        for node, index in uses:
            node.replace_input_with(index, value)
    onnx_graph.sort()
    return value
