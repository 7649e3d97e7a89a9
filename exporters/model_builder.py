"""Fills a template's weight inputs with decoders, and serializes the result as compactly as ONNX allows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Protocol

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.quantization.encodings import (
    CompressedWeight,
    CompressedWeights,
    FloatEncoding,
    Scales,
    UniformEncoding,
)
from onnxpress.exporters.debug_info import strip_debug_info
from onnxpress.exporters.encoding.code_pool import PoolingBuilder
from onnxpress.exporters.encoding.graph_builder import generate_short_names
from onnxpress.exporters.encoding.weight_decoders import WeightDecoderBuilder, add_int32_bias
from onnxpress.exporters.frontends.template import ModelTemplate
from onnxpress.exporters.serialization import SerializedModel, serialize_model
from onnxpress.exporters.targets.dynamic_int8 import merge_sibling_products
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.exporters.targets.onnxruntime_cpu import fuse_bias, insert_fusion_barriers, pad_input_channels
from onnxpress.exporters.targets.qdq import insert_qdq
from onnxpress.exporters.weight_consumers import connect_consumers, has_int8_codes, stays_encoded
from onnxpress.runtime.inference.session import MAX_BATCH_SIZE_KEY
from onnxpress.runtime.metadata import PRODUCER, LayerRecord, Metadata
from onnxpress.runtime.tensor_spec import BATCH

_MAX_VALUES_PER_DECODER = 30  # An upper bound, from which the length of value names is estimated.


class FileBuilder(Protocol):
    """Builds candidate files from compressed weights. `ModelBuilder` documents the methods."""

    def count_layer_bytes(self, layer: Layer, tensors: CompressedWeights) -> int: ...

    def encode_sparse_layers(self, layers: Iterable[Layer]) -> CompressedWeights: ...

    def build_model(self, tensors: CompressedWeights) -> SerializedModel: ...


class ModelBuilder:
    """Builds files from one template and one int8 plan.

    Args:
        skipped_layers: The reason to record for each tensor that is kept in float32.
        dynamic_int8_layers: Those outside `plan` that run on MatMulNBits, provided that their codes are int8.
        decoders: To share with the builders of a model's other graphs.
    """

    def __init__(
        self,
        template: ModelTemplate,
        plan: Int8Plan,
        metadata: Metadata,
        skipped_layers: Mapping[str, str],
        dynamic_int8_layers: Collection[str] = (),
        decoders: WeightDecoderBuilder | None = None,
    ) -> None:
        self._template, self._plan, self._metadata, self._skipped_layers = template, plan, metadata, skipped_layers
        self._dynamic_int8_layers = dynamic_int8_layers
        self._decoders = decoders or WeightDecoderBuilder(sum(layer.weight_count for layer in template.layers))
        value_count = len(template.model.graph) * 4 + len(template.layers) * _MAX_VALUES_PER_DECODER
        self._name_length = 2 if value_count < 52 * 53 else 3
        self._inputs = inputs = {value.name: value for value in template.model.graph.inputs}
        # A linear layer on more than two axes is exported as MatMul by the transposed weight, then Add.
        self._float16_inputs = {
            name for name, weight_input in inputs.items() if weight_input.dtype == ir.DataType.FLOAT16
        }
        self._transposed_inputs = {
            name
            for name, weight_input in inputs.items()
            if any(node.op_type == "Transpose" for node in weight_input.consumers())
        }

    def count_layer_bytes(self, layer: Layer, tensors: CompressedWeights, is_alone: bool = False) -> int:
        """The file size of the layer's weight, bias and decoders: exact if `is_alone`, else an estimate in a pool."""
        builder = PoolingBuilder()
        self._add_layer_decoders(builder, layer, tensors)
        if is_alone:
            self._decoders.add_pools(builder)
        return builder.count_bytes(self._name_length)

    def encode_sparse_layers(self, layers: Iterable[Layer]) -> CompressedWeights:
        """Lossless sparse encodings of those `layers` that are smaller as a mask and nonzero values."""
        tensors: CompressedWeights = {}
        for layer in layers:
            weight = self._template.graph.tensors[layer.name]
            if (mask := layer.compute_mask(weight)) is not None:
                sparse = {layer.name: CompressedWeight(FloatEncoding(weight[mask]), mask=mask)}
                tensors |= (
                    sparse
                    if self.count_layer_bytes(layer, sparse, is_alone=True) < self.count_layer_bytes(layer, {})
                    else {}
                )
        return tensors

    def build_model(self, tensors: CompressedWeights) -> SerializedModel:
        """Serialize the model with `tensors` compressed and all other tensors in float32."""
        template, model = self._template, self.fill_template(tensors)
        graph = model.graph
        strip_debug_info(model, {value.name for value in [*graph.inputs, *graph.outputs]} | set(template.graph.tensors))
        if model.producer_name == PRODUCER:  # Another tool's file keeps its own.
            model.producer_version = self._metadata.version
        model.metadata_props.update(replace(self._metadata, layers=self.make_layer_records(tensors)).to_properties())
        if template.graph.has_dynamic_batch and (batch_sizes := template.graph.size_limits.get(BATCH)):
            model.metadata_props[MAX_BATCH_SIZE_KEY] = str(batch_sizes[-1])
        return serialize_model(model)

    def fill_template(self, tensors: CompressedWeights) -> ir.Model:
        """A copy of the template, with a decoder or an initializer in place of each weight input."""
        template = self._template
        model = template.model.clone()
        graph = model.graph
        builder = PoolingBuilder()
        values = ir.convenience.create_value_mapping(graph)
        for value, params in {
            values[template.value_names[node]]: r for node, r in self._plan.activation_params.items()
        }.items():
            insert_qdq(builder, value, params)
        has_contrib_operators = "com.microsoft" in graph.opset_imports
        for layer in template.layers:
            for name, decoded in (parts := self._add_layer_decoders(builder, layer, tensors)).items():
                weight_input = values[name]
                if layer.name in self._plan.layers and name in self._transposed_inputs:
                    weight_input = weight_input.consumers()[0].outputs[0]
                elif name in tensors and tensors[name].scales:
                    connect_consumers(
                        builder, weight_input, tensors[name], decoded, self._is_dynamic_int8(name, tensors)
                    )
                weight_input.replace_all_uses_with(decoded)
                if name not in tensors and decoded.const_value is not None and not decoded.name:
                    decoded.name = name
                if name in self._plan.layers and _has_rgb_input(layer):
                    pad_input_channels(builder, decoded.consumers()[0])
            if (
                has_contrib_operators
                and layer.bias
                and layer.name in self._plan.layers
                and layer.name in self._transposed_inputs
            ):
                fuse_bias(builder, parts[layer.name].consumers()[0], parts[layer.bias])
        merge_sibling_products(builder, graph)
        insert_fusion_barriers(builder, graph)
        self._decoders.add_pools(builder)

        kept_names = {value.name for value in [*graph.inputs, *graph.outputs]} | set(template.graph.tensors)
        builder.insert_into(graph, generate_short_names(kept_names | set(values)))
        weight_names = {name for layer in template.layers for name in (layer.name, layer.bias)}
        while graph.inputs[-1].name in weight_names:
            graph.inputs.pop()
        passes.RemoveUnusedNodesPass()(model)
        return model

    def _is_dynamic_int8(self, name: str, tensors: CompressedWeights) -> bool:
        return name in self._dynamic_int8_layers and has_int8_codes(tensors[name])

    def _add_layer_decoders(
        self, builder: PoolingBuilder, layer: Layer, tensors: CompressedWeights
    ) -> dict[str, ir.Value]:
        def add_float_tensor(name: str) -> ir.Value:
            is_float16 = name in self._float16_inputs
            if name not in tensors:
                exact = self._template.graph.tensors[name]
                return builder.add_constant((exact.half() if is_float16 else exact).numpy())
            is_folded = not stays_encoded(self._inputs[name], self._is_dynamic_int8(name, tensors))
            decoded = self._decoders.add_float_weight(builder, name, tensors[name], is_folded)
            return builder.add_cast(decoded, ir.DataType.FLOAT16) if is_float16 else decoded

        decoded = {layer.bias: add_float_tensor(layer.bias)} if layer.bias else {}
        if layer.name not in self._plan.layers:
            return decoded | {layer.name: add_float_tensor(layer.name)}
        is_transposed = layer.name in self._transposed_inputs
        decoded[layer.name], scales = self._decoders.add_int8_weight(
            builder, layer.name, tensors[layer.name], is_transposed
        )
        if layer.bias and not is_transposed:
            input_scale = self._plan.activation_params[layer.input_node].scale
            decoded[layer.bias] = add_int32_bias(builder, decoded[layer.bias], input_scale, scales)
        return decoded

    def make_layer_records(self, tensors: CompressedWeights) -> tuple[LayerRecord, ...]:
        stored = self._template.graph.tensors
        records = {}
        for layer in self._template.layers:
            if layer.name in tensors:
                arithmetic = (
                    "int8" if layer.name in self._plan.layers or self._is_dynamic_int8(layer.name, tensors) else "float"
                )
                form = tensors[layer.name].form
                size = self.count_layer_bytes(layer, tensors)
                note = self._skipped_layers.get(layer.name, "") if form.endswith("exact") else ""
                record = LayerRecord(layer.name, form, layer.weight_count, size, arithmetic, note)
            else:
                size = sum(stored[name].nbytes for name in (layer.name, layer.bias) if name)
                size //= 2 if layer.name in self._float16_inputs else 1
                record = LayerRecord(
                    layer.name, "exact", layer.weight_count, size, note=self._skipped_layers.get(layer.name, "")
                )
            records[layer.name] = record
        for name, note in self._skipped_layers.items():
            records.setdefault(name, LayerRecord(name, "exact", stored[name].numel(), stored[name].nbytes, note=note))
        return tuple(records.values())


def make_placeholder_weights(layers: Iterable[Layer], code: int = 0) -> CompressedWeights:
    """Constant codes and incompressible scales for `layers`: their fixed cost, for size estimates and timing."""
    tensors = {}
    for layer in layers:
        channels = layer.shape[layer.scale_axis]
        scale_codes = torch.randint(256, (channels,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        codes = torch.full(layer.shape, code, dtype=torch.int8)
        tensors[layer.name] = CompressedWeight(UniformEncoding(codes), Scales(0.1, scale_codes, layer.scale_axis))
        if layer.bias:
            outputs = channels * (layer.groups if layer.scale_axis else 1)
            tensors[layer.bias] = CompressedWeight(FloatEncoding(torch.ones(outputs, dtype=torch.float16)))
    return tensors


def _has_rgb_input(layer: Layer) -> bool:
    return len(layer.shape) == 4 and layer.shape[1] == 3 and layer.groups == 1
