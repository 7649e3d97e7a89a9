"""Converts an ONNX graph to the `fx.Graph` of a `ModelGraph`."""

import copy
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx

from onnxpress.compressor.graph.folding import canonicalize_graph
from onnxpress.exporters.frontends.onnx_model.attention import recognize_attention
from onnxpress.exporters.frontends.onnx_model.fixed_noise import RANDOM_OPERATORS
from onnxpress.exporters.frontends.onnx_model.interpreter import NodeFunction, create_session, to_numpy, to_torch
from onnxpress.exporters.frontends.onnx_model.loading import MIN_OPSET, is_float16
from onnxpress.exporters.frontends.onnx_model.lowering import GraphConstruction, lower_node
from onnxpress.exporters.frontends.onnx_model.protos import get_attributes, list_operands, list_subgraphs
from onnxpress.runtime.messages import summarize_error

aten = torch.ops.aten
_MAX_FOLDING_GROWTH = 256  # In elements. A larger constant, as of an Expand, stays a node and out of the file.
_WEIGHTED_OPERATOR = re.compile(r"If|Loop|Scan|LSTM|GRU|RNN|Conv|Gemm|MatMul|Einsum|Attention|Embed|Gather|Transpose")
_MAX_WEIGHT_MAGNITUDE = 1e3  # A constant with larger values is a mask or a grid of coordinates.


def convert_graph(
    model: onnx.ModelProto, inputs: Sequence[Tensor], is_per_call: bool, fuses_attention: bool
) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph and its tensors. Every node is compared with onnxruntime on the example `inputs`."""
    new, graph = GraphConstruction(), model.graph
    nodes: dict[str, fx.Node] = {}
    for value, x in zip(graph.input, inputs, strict=True):
        node = new.graph.placeholder(f"input_{len(nodes)}")
        new.examples[node] = x
        node = new.add_call(aten.squeeze.dim, node, 0) if is_per_call else node
        node = new.add_call(aten.to.dtype, node, torch.float32) if is_float16(value) else node
        nodes[value.name], new.examples[node] = node, new.evaluate(node)
    examples = _run_every_node(model, {name: to_numpy(new.examples[node]) for name, node in nodes.items()})
    for tensor in graph.initializer:
        nodes[tensor.name] = new.add_constant(tensor.name, to_torch(onnx.numpy_helper.to_array(tensor)))
    for proto in graph.node:
        operands = [nodes[name] if name else None for name in list_operands(proto)]
        results = [to_torch(examples.pop(name, None)) for name in proto.output]
        for name, node, result in zip(
            proto.output, _convert_node(new, proto, operands, results, model), results, strict=True
        ):
            nodes[name], new.examples[node], node.meta["rank"] = node, result, getattr(result, "ndim", None)
    new.graph.output(tuple(nodes[value.name] for value in graph.output))
    for rewrite in (_merge_bias, _flatten_table, *[recognize_attention] * fuses_attention):
        new.graph.eliminate_dead_code()
        for node in list(new.graph.nodes):
            rewrite(new, node)
    canonicalize_graph(new.graph, new.tensors)
    _share_transposes(new, model)
    return new.graph, new.tensors


def find_weight_names(graph: fx.Graph, tensors: Mapping[str, Any], has_data: bool) -> frozenset[str]:
    """The constants that may be quantized. Without data to measure on, only those of operators that take weights."""

    def is_read_as_weight(node: fx.Node) -> bool:
        names = {user: getattr(user.target, "__name__", "") for user in node.users}
        return any(
            _WEIGHTED_OPERATOR.search(n) or (n.startswith("view") and is_read_as_weight(x)) for x, n in names.items()
        )

    return frozenset(
        str(node.target)
        for node in graph.find_nodes(op="get_attr")
        if isinstance(value := tensors[node.target], Tensor) and value.is_floating_point() and value.numel()
        if value.abs().max() < _MAX_WEIGHT_MAGNITUDE and (has_data or is_read_as_weight(node))
    )


def _run_every_node(model: onnx.ModelProto, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
    graph = copy.deepcopy(model.graph)
    for value in filter(is_float16, graph.input):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    names = [name for node in graph.node for name in node.output if name]
    try:
        return dict(zip(names, create_session(model, graph, names).run(None, feeds), strict=True))
    except Exception as error:  # onnxruntime's exceptions share no narrower base.
        raise ValueError(
            f"onnxruntime cannot run the model at opset {MIN_OPSET} or later: {summarize_error(error)}"
        ) from error


def _convert_node(
    new: GraphConstruction, proto: onnx.NodeProto, operands: list[Any], results: Sequence[Any], model: onnx.ModelProto
) -> list[fx.Node]:
    """One `fx.Node` for each output of `proto`."""
    if proto.op_type == "Identity" or (proto.op_type == "Dropout" and len(operands) < 3 and len(results) == 1):
        return operands[:1]
    present = list(filter(None, operands))
    is_constant = all(node.op == "get_attr" for node in present) and proto.op_type not in RANDOM_OPERATORS
    if is_constant and not list_subgraphs(proto) and all(isinstance(y, Tensor) for y in results):
        if proto.op_type == "Transpose" and results[0].ndim == 2 and get_attributes(proto).get("perm") != [0, 1]:
            return [new.transpose_constant(operands[0])]
        sizes = {node: math.prod(new.examples[node].shape) for node in present}
        if sum(y.numel() for y in results) <= sum(sizes.values()) + _MAX_FOLDING_GROWTH:
            name = str(max(sizes, key=sizes.__getitem__).target) if sizes else proto.output[0]
            return [new.add_constant(name, y) for y in results]
    if lowered := lower_node(new, proto, operands, results[0]):
        return [lowered]
    function = NodeFunction(proto, model)
    function.check([node and new.examples[node] for node in operands], results)
    call = new.add_call(function, *operands)
    return [call] if len(results) == 1 else [new.add_call(operator.getitem, call, i) for i in range(len(results))]


def _merge_bias(new: GraphConstruction, node: fx.Node) -> None:
    """A constant vector that is added to a MatMul's result is that layer's bias."""
    if node.target is not aten.add.Tensor or len(node.all_input_nodes) != 2:
        return
    layer, bias = sorted(node.all_input_nodes, key=lambda operand: operand.op == "get_attr")
    if layer.target is not aten.linear.default or layer.args[2] or len(layer.users) > 1:
        return
    if (value := new.get_constant(bias)) is not None and value.shape == new.examples[layer].shape[-1:]:
        with new.graph.inserting_before(layer):
            layer.update_arg(2, new.copy_bias(bias))
        node.replace_all_uses_with(layer)


def _flatten_table(new: GraphConstruction, node: fx.Node) -> None:
    """Store an LSTM's (directions, rows, columns) as a matrix, so that each row gets a scale."""
    value = new.get_constant(node)
    if (
        value is None
        or value.ndim != 3
        or not any(getattr(x.target, "__name__", "") in ("LSTM", "GRU", "RNN") for x in node.users)
    ):
        return
    new.tensors[str(node.target)] = value.flatten(0, 1)
    with new.graph.inserting_after(node):
        view = new.add_call(aten.view.default, node, list(value.shape))
    node.replace_all_uses_with(view, lambda user: user is not view)


def _share_transposes(new: GraphConstruction, model: onnx.ModelProto) -> None:
    """Store a matrix once, if it is still needed in both layouts. It then runs in float."""
    transpose = onnx.helper.make_node("Transpose", ["x"], ["y"], perm=[1, 0])
    for stored, derived in new.transposes.items():
        if stored.users and derived.users and new.tensors[str(stored.target)].T.equal(new.tensors[str(derived.target)]):
            with new.graph.inserting_after(derived):
                derived.replace_all_uses_with(new.add_call(NodeFunction(transpose, model), stored))
            new.graph.erase_node(derived)
            del new.tensors[str(derived.target)]
