"""Exports a generative model as the graphs of a transformers.js directory."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from onnxpress.exporters.frontends.pytorch import IR_VERSION
from onnxpress.exporters.generative.attention_lowering import lower_attention
from onnxpress.exporters.generative.cache_branch import add_cache_branch
from onnxpress.exporters.generative.graph_edits import CONTRIB_DOMAIN
from onnxpress.exporters.generative.rotary_embedding import fuse_rotary_embeddings
from onnxpress.exporters.generative.signatures import (
    Signature,
    describe_causal_model,
    describe_decoder,
    describe_encoder,
)
from onnxpress.exporters.generative.tracing import trace_graph
from onnxpress.exporters.targets.target import Target
from onnxpress.runtime.generation.directory import CAUSAL_FILE, DECODER_FILE, ENCODER_FILE
from onnxpress.runtime.metadata import PRODUCER


@torch.no_grad()
def export_graphs(model: Any, target: Target) -> dict[str, ir.Model]:
    """The graphs of a float32 `PreTrainedModel` on the CPU, by file name. The model is not changed.

    Each parameter that a graph uses is one initializer of its main graph, with its name in `model.named_parameters()`
    and torch's layout, and shares the parameter's memory. The weight of an embedding, linear or convolutional layer is
    used as `Gather(weight, ids)`, `MatMul(x, Transpose(weight))`, `MatMul(x, weight)` or `Conv(x, weight)`, and its
    bias is added separately.

    Raises:
        ExportError: The architecture is not supported.
        ValueError: `target` computes in float16.
    """
    if target.uses_float16:
        raise ValueError("a generative model's directory is float32; use the target cpu or portable")
    if not model.config.is_encoder_decoder:
        return {CAUSAL_FILE: _export_graph(model, describe_causal_model(model), target)}
    encoder = describe_encoder(model)
    decoder = describe_decoder(model, encoder)
    return {ENCODER_FILE: _export_graph(model, encoder, target), DECODER_FILE: _export_graph(model, decoder, target)}


def _export_graph(model: Any, signature: Signature, target: Target) -> ir.Model:
    onnx_model = trace_graph(model, signature, target.opset)
    if target.allows_contrib_operators:
        onnx_model.opset_imports[CONTRIB_DOMAIN] = 1
        fuse_rotary_embeddings(onnx_model)
    if "encoder_hidden_states" in signature.example_inputs:
        add_cache_branch(onnx_model, target.allows_contrib_operators)
    lower_attention(onnx_model, target.allows_contrib_operators)
    passes.CommonSubexpressionEliminationPass()(onnx_model)
    passes.RemoveUnusedOpsetsPass()(onnx_model)
    _erase_symbolic_sizes(onnx_model.graph)
    onnx_model.ir_version, onnx_model.producer_name = IR_VERSION, PRODUCER
    onnx_model.metadata_props.clear()
    return onnx_model


def _erase_symbolic_sizes(graph: ir.Graph) -> None:
    """onnxruntime reuses buffers between values with equal size names, and the trace's names do not cover an If."""
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
