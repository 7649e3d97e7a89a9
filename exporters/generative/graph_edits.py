"""Finds nodes of an existing graph, and replaces them by those of a `GraphBuilder`."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxpress.exporters.encoding.graph_builder import GraphBuilder, generate_short_names

CONTRIB_DOMAIN = "com.microsoft"


def find_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.op_type == op_type else None


def add_contrib_node(
    builder: GraphBuilder, op_type: str, inputs: list[ir.Value | None], output_count: int = 1, **attributes: float
) -> list[ir.Value]:
    builder.nodes.append(ir.node(op_type, inputs, attributes, domain=CONTRIB_DOMAIN, num_outputs=output_count))
    return list(builder.nodes[-1].outputs)


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the uses, type and shape of `old`, and its name if it is a graph output."""
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        new.name, old.name = old.name, f"{old.name}.replaced"
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def insert_nodes(model: ir.Model, builder: GraphBuilder) -> None:
    """Add the builder's nodes and constants under unique names, and remove the nodes that they have replaced."""
    graph = model.graph
    names = generate_short_names(ir.convenience.create_value_mapping(graph))
    for value in builder.initializers:
        value.name = next(names)
        graph.register_initializer(value)
    graph.extend(builder.nodes)
    graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
