"""Replaces random operators by fixed noise, so that two files with them can be compared."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxpress.exporters.frontends.onnx_model.protos import get_attributes, iterate_nodes, list_subgraphs
from onnxpress.exporters.serialization import SerializedModel

RANDOM_OPERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_NOISE_LENGTH = 8191  # A prime, so that the rows of a tensor rarely repeat.


def has_random_operators(graph: onnx.GraphProto) -> bool:
    return any(node.op_type in RANDOM_OPERATORS for node in iterate_nodes(graph))


def with_fixed_noise(serialized: SerializedModel) -> SerializedModel:
    model = onnx.load_from_string(serialized.model_bytes)
    fix_noise(model.graph)
    return replace(serialized, model_bytes=model.SerializeToString())


def fix_noise(graph: onnx.GraphProto) -> None:
    """In place. The noise depends only on an operator's parameters and on the element's index."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for subgraph in list_subgraphs(node):
            fix_noise(subgraph)
        nodes += _build_noise_nodes(node) if node.op_type in RANDOM_OPERATORS else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _build_noise_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    attributes, generator = get_attributes(node), np.random.default_rng(0)
    if "Normal" in node.op_type:
        noise = generator.normal(attributes.get("mean", 0.0), attributes.get("scale", 1.0), _NOISE_LENGTH)
    else:
        noise = generator.uniform(attributes.get("low", 0.0), attributes.get("high", 1.0), _NOISE_LENGTH)
    nodes: list[onnx.NodeProto] = []

    def add_node(op_type: str, *inputs: str, **options: Any) -> str:
        nodes.append(onnx.helper.make_node(op_type, inputs, [f"{node.output[0]}.noise{len(nodes)}"], **options))
        return nodes[-1].output[0]

    def add_constant(values: Any) -> str:
        return add_node("Constant", value=onnx.numpy_helper.from_array(np.asarray(values)))

    shape = add_node("Shape", node.input[0]) if node.input else add_constant(attributes["shape"])
    indices = add_node("Range", add_constant(0), add_node("ReduceProd", shape, keepdims=0), add_constant(1))
    table = add_constant(noise.astype(onnx.helper.tensor_dtype_to_np_dtype(attributes.get("dtype", 1))))
    add_node("Reshape", add_node("Gather", table, add_node("Mod", indices, add_constant(_NOISE_LENGTH))), shape)
    nodes[-1].output[:] = node.output
    return nodes
