"""Recognizes attention that an exporter has written out as MatMul and Softmax nodes."""

from functools import partial
from typing import Any, cast

import torch
from torch import fx

from onnxpress.exporters.frontends.onnx_model.interpreter import NodeFunction, matches_results
from onnxpress.exporters.frontends.onnx_model.lowering import GraphConstruction

aten = torch.ops.aten


def recognize_attention(new: GraphConstruction, node: fx.Node) -> None:
    """If `node` ends `softmax(query @ key * scale + mask) @ value`, replace it by the ATen operator for that."""
    if not (_is_operator(node, "MatMul") and node.meta["rank"] == 4 and _is_operator(node.args[0], "Softmax")):
        return
    softmax, value = cast(tuple[Any, Any], node.args)
    scores, mask = softmax.args[0], None
    if scores.target is aten.add.Tensor:
        scores, mask = sorted(scores.args, key=lambda x: not _is_operator(_strip_scale(new, x)[0], "MatMul"))
    product, scale = _strip_scale(new, scores)
    if not _is_operator(product, "MatMul") or len(softmax.users) > 1:
        return
    (query, query_scale), (key, key_scale) = (_strip_scale(new, operand) for operand in product.args)
    with new.graph.inserting_before(node):
        operands = query, new.add_call(aten.transpose.int, key, 2, 3), value, mask
        fused = new.add_call(aten.scaled_dot_product_attention.default, *operands)
    fused.kwargs = {"scale": scale * query_scale * key_scale}
    has_heads = all(new.examples[operand].ndim == 4 for operand in (query, key, value))
    if has_heads and matches_results(partial(new.evaluate, fused), [new.examples[node]]):
        new.examples[fused], fused.meta["rank"] = new.examples[node], 4
        node.replace_all_uses_with(fused)


def _is_operator(node: Any, op_type: str) -> bool:
    return isinstance(node.target, NodeFunction) and node.target.node.op_type == op_type


def _strip_scale(new: GraphConstruction, node: Any) -> tuple[Any, float]:
    """The value that `node` multiplies or divides by a constant number, and that factor."""
    is_division = _is_operator(node, "Div")
    if is_division or node.target is aten.mul.Tensor:
        x, factor = node.args if is_division or node.args[1].op == "get_attr" else node.args[::-1]
        if (value := new.get_constant(factor)) is not None and value.numel() == 1:
            return x, float(1 / value if is_division else value)
    return node, 1.0
