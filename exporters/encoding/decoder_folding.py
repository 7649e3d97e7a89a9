"""Constant-folds a file's decoders offline. Needs no torch."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxpress.exporters.encoding.folding_stages import remove_gates
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.temporary_files import create_temporary_directory

# DequantizeLinear must stay for int8 kernels to fuse; the others are random.
_UNFOLDED_OPERATORS = ("DequantizeLinear", "Bernoulli", "Dropout", "Multinomial")


def fold_decoders(model: ir.Model) -> None:
    """Replace, in place, each value that depends only on constants by an initializer."""
    graph = model.graph
    remove_gates(graph)
    constants = {value for value in graph.initializers.values() if not value.is_graph_input()}
    folded = set()
    for node in graph:
        operands = [value for value in node.inputs if value is not None]
        has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        is_foldable = (
            node.op_type not in _UNFOLDED_OPERATORS and not node.op_type.startswith("Random") and not has_subgraph
        )
        if (
            is_foldable
            and constants.issuperset(operands)
            and not any(value.is_graph_output() for value in node.outputs)
        ):
            constants.update(node.outputs)
            folded.add(node)
    results = [
        value for node in graph if node in folded for value in node.outputs if not folded.issuperset(value.consumers())
    ]
    if not results:
        return

    decoders = ir.convenience.extract(graph, [], results)
    with create_temporary_directory() as directory:
        ir.save(ir.Model(decoders, ir_version=model.ir_version), directory / "decoders.onnx")
        arrays = Session(directory / "decoders.onnx")([])
    for value, array in zip(results, arrays, strict=True):
        name, value.name = value.name, None
        stored = ir.val(name, const_value=ir.tensor(array, name=name))
        value.replace_all_uses_with(stored)
        graph.register_initializer(stored)
    passes.RemoveUnusedNodesPass()(model)
