"""Fills every graph of a generative model from one set of compressed weights."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import onnx_ir as ir
import torch

from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.quantization.encodings import CompressedWeights
from onnxpress.exporters.encoding.weight_decoders import WeightDecoderBuilder
from onnxpress.exporters.frontends.template import ModelTemplate
from onnxpress.exporters.generative.serialization import serialize_graphs
from onnxpress.exporters.model_builder import ModelBuilder
from onnxpress.exporters.serialization import SerializedModel
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.runtime.metadata import Metadata


@dataclass(frozen=True)
class DirectoryTemplate(ModelTemplate):
    """`parts` has a template for each file, with the decoder's last. `graph` is the model without a cache."""

    parts: Mapping[str, ModelTemplate]

    @classmethod
    def from_graphs(
        cls, graphs: Mapping[str, ir.Model], graph: ModelGraph, layers: Sequence[Layer]
    ) -> DirectoryTemplate:
        """Make inputs of the initializers that hold `layers`, which `find_initializer` must find."""
        parts = {}
        for file_name, exported in graphs.items():
            model = exported.clone()
            own_layers = [layer for layer in layers if find_initializer(model.graph, graph, layer.name)]
            for name in dict.fromkeys(name for layer in own_layers for name in (layer.name, layer.bias) if name):
                _convert_to_input(model.graph, graph, name)
            parts[file_name] = ModelTemplate(graph, own_layers, model, {})
        return cls(graph, layers, model, {}, parts)


def find_initializer(onnx_graph: ir.Graph, graph: ModelGraph, name: str) -> tuple[ir.Value, bool] | None:
    """The initializer that holds the tensor `name` of `graph`, and whether it is transposed.

    Tracing renames a transposed weight, and may pick any name of a tied one, so the values decide.
    """
    tensor = graph.tensors[name].cpu()
    # Among equal tensors, such as zero biases, the one of the same name comes first.
    for value in sorted(onnx_graph.initializers.values(), key=lambda x: not name.startswith(str(x.name))):
        for is_transposed in (False, True)[: 1 + (tensor.ndim == 2)]:
            expected = tensor.T if is_transposed else tensor
            is_comparable = value.const_value is not None and value.shape == ir.Shape(expected.shape)
            if is_comparable and torch.equal(torch.from_numpy(value.const_value.numpy()), expected):  # type: ignore[union-attr]
                return value, is_transposed
    return None


def _convert_to_input(onnx_graph: ir.Graph, graph: ModelGraph, name: str) -> None:
    found = find_initializer(onnx_graph, graph, name)
    assert found
    initializer, is_transposed = found
    del onnx_graph.initializers[str(initializer.name)]
    onnx_graph.inputs.append(weight := ir.val(name, ir.DataType.FLOAT, ir.Shape(graph.tensors[name].shape)))
    if is_transposed:
        onnx_graph.insert_before(onnx_graph[0], transpose := ir.node("Transpose", [weight], {"perm": [1, 0]}))
        weight = transpose.outputs[0]
    initializer.replace_all_uses_with(weight)


class DirectoryBuilder:
    """A `FileBuilder` whose result is the decoder's file, with the other files of `onnx/` as its external data."""

    def __init__(
        self,
        template: DirectoryTemplate,
        metadata: Metadata,
        skipped_layers: Mapping[str, str],
        dynamic_int8_layers: Collection[str],
    ) -> None:
        self._metadata = metadata
        use_counts = Counter(layer.name for part in template.parts.values() for layer in part.layers)
        shared_names = [name for name, count in use_counts.items() if count > 1]
        decoders = WeightDecoderBuilder(sum(layer.weight_count for layer in template.layers), shared_names)
        self._builders: dict[str, ModelBuilder] = {}
        self._builder_of_layer: dict[Layer, ModelBuilder] = {}
        for file_name, part in template.parts.items():
            own_names = {layer.name for layer in part.layers} | set(part.model.graph.initializers)
            reasons = {name: reason for name, reason in skipped_layers.items() if name in own_names}
            builder = ModelBuilder(part, Int8Plan(), metadata, reasons, dynamic_int8_layers, decoders)
            self._builders[file_name] = builder
            self._builder_of_layer |= dict.fromkeys(part.layers, builder)

    def count_layer_bytes(self, layer: Layer, tensors: CompressedWeights) -> int:
        return self._builder_of_layer[layer].count_layer_bytes(layer, tensors)

    def encode_sparse_layers(self, layers: Iterable[Layer]) -> CompressedWeights:
        encoded = (self._builder_of_layer[layer].encode_sparse_layers([layer]) for layer in layers)
        return {name: weight for tensors in encoded for name, weight in tensors.items()}

    def build_model(self, tensors: CompressedWeights) -> SerializedModel:
        graphs = {name: builder.fill_template(tensors) for name, builder in self._builders.items()}
        metadata = {
            name: replace(self._metadata, layers=builder.make_layer_records(tensors))
            for name, builder in self._builders.items()
        }
        files = {PurePosixPath(path).name: content for path, content in serialize_graphs(graphs, metadata).items()}
        return SerializedModel(files.pop(PurePosixPath([*graphs][-1]).name), files)
