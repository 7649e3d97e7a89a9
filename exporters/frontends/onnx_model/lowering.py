"""Lowers the ONNX nodes that compression reasons about to the ATen operators that `compressor` matches.

Each function returns the new `fx.Node`, or None to leave the node to the interpreter.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import onnx
import torch
from torch import fx

from onnxpress.compressor.graph.layers import TRANSPOSED_CONVOLUTIONS
from onnxpress.compressor.graph.operators import pad_implicitly
from onnxpress.exporters.frontends.onnx_model.interpreter import matches_results
from onnxpress.exporters.frontends.onnx_model.operators import compute_pads, pad_spatially
from onnxpress.exporters.frontends.onnx_model.protos import get_attributes

aten = torch.ops.aten
ONNX_META_KEY = "onnx"
"""In a lowered node's `meta`: the ONNX node whose operator and attributes it is written back with."""
_PLAIN_OPERATORS = {
    "Add": aten.add.Tensor,
    "Mul": aten.mul.Tensor,
    **{name: getattr(aten, name.lower()).default for name in ("Relu", "Sigmoid", "Tanh", "HardSwish")},
}


class GraphConstruction:
    """An `fx.Graph` under construction, with each node's value on the example inputs."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.tensors: dict[str, Any] = {}
        self.examples: dict[fx.Node, Any] = {}
        self.transposes: dict[fx.Node, fx.Node] = {}

    def add_constant(self, name: str, value: Any) -> fx.Node:
        while name in self.tensors:
            name += "_"
        node = self.graph.create_node("get_attr", name, name="constant")
        self.tensors[name] = self.examples[node] = value
        return node

    def add_call(self, target: Any, *arguments: Any) -> fx.Node:
        return self.graph.create_node(
            "call_function", target, arguments, name=target.__name__.partition(".")[0].lower()
        )

    def get_constant(self, node: fx.Node | None) -> Any:
        """The float32 tensor that `node` stores, or None."""
        value = self.examples[node] if node and node.op == "get_attr" else None
        return value if getattr(value, "dtype", None) == torch.float32 else None

    def copy_bias(self, node: fx.Node | None) -> fx.Node | None:
        """Exporters share equal biases between layers, but calibration adjusts each on its own."""
        return self.add_constant(str(node.target), self.examples[node]) if node and node.op == "get_attr" else node

    def transpose_constant(self, node: fx.Node) -> fx.Node:
        """A matrix that is read in both layouts, as a tied embedding is, stays one tensor."""
        if node not in self.transposes:
            transposed = self.add_constant(f"{node.target}.T", self.examples[node].T.contiguous())
            self.transposes |= {node: transposed, transposed: node}
        return self.transposes[node]

    def evaluate(self, node: fx.Node) -> Any:
        if node in self.examples:
            return self.examples[node]
        return cast(Any, node.target)(*fx.node.map_arg(node.args, self.evaluate), **node.kwargs)


def _lower_convolution(new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, *parameters: Any) -> Any:
    weight, bias = (*parameters, None)[:2]
    if (kernel := new.get_constant(weight)) is None:
        return None
    rank = kernel.ndim - 2
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = compute_pads(new.examples[x].shape[2:], kernel.shape[2:], attributes)
    if pads[:rank] != pads[rank:] or attributes.get("auto_pad", "").startswith("SAME"):
        pad = partial(pad_spatially, kernel=kernel.shape[2:], attributes=attributes)
        x, pads = new.add_call(pad_implicitly, x, pad), [0] * rank
    target = getattr(aten, f"conv{rank}d").default
    return new.add_call(
        target, x, weight, new.copy_bias(bias), strides, pads[:rank], dilations, attributes.get("group", 1)
    )


def _lower_transposed(new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, *parameters: Any) -> Any:
    weight, bias = (*parameters, None)[:2]
    if (kernel := new.get_constant(weight)) is None:
        return None
    rank = kernel.ndim - 2
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = (attributes.get(name, [0] * rank)[:rank] for name in ("pads", "output_padding"))
    target = TRANSPOSED_CONVOLUTIONS[rank - 1]
    return new.add_call(
        target, x, weight, new.copy_bias(bias), strides, pads, extra, attributes.get("group", 1), dilations
    )


def _lower_product(
    new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, matrix: fx.Node, bias: Any = None
) -> Any:
    if getattr(new.get_constant(matrix), "ndim", 0) != 2 or attributes.get("transA") or new.examples[x].ndim < 2:
        return None
    weight = matrix if attributes.get("transB") else new.transpose_constant(matrix)
    if bias:
        if (value := new.get_constant(bias)) is None or value.shape[:-1].numel() > 1:
            return None
        bias = new.add_constant(str(bias.target), value.flatten().expand(len(new.examples[weight])).clone())
    return new.add_call(aten.linear.default, x, weight, bias)


def _lower_gather(new: GraphConstruction, attributes: dict[str, Any], table: fx.Node, indices: fx.Node) -> Any:
    is_table = getattr(new.get_constant(table), "ndim", 0) == 2 and not attributes.get("axis")
    return new.add_call(aten.embedding.default, table, indices) if is_table else None


def _lower_batch_norm(new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, *parameters: fx.Node) -> Any:
    scale, bias, mean, variance = values = list(map(new.get_constant, parameters))
    if any(value is None for value in values):
        return None
    gain, shape = scale / (variance + attributes.get("epsilon", 1e-5)).sqrt(), [-1] + [1] * (new.examples[x].ndim - 2)
    scaled = new.add_call(aten.mul.Tensor, x, new.add_constant(str(parameters[0].target), gain.view(shape)))
    offset = new.add_constant(str(parameters[1].target), (bias - mean * gain).view(shape))
    return new.add_call(aten.add.Tensor, scaled, offset)


def _lower_clip(new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, *bounds: fx.Node) -> Any:
    values = [value for value in map(new.get_constant, bounds) if value is not None]
    return new.add_call(aten.hardtanh.default, x, *map(float, values)) if len(values) == 2 else None


def _lower_pool(target: Any, new: GraphConstruction, attributes: dict[str, Any], x: fx.Node) -> Any:
    pads = attributes.get("pads", [0] * 4)
    if (
        len(attributes["kernel_shape"]) != 2
        or pads[:2] != pads[2:]
        or attributes.get("auto_pad", "").startswith("SAME")
    ):
        return None
    ceil_mode = bool(attributes.get("ceil_mode"))
    is_max = target is aten.max_pool2d.default
    options = (
        (attributes.get("dilations", [1, 1]), ceil_mode)
        if is_max
        else (ceil_mode, bool(attributes.get("count_include_pad")))
    )
    return new.add_call(target, x, attributes["kernel_shape"], attributes.get("strides", [1, 1]), pads[:2], *options)


def _lower_global_pool(new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, axes: Any = ...) -> Any:
    is_global = axes is ... or (axes and axes.op == "get_attr" and sorted((new.examples[axes] % 4).tolist()) == [2, 3])
    return (
        new.add_call(aten.adaptive_avg_pool2d.default, x, [1, 1]) if is_global and new.examples[x].ndim == 4 else None
    )


def _lower_flatten(new: GraphConstruction, attributes: dict[str, Any], x: fx.Node, *shape: fx.Node) -> Any:
    """After a global pool, the width is known whatever the input's size."""
    is_pooled = x.target is aten.adaptive_avg_pool2d.default
    return new.add_call(aten.view.default, x, [-1, new.examples[x].shape[1]]) if is_pooled else None


def _lower_plain(target: Any, new: GraphConstruction, attributes: dict[str, Any], *operands: fx.Node) -> Any:
    return new.add_call(target, *operands)


LOWERINGS: dict[str, Callable[..., fx.Node | None]] = {
    **{name: partial(_lower_plain, target) for name, target in _PLAIN_OPERATORS.items()},
    **dict.fromkeys(("Gemm", "MatMul"), _lower_product),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _lower_global_pool),
    **dict.fromkeys(("Flatten", "Reshape"), _lower_flatten),
    "AveragePool": partial(_lower_pool, aten.avg_pool2d.default),
    "BatchNormalization": _lower_batch_norm,
    "Clip": _lower_clip,
    "Concat": lambda new, attributes, *parts: new.add_call(aten.cat.default, list(parts), attributes["axis"]),
    "Conv": _lower_convolution,
    "ConvTranspose": _lower_transposed,
    "Gather": _lower_gather,
    "MaxPool": partial(_lower_pool, aten.max_pool2d.default),
}


def lower_node(new: GraphConstruction, node: onnx.NodeProto, operands: Sequence[Any], expected: Any) -> fx.Node | None:
    """The ATen form of `node`, if it has one that gives the `expected` result on the example."""
    is_float = getattr(expected, "dtype", None) == torch.float32
    if node.domain or len(node.output) > 1 or not is_float or node.op_type not in LOWERINGS:
        return None
    lowered = LOWERINGS[node.op_type](new, get_attributes(node), *operands)
    if lowered is None or not matches_results(partial(new.evaluate, lowered), [expected]):
        return None
    lowered.meta[ONNX_META_KEY] = node
    return lowered
