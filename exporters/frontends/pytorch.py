"""Exports a `ModelGraph` as a `ModelTemplate`, with `torch.onnx.export`."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, fx

from onnxpress.compressor.graph.diagnostics import explain_failure
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.graph.operators import multi_head_attention
from onnxpress.compressor.graph.tracing import make_dynamic_shapes, silence_torch
from onnxpress.exporters.frontends.cleanup import simplify_model
from onnxpress.exporters.frontends.size_checks import insert_size_checks
from onnxpress.exporters.frontends.template import ModelTemplate
from onnxpress.runtime.metadata import PRODUCER
from onnxpress.runtime.tensor_spec import DynamicAxes

aten = torch.ops.aten
_MAX_SIZE_NAME_LENGTH = 16
IR_VERSION = 10  # The newest that onnxruntime 1.19 loads.


def export_template(
    graph: ModelGraph, layers: Sequence[Layer], tracked_nodes: Iterable[fx.Node], opset: int, fuses_attention: bool
) -> ModelTemplate:
    """Export `graph`. Weights become inputs, which escape constant folding; `tracked_nodes` become temporary outputs.

    Args:
        fuses_attention: Write attention as onnxruntime's MultiHeadAttention.
    """
    weight_inputs = [name for layer in layers for name in (layer.name, layer.bias) if name]
    tracked_nodes = list(tracked_nodes)
    inner = [node for node in tracked_nodes if node not in graph.inputs and node not in graph.outputs]
    weights = tuple(_to_row_major(graph.tensors[name]) for name in weight_inputs)
    offset = int(graph.is_per_call)
    dynamic_axes = tuple({axis - offset: name for axis, name in axes.items()} for axes in graph.dynamic_axes)
    try:
        with silence_torch():
            program = torch.export.export(
                _make_module_with_weight_inputs(graph, weight_inputs, inner, fuses_attention),
                tuple(x[0] if offset else x for x in graph.example_inputs) + weights,
                dynamic_shapes=make_dynamic_shapes(dynamic_axes) + (None,) * len(weight_inputs),
            )
            exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
            assert exported is not None
            model = exported.model
            simplify_model(model)
    except Exception as error:  # The exporter wraps each failure in several layers of its own.
        raise explain_failure("torch.onnx.export cannot export", error, graph.nodes) from error

    onnx_graph = model.graph
    output_count = len(graph.outputs)
    values = dict(zip([*graph.outputs, *inner], onnx_graph.outputs, strict=True))
    values |= dict(zip(graph.inputs, onnx_graph.inputs, strict=False))
    tracked_values = {node: _skip_identity(values[node]) for node in tracked_nodes}
    while len(onnx_graph.outputs) > output_count:
        onnx_graph.outputs.pop()
    passes.RemoveUnusedNodesPass()(model)
    name_inputs_and_outputs(onnx_graph, [*graph.input_names, *weight_inputs, *graph.output_names])
    name_dynamic_axes(onnx_graph, dynamic_axes)
    for onnx_node in onnx_graph:
        _use_global_pooling(onnx_node)
    for axes, value in zip(dynamic_axes if graph.size_limits else (), onnx_graph.inputs, strict=False):
        limits = {axis: (name, graph.size_limits[name]) for axis, name in axes.items() if name in graph.size_limits}
        checked = insert_size_checks(onnx_graph, value, limits)
        tracked_values |= {node: checked for node, tracked in tracked_values.items() if tracked is value}
    model.ir_version, model.producer_name = IR_VERSION, PRODUCER
    model.metadata_props.clear()
    return ModelTemplate(graph, layers, model, {node: str(value.name) for node, value in tracked_values.items()})


def _make_module_with_weight_inputs(
    graph: ModelGraph, weight_inputs: Sequence[str], tracked_nodes: Sequence[fx.Node], fuses_attention: bool
) -> fx.GraphModule:
    fx_graph = fx.Graph()
    copies = {node: fx_graph.placeholder(f"input_{i}") for i, node in enumerate(graph.inputs)}
    placeholders = {name: fx_graph.placeholder(f"slot_{i}") for i, name in enumerate(weight_inputs)}
    call_inputs = dict(copies) if graph.is_per_call else {}
    copies |= {node: fx_graph.call_function(aten.unsqueeze.default, (x, 0)) for node, x in call_inputs.items()}
    for node in graph.fx_graph.nodes:
        if node.op == "get_attr" and node.target in placeholders:
            copies[node] = placeholders[node.target]
        elif node.target is aten.squeeze.dim and node.args[0] in call_inputs and node.args[1] == 0:
            copies[node] = call_inputs[node.all_input_nodes[0]]
        elif node.op in ("get_attr", "call_function"):
            copies[node] = fx_graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
            if fuses_attention and node.target is multi_head_attention:
                copies[node].target = _emit_contrib_attention
            elif node.target is aten.group_norm.default:
                copies[node].target = _emit_group_norm
    fx_graph.output(tuple(copies[node] for node in [*graph.outputs, *tracked_nodes]))
    attributes = {name: _to_row_major(t) if isinstance(t, Tensor) else t for name, t in graph.tensors.items()}
    return fx.GraphModule(attributes, fx_graph).eval()


def _to_row_major(tensor: Tensor) -> Tensor:
    """Channels-last weights make the exporter write gathers for pools, and fail on `view`.

    `contiguous` alone keeps the strides of axes of size 1, from which torch still infers channels-last.
    """
    return tensor.contiguous().view(-1).view(tensor.shape).detach()


def _emit_contrib_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding_mask: Tensor | None,
    head_size: int,
    scale: float,
    key_sizes: Tensor | None = None,
) -> Tensor:
    head_count, optional_inputs = (
        query.shape[2] // head_size,
        [] if padding_mask is None else [None, padding_mask.int()],
    )
    if key_sizes is not None:  # Tokens are merged only where there is no padding.
        optional_inputs = [
            None,
            None,
            key_sizes.log().transpose(1, 2)[:, None].expand(-1, head_count, query.shape[1], -1),
        ]
    return torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        [query, key, value, *optional_inputs],
        {"num_heads": head_count, "scale": scale},
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )


def _emit_group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: object
) -> Tensor:
    """onnxruntime has a kernel for InstanceNormalization, but runs GroupNormalization as a dozen operators."""
    if groups == x.shape[1] and x.ndim > 2 and weight is not None and bias is not None:
        return torch.nn.functional.instance_norm(x, weight=weight, bias=bias, eps=eps)
    ones, shape = x.new_ones(groups), (-1, *[1] * (x.ndim - 2))
    y = torch.nn.functional.instance_norm(x.reshape(x.shape[0], groups, -1), weight=ones, bias=0 * ones, eps=eps)
    y = y.reshape(x.shape) if weight is None else y.reshape(x.shape) * weight.view(shape)
    return y if bias is None else y + bias.view(shape)


def _skip_identity(value: ir.Value) -> ir.Value:
    producer = value.producer()
    if producer and producer.op_type == "Identity" and producer.inputs[0]:
        return _skip_identity(producer.inputs[0])
    return value


def name_inputs_and_outputs(onnx_graph: ir.Graph, names: Sequence[str]) -> None:
    """Assign `names` to the graph's inputs and outputs, and rename any other value that has one of them."""
    names_by_value = dict(zip([*onnx_graph.inputs, *onnx_graph.outputs], names, strict=True))
    for value in [
        *onnx_graph.initializers.values(),
        *(value for node in onnx_graph.all_nodes() for value in node.outputs),
    ]:
        if value not in names_by_value and value.name in names:
            value.name = f"{value.name}.inner"
    for value, name in names_by_value.items():
        value.name = name


def name_dynamic_axes(onnx_graph: ir.Graph, dynamic_axes: DynamicAxes) -> None:
    """The exporter names any other size by its formula, which is dropped if it is long."""
    inputs = zip(onnx_graph.inputs, dynamic_axes, strict=False)
    names = {value.shape[axis]: name for value, axes in inputs for axis, name in axes.items() if value.shape}
    for value in [*onnx_graph.inputs, *onnx_graph.outputs, *(value for node in onnx_graph for value in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else names.get(n, _shorten_size(n)) for n in value.shape])
    for value, axes in zip(onnx_graph.inputs, dynamic_axes, strict=False):  # The trace may have equated two axes.
        value.shape = ir.Shape([axes.get(axis, n) for axis, n in enumerate(value.shape or ())])


def _shorten_size(size: ir.SymbolicDim) -> ir.SymbolicDim | None:
    return size if len(size.value or "") <= _MAX_SIZE_NAME_LENGTH else None


def _use_global_pooling(node: ir.Node) -> None:
    """The exporter writes a global pool as ReduceMean, which onnxruntime has no int8 or blocked kernel for."""
    if node.op_type != "ReduceMean" or len(node.inputs) != 2 or not node.attributes.get_int("keepdims", 1):
        return
    source, axes = node.inputs
    if source and source.shape and len(source.shape) == 4 and source.dtype == ir.DataType.FLOAT and axes:
        constant = ir.convenience.get_const_tensor(axes)
        if constant is not None and sorted(constant.numpy() % 4) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            node.attributes.clear()
            node.resize_inputs(1)
