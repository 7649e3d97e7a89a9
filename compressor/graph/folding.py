"""Function-preserving rewrites, applied while tracing, that leave each layer with one stored weight."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor, fx

from onnxpress.compressor.graph.layers import CONVOLUTIONS, GATE_META_KEY, LAYER_KINDS, TRANSPOSED_CONVOLUTIONS
from onnxpress.compressor.graph.model_graph import get_arguments
from onnxpress.compressor.graph.operators import BATCH_NORM

aten = torch.ops.aten
_MATRIX_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.addmm.default)


def canonicalize_graph(fx_graph: fx.Graph, tensors: dict[str, Any]) -> None:
    """Rewrite `fx_graph` and `tensors` in place."""
    for rewrite in (
        _drop_identity,
        _expand_embedding_bag,
        _convert_matmul_to_linear,
        _fold_computed_weight,
        _fold_batch_norm,
        _fold_channel_affine,
        _fold_gate_bias,
    ):
        for node in list(fx_graph.nodes):
            if node.op == "call_function" and node.users:
                rewrite(node, tensors)
        fx_graph.eliminate_dead_code()
    used_names = {node.target for node in fx_graph.find_nodes(op="get_attr", sort=False)}
    for name in tensors.keys() - used_names:
        del tensors[name]


def _drop_identity(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Remove copies and disabled dropout. They are no-ops in a functional graph, but would block a fusion."""
    is_identity = node.target in (aten.alias.default, aten.detach.default) or (
        node.target is aten.clone.default and not node.kwargs
    )
    if node.target is aten.slice.Tensor:
        call = get_arguments(node)
        is_identity = call["start"] in (0, None) and call["end"] in (None, sys.maxsize) and call["step"] == 1
    if is_identity or (node.target in (aten.dropout.default, aten.feature_dropout.default) and not node.args[2]):
        node.replace_all_uses_with(node.all_input_nodes[0])


def _expand_embedding_bag(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Rewrite bags of equal size as a lookup and a reduction. The exporter would write a slow loop."""
    if getattr(node.target, "overloadpacket", None) is not aten.embedding_bag or any(x.args[1] for x in node.users):
        return
    call = get_arguments(node)
    offsets, weights = call["offsets"], call["per_sample_weights"]
    if offsets.target is not aten.arange.start_step or offsets.args[0] != 0 or call["include_last_offset"]:
        return
    if call.get("padding_idx") is not None:
        return
    add_node, shape = node.graph.call_function, [-1, offsets.args[2]]
    with node.graph.inserting_before(node):
        rows = add_node(
            aten.embedding.default, (call["weight"], add_node(aten.reshape.default, (call["indices"], shape)))
        )
        if weights is not None:
            rows = add_node(aten.mul.Tensor, (rows, add_node(aten.reshape.default, (weights, [*shape, 1]))))
        reduced = add_node((aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)[call["mode"]], (rows, [1]))
    reduced.meta["rank"] = 2
    for user in list(node.users):
        user.replace_all_uses_with(reduced)


def _convert_matmul_to_linear(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Rewrite `x @ matrix` with a constant matrix as a linear layer."""
    if node.target not in _MATRIX_PRODUCTS or node.kwargs:
        return
    *bias, x, matrix = node.args
    assert isinstance(matrix, fx.Node)
    value = _evaluate_constant(matrix, tensors)
    if value is None or value.ndim != 2:
        return
    if matrix.target in (aten.t.default, aten.numpy_T.default) or (
        matrix.target is aten.transpose.int and sorted(axis % 2 for axis in matrix.args[1:]) == [0, 1]  # type: ignore[operator]
    ):
        weight = matrix.all_input_nodes[0]
    else:
        with node.graph.inserting_after(matrix):
            weight = next((n for n in matrix.users if n.target is aten.t.default and n is matrix.next), None) or (
                node.graph.call_function(aten.t.default, (matrix,))
            )
    node.target, node.args = aten.linear.default, (x, weight, *bias)


def _fold_computed_weight(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Store a weight or bias that is computed from parameters alone, as by weight norm or a pruning mask."""
    if node.target not in LAYER_KINDS:
        return
    for role in ("weight", "bias"):
        operand = get_arguments(node).get(role)
        if operand is None or operand.op == "get_attr" or (value := _evaluate_constant(operand, tensors)) is None:
            continue
        origin = operand
        while origin.op != "get_attr" and origin.all_input_nodes:
            origin = origin.all_input_nodes[0]
        operand.replace_all_uses_with(_add_tensor(node.graph, tensors, f"{origin.target}_baked", value.contiguous()))


def _fold_batch_norm(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Merge BatchNorm into the layer before it, where nothing else reads that layer's result or weight."""
    if node.target is not BATCH_NORM or any(user.args[1] != 0 for user in node.users):
        return
    norm = get_arguments(node)
    layer = norm["input"]
    is_batched_linear = layer.target is aten.linear.default and layer.meta["rank"] == 2
    if len(layer.users) > 1 or not (is_batched_linear or layer.target in CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
        return
    call = get_arguments(layer)
    parameters = [n for n in (call["weight"], call["bias"]) if n is not None]
    if any(n.op != "get_attr" or len(n.users) > 1 for n in parameters):
        return
    if any(n.op != "get_attr" for n in node.all_input_nodes if n is not layer):
        return

    def get_tensor(source: fx.Node | None, default: float) -> Any:
        return default if source is None else tensors[str(source.target)].double()

    gain = get_tensor(norm["weight"], 1.0) * torch.rsqrt(get_tensor(norm["running_var"], 1.0) + norm["eps"])
    bias = (get_tensor(call["bias"], 0.0) - get_tensor(norm["running_mean"], 0.0)) * gain + get_tensor(
        norm["bias"], 0.0
    )
    weight = get_tensor(call["weight"], 0.0)
    if layer.target in TRANSPOSED_CONVOLUTIONS:  # (groups * inputs, outputs, ...)
        groups = call["groups"]
        scaled = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].numel()) * gain.view(groups, 1, -1, 1)
    else:
        scaled = weight.flatten(1) * gain[:, None]
    name = call["weight"].target
    tensors[name] = scaled.reshape(weight.shape).float()
    _set_bias(layer, tensors, bias.float())
    for user in list(node.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(layer)
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def _fold_channel_affine(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Merge a constant factor or offset per channel into the convolution before it, as of a frozen BatchNorm."""
    if node.target not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs or len(node.all_input_nodes) != 2:
        return
    layer, other = sorted(node.all_input_nodes, key=lambda operand: operand.target not in CONVOLUTIONS)
    if layer.target not in CONVOLUTIONS or len(layer.users) > 1:
        return
    call = get_arguments(layer)
    if any(n.op != "get_attr" or len(n.users) > 1 for n in (call["weight"], call["bias"]) if n is not None):
        return
    name, constant = call["weight"].target, _evaluate_constant(other, tensors, depth=8)
    weight = tensors[name]
    if constant is None or layer.meta["rank"] != weight.ndim or constant.ndim > weight.ndim:
        return
    shape = (1,) * (weight.ndim - constant.ndim) + tuple(constant.shape)
    if shape[1] != constant.numel() or shape[1] not in (1, len(weight)):
        return
    bias, values = tensors[call["bias"].target] if call["bias"] else weight.new_zeros(len(weight)), constant.flatten()
    if node.target is aten.mul.Tensor:
        tensors[name] = weight * values.view(-1, *[1] * (weight.ndim - 1))
    _set_bias(layer, tensors, bias * values if node.target is aten.mul.Tensor else bias + values)
    node.replace_all_uses_with(layer)
    node.graph.erase_node(node)


def _set_bias(layer: fx.Node, tensors: dict[str, Any], bias: Tensor) -> None:
    call = get_arguments(layer)
    if call["bias"] is None:
        call["bias"] = _add_tensor(layer.graph, tensors, call["weight"].target.removesuffix("weight") + "bias", bias)
    else:
        tensors[call["bias"].target] = bias
    layer.args, layer.kwargs = tuple(call.values()), {}


def _fold_gate_bias(node: fx.Node, tensors: dict[str, Any]) -> None:
    """Merge the constant that a highway gate adds before its sigmoid into the layer's bias."""
    sign = (node.target is aten.add.Tensor) - (node.target is aten.sub.Tensor)
    if not sign or node.kwargs or not isinstance(offset := node.args[1], float):
        return
    (layer,) = node.all_input_nodes
    if (
        layer.target not in LAYER_KINDS
        or len(layer.users) > 1
        or {u.target for u in node.users} != {aten.sigmoid.default}
    ):
        return
    bias = get_arguments(layer).get("bias")
    if bias is not None and bias.op == "get_attr" and len(bias.users) == 1:
        tensors[bias.target] = tensors[bias.target] + sign * offset
        layer.meta[GATE_META_KEY] = True
        node.replace_all_uses_with(layer)


def _evaluate_constant(node: fx.Node, tensors: dict[str, Any], depth: int = 32) -> Any:
    """The value of `node` if it is computed from stored tensors within `depth` operators, otherwise None."""
    if node.op == "get_attr":
        return tensors[str(node.target)]
    if node.op != "call_function" or depth == 0:
        return None
    operands = {}
    for source in node.all_input_nodes:
        operands[source] = _evaluate_constant(source, tensors, depth - 1)
        if operands[source] is None:
            return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), operands.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _add_tensor(fx_graph: fx.Graph, tensors: dict[str, Any], name: str, value: Tensor) -> fx.Node:
    while name in tensors:
        name += "_"
    tensors[name] = value
    with fx_graph.inserting_after(fx_graph.find_nodes(op="placeholder")[-1]):
        return fx_graph.get_attr(name)
