"""Walks and renames ONNX nodes, through their subgraphs."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import onnx


def list_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in list_subgraphs(node):
            yield from iterate_nodes(subgraph)


def list_operands(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and then the outer values that its subgraphs read. An omitted input is an empty name."""
    captured: dict[str, None] = {}
    for graph in list_subgraphs(node):
        local = {"", *(x.name for x in [*graph.input, *graph.initializer]), *(y for n in graph.node for y in n.output)}
        read = [*(name for inner in graph.node for name in list_operands(inner)), *(y.name for y in graph.output)]
        captured |= dict.fromkeys(name for name in read if name not in local)
    return [*node.input, *captured]


def copy_node(node: onnx.NodeProto, operands: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
    """A copy that reads `operands` in place of those of `list_operands`."""
    copied = copy.deepcopy(node)
    count = len(node.input)
    copied.input[:], copied.output[:] = operands[:count], outputs
    if captured := dict(zip(list_operands(node)[count:], operands[count:], strict=True)):
        for inner in (inner for graph in list_subgraphs(copied) for inner in iterate_nodes(graph)):
            inner.input[:] = [captured.get(name, name) for name in inner.input]
    return copied


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
