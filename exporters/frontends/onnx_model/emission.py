"""Writes a converted graph back as a `ModelTemplate`: the user's own nodes, with those that passes have added."""

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import fx

from onnxpress.compressor.graph.layers import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, Layer
from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments
from onnxpress.compressor.graph.operators import multi_head_attention, pad_implicitly
from onnxpress.exporters.frontends.onnx_model.interpreter import NodeFunction, to_numpy
from onnxpress.exporters.frontends.onnx_model.loading import is_float16
from onnxpress.exporters.frontends.onnx_model.lowering import ONNX_META_KEY
from onnxpress.exporters.frontends.onnx_model.protos import copy_node, get_attributes
from onnxpress.exporters.frontends.template import ModelTemplate

aten = torch.ops.aten


_SAME_OPERANDS: dict[object, str] = {
    aten.add.Tensor: "Add",
    aten.mul.Tensor: "Mul",
    aten.adaptive_avg_pool2d.default: "GlobalAveragePool",
}


def emit_template(
    source: onnx.ModelProto,
    graph: ModelGraph,
    layers: Sequence[Layer],
    tracked_nodes: Iterable[fx.Node],
    allows_contrib_operators: bool,
) -> ModelTemplate:
    """The inputs, outputs, opsets and metadata are those of `source`."""
    weight_names = [name for layer in layers for name in (layer.name, layer.bias) if name]
    emitter = _Emitter(graph, weight_names)
    emitter.names |= {node: value.name for node, value in zip(graph.inputs, source.graph.input, strict=True)}
    for node in graph.nodes:
        emitter.names[node] = emitter.emit_node(node)
    for node, value in zip(graph.outputs, source.graph.output, strict=True):
        options: dict[str, Any] = {"to": onnx.TensorProto.FLOAT16} if is_float16(value) else {}
        if (name := emitter.get_name(node)) != value.name:
            emitter.nodes.append(
                onnx.helper.make_node("Cast" if options else "Identity", [name], [value.name], **options)
            )
    weights = [
        onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, graph.tensors[x].shape) for x in weight_names
    ]
    inputs, outputs = [*source.graph.input, *weights], source.graph.output
    emitted = onnx.helper.make_graph(emitter.nodes, source.graph.name or "graph", inputs, outputs, emitter.initializers)
    fields: dict[str, Any] = {descriptor.name: content for descriptor, content in source.ListFields()}
    model = ir.from_proto(onnx.ModelProto(**fields | {"graph": emitted}))
    if allows_contrib_operators:
        model.opset_imports.setdefault("com.microsoft", 1)
    passes.DeduplicateInitializersPass()(model)
    return ModelTemplate(graph, layers, model, {node: emitter.names[node] for node in tracked_nodes})


class _Emitter:
    """Collects ONNX nodes. `names` has the ONNX value of each emitted `fx.Node`, or a tuple of them."""

    def __init__(self, graph: ModelGraph, weight_names: Collection[str]) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.names: dict[fx.Node, Any] = {
            node: node.target for node in graph.fx_graph.find_nodes(op="get_attr") if node.target in weight_names
        }
        self._unused_names = (f"onnxpress.{index}" for index in itertools.count())

    def get_name(self, node: Any) -> str:
        if node is not None and node not in self.names:
            self.names[node] = self._add_constant(to_numpy(self._graph.tensors[node.target]))
        return "" if node is None else self.names[node]

    def emit_node(self, node: fx.Node) -> Any:
        arguments: Any = node.args
        if node.target is operator.getitem:
            return self.names[arguments[0]][arguments[1]]
        if node.target in (pad_implicitly, aten.squeeze.dim):
            return self.get_name(arguments[0])
        if isinstance(node.target, NodeFunction):
            outputs = [name and next(self._unused_names) for name in node.target.node.output]
            self.nodes.append(copy_node(node.target.node, list(map(self.get_name, arguments)), outputs))
            return outputs[0] if len(outputs) == 1 else outputs
        return self._emit_aten(node, *fx.node.map_arg(arguments, self.get_name))

    def _emit_aten(self, node: fx.Node, x: Any, *others: Any) -> str:
        add, target, original = self._add_node, node.target, cast(onnx.NodeProto, node.meta.get(ONNX_META_KEY))
        if target in _SAME_OPERANDS:
            return add(_SAME_OPERANDS[target], x, *(name for name in others if isinstance(name, str)))
        if target is aten.linear.default:
            return self._emit_linear(len(self._graph.shapes.get(node, ())), x, *others)
        if target in CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS:
            attributes = get_attributes(original) | {"group": get_arguments(node)["groups"]}
            return add(original.op_type, x, *filter(None, others[:2]), **attributes)
        if target is aten.embedding.default:
            return add("Gather", x, others[0])
        if target is aten.hardtanh.default:
            return add("Clip", x, *(self._add_constant(np.float32(bound)) for bound in others))
        if target is aten.view.default:
            return add("Reshape", x, self._add_constant(others[0]))
        if target is aten.to.dtype:
            return add("Cast", x, to=onnx.TensorProto.FLOAT)
        if target is aten.transpose.int:
            return add("Transpose", x, perm=[0, 1, 3, 2])
        if target is aten.upsample_bilinear2d.vec:
            return add("Resize", x, "", "", self._add_constant(others[0]), mode="linear", axes=[2, 3])
        if target is aten.scaled_dot_product_attention.default:
            return self._emit_plain_attention(cast(float, node.kwargs["scale"]), x, *others)
        if target is multi_head_attention:
            key, value, mask, head_size, scale = others
            masks = ["", add("Cast", mask, to=onnx.TensorProto.INT32)] if mask else []
            options = {"num_heads": self._graph.shapes[node][2] // head_size, "scale": scale, "domain": "com.microsoft"}
            return add("MultiHeadAttention", x, key, value, *masks, **options)
        return add(original.op_type, *(x if isinstance(x, list) else [x]), **get_attributes(original))

    def _emit_linear(self, rank: int, x: str, weight: str, bias: str | None = None) -> str:
        if rank == 2:
            return self._add_node("Gemm", x, weight, *filter(None, [bias]), transB=1)
        product = self._add_node("MatMul", x, self._add_node("Transpose", weight, perm=[1, 0]))
        return self._add_node("Add", product, bias) if bias else product

    def _emit_plain_attention(self, scale: float, query: str, key: str, value: str, mask: str | None) -> str:
        add = self._add_node
        product = add("MatMul", query, add("Transpose", key, perm=[0, 1, 3, 2]))
        scores = add("Mul", product, self._add_constant(np.float32(scale)))
        return add("MatMul", add("Softmax", add("Add", scores, mask) if mask else scores), value)

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name := next(self._unused_names)], **attributes))
        return name

    def _add_constant(self, values: Any) -> str:
        self.initializers.append(onnx.numpy_helper.from_array(np.asarray(values), name := next(self._unused_names)))
        return name
