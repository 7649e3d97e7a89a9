"""Traces one call of a transformers model to ONNX, with each parameter as one untouched initializer."""

import copy
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18 as op
from onnxscript import rewriter
from onnxscript.function_libs.torch_lib.ops import core as translations
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onnxpress.compressor.graph.diagnostics import explain_failure
from onnxpress.compressor.graph.tracing import make_dynamic_shapes, silence_torch
from onnxpress.exporters.frontends.cleanup import simplify_model
from onnxpress.exporters.frontends.pytorch import name_dynamic_axes, name_inputs_and_outputs
from onnxpress.exporters.generative.attention_interface import register_placeholder_attention
from onnxpress.exporters.generative.graph_edits import find_producer
from onnxpress.exporters.generative.signatures import Signature

aten = torch.ops.aten


class _FlatModule(nn.Module):
    """Takes and returns tuples, in the order of the signature's inputs and of `output_names`."""

    def __init__(self, model: nn.Module, signature: Signature, output_names: list[str]) -> None:
        super().__init__()
        self.model, self._signature, self._output_names = model, signature, output_names

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        outputs = self._signature.call(self.model, dict(zip(self._signature.example_inputs, inputs, strict=True)))
        return tuple(outputs[name] for name in self._output_names)


def trace_graph(model: nn.Module, signature: Signature, opset: int) -> ir.Model:
    """Export `signature.call`. Attention is left as placeholder nodes. The parameters share `model`'s memory."""
    output_names = list(signature.call(model, signature.example_inputs))
    module = _FlatModule(_copy_for_tracing(model), signature, output_names).eval()
    dynamic_axes = tuple(signature.dynamic_axes[name] for name in signature.example_inputs)
    try:
        with silence_torch():
            program = torch.export.export(
                module,
                (tuple(signature.example_inputs.values()),),
                dynamic_shapes=(make_dynamic_shapes(dynamic_axes),),
            )
            exported = torch.onnx.export(
                program, opset_version=opset, optimize=False, verbose=False, custom_translation_table=_TRANSLATIONS
            )
            assert exported is not None
            onnx_model = exported.model
            tensors = _turn_parameters_into_inputs(onnx_model.graph, module)
            simplify_model(onnx_model)
            _bypass_reshape_chains(onnx_model.graph)
            rewriter.rewrite(onnx_model, _RULES)
    except Exception as error:  # The exporter wraps each failure in several layers of its own.
        raise explain_failure("torch.onnx.export cannot export", error) from error
    graph = onnx_model.graph
    name_inputs_and_outputs(graph, [*signature.example_inputs, *tensors, *output_names])
    for tensor in reversed(tensors.values()):
        value = graph.inputs.pop()
        value.const_value = tensor
        graph.register_initializer(value)
    name_dynamic_axes(graph, dynamic_axes)
    passes.RemoveUnusedNodesPass()(onnx_model)
    return onnx_model


def _copy_for_tracing(model: Any) -> nn.Module:
    """A copy that shares the parameters. An architecture without the attention interface keeps its eager code."""
    copied = copy.deepcopy(model, {id(x): x for x in itertools.chain(model.parameters(), model.buffers())})
    implementation = register_placeholder_attention() if model._can_set_attn_implementation() else "eager"
    for module in copied.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = implementation
        if isinstance(module, Conv1D):
            module.forward = partial(_apply_conv1d, module)  # type: ignore[method-assign]
    return copied


def _apply_conv1d(layer: Conv1D, x: Tensor) -> Tensor:
    """`Conv1D` itself flattens `x` for a Gemm, which costs two Reshape nodes."""
    return x @ layer.weight + layer.bias


def _turn_parameters_into_inputs(graph: ir.Graph, module: _FlatModule) -> dict[str, ir.TensorProtocol]:
    """Inputs escape constant folding and deduplication. Returns their tensors, by the first name of each parameter."""
    first_names = {id(parameter): name for name, parameter in module.model.named_parameters()}
    inputs: dict[str, ir.Value] = {}
    tensors: dict[str, ir.TensorProtocol] = {}
    for traced_name, parameter in module.named_parameters(remove_duplicate=False):
        if (value := graph.initializers.pop(traced_name, None)) is not None:
            name = first_names[id(parameter)]
            tensors[name] = ir.tensor(parameter.detach().numpy(), name=name)
            value.const_value = None
            if inputs.setdefault(name, value) is not value:
                value.replace_all_uses_with(inputs[name])
    graph.inputs.extend(inputs.values())
    return tensors


def _bypass_reshape_chains(graph: ir.Graph) -> None:
    """Skip consecutive Reshape nodes that end in the shape they start from, such as those after each attention."""
    for node in graph:
        output = source = node.outputs[0]
        while (reshape := find_producer(source, "Reshape")) and reshape.inputs[0]:
            source = reshape.inputs[0]
            if output.shape and not output.shape.has_unknown_dim() and source.shape == output.shape:
                output.replace_all_uses_with(source, replace_graph_outputs=True)
                break


def _translate_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """The default is a Gemm for an `x` with two axes."""
    product = op.MatMul(x, op.Transpose(weight, perm=[1, 0]))
    return product if bias is None else op.Add(product, bias)


def _translate_index(x: Any, indices: Sequence[Any]) -> Any:
    """The default for `table[ids]` is a GatherND on a transposed table."""
    if len(indices) == 1 and indices[0].dtype == ir.DataType.INT64:
        return op.Gather(x, indices[0])
    return translations.aten_index(x, indices)


_TRANSLATIONS: dict[Any, Any] = {aten.linear.default: _translate_linear, aten.index.Tensor: _translate_index}


def _split_convolution_bias(op: Any, x: ir.Value, weight: ir.Value, bias: ir.Value, output: ir.Value) -> ir.Value:
    node = output.producer()
    assert node is not None and weight.shape is not None
    spatial_axes = op.Constant(value_ints=list(range(1, len(weight.shape) - 1)))
    return op.Add(op.Conv(x, weight, **node.attributes), op.Unsqueeze(bias, spatial_axes))


_RULES = (
    # With a Div, onnxruntime fuses RMS normalization at load.
    rewriter.pattern.RewriteRule(lambda op, x, y: op.Mul(x, op.Reciprocal(y)), lambda op, x, y: op.Div(x, y)),
    rewriter.pattern.RewriteRule(
        lambda op, x, weight, bias: op.Conv(x, weight, bias, _outputs=["output"]), _split_convolution_bias
    ),
)
