"""Adapts a generative model to the compression pipeline, which calibrates it once, without a cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from onnxpress.compressor.data.perturbed_splits import PerturbedSplits
from onnxpress.compressor.graph.flat_model import CallOptions, FlatModel
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.models.preparation import PreparedModel
from onnxpress.compressor.presets import CAUSAL_PRESET, ENCODER_DECODER_PRESET, ModalityPreset
from onnxpress.compressor.quantization.config import LayerConfig
from onnxpress.exporters.frontends.template import ModelTemplate
from onnxpress.exporters.generative.directory_builder import DirectoryBuilder, DirectoryTemplate, find_initializer
from onnxpress.exporters.model_builder import FileBuilder
from onnxpress.exporters.targets.int8_partitioning import Int8Partitioner, Int8Plan
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.context import PipelineContext
from onnxpress.runtime.data.dataset import Batch, Dataset, make_batch_dataset
from onnxpress.runtime.generation.evaluation import OUTPUT_NAME
from onnxpress.runtime.generation.samples import Sample
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.tensor_spec import BATCH, TensorSpec

_DERIVED_REASON = "computed from other weights"
_AXIS_NAMES = {"input_ids": "sequence", "attention_mask": "sequence", "decoder_input_ids": "decoder_sequence"}


class PreparedGenerator(PreparedModel):
    """A generative model as a teacher-forced function from whole sequences to their logits."""

    @classmethod
    def from_samples(cls, model: Any, samples: Sequence[Sample], has_data: bool) -> PreparedGenerator:
        names = tuple(list_model_inputs(samples[0]))
        dataset = make_batch_dataset(names, [Batch(tuple(list_model_inputs(x).values())) for x in samples])
        examples = dataset.read_typical_batch().inputs
        specs = []
        for name, x in zip(names, examples, strict=True):
            axis_names = {0: BATCH} | ({1: _AXIS_NAMES[name]} if name in _AXIS_NAMES else {})
            shape = tuple(None if axis in axis_names else size for axis, size in enumerate(x.shape))
            specs.append(TensorSpec(name, x.dtype.name, shape, axis_names))
        return cls(
            model=FlatModel(model, names, options=CallOptions({"use_cache": False}, [OUTPUT_NAME])),
            keyword_names=names,
            specs=specs,
            example_inputs=tuple(map(torch.tensor, examples)),
            dataset=dataset,
            has_data=has_data,
            preprocessing=None,
            classes=None,
            inferred_kinds={OUTPUT_NAME: "token_scores"},
            notes=(),
            tokenizer=None,
            processor=None,
        )

    @cached_property
    def preset(self) -> ModalityPreset:
        return ENCODER_DECODER_PRESET if "decoder_input_ids" in self.keyword_names else CAUSAL_PRESET


def list_model_inputs(sample: Sample) -> dict[str, np.ndarray]:
    """A batch of one, by the names of the torch model's arguments."""
    assert sample.token_ids is not None
    return {**sample.encoder_inputs, f"{'decoder_' * bool(sample.encoder_inputs)}input_ids": sample.token_ids[None]}


def make_index_dataset(indices: np.ndarray) -> Dataset:
    """A split that only `DirectoryEvaluator` reads. Its labels are indices into that evaluator's samples."""
    return Dataset(len(indices), lambda rows: Batch((), indices[rows]))


@dataclass(frozen=True)
class GenerativeContext(PipelineContext):
    """`graphs` are the exported ones, with their caches. They have no static int8 ranges."""

    graphs: Mapping[str, ir.Model] = field(default_factory=dict)

    @cached_property
    def perturbed(self) -> PerturbedSplits:
        """None: generated text widens a language model's data, and audio features are normalized."""
        return PerturbedSplits(None, [], [])

    def resolve_layers(self, graph: ModelGraph) -> tuple[dict[Layer, LayerConfig], dict[str, str]]:
        configs, skipped_layers = super().resolve_layers(graph)
        for layer in list(configs):
            names = list(filter(None, (layer.name, layer.bias)))
            if not any(all(find_initializer(x.graph, graph, name) for name in names) for x in self.graphs.values()):
                del configs[layer]
                skipped_layers[layer.name] = _DERIVED_REASON
        return configs, skipped_layers

    def create_partitioner(self, graph: ModelGraph, layer_configs: Mapping[Layer, LayerConfig]) -> Int8Partitioner:
        return super().create_partitioner(graph, {})

    def select_dynamic_int8_layers(self, layer_configs: Mapping[Layer, LayerConfig]) -> set[str]:
        allowed = (layer for layer, config in layer_configs.items() if config.allows_int8)
        return {layer.name for layer in allowed if layer.has_linear_call and self.target.allows_contrib_operators}

    def export_template(self, graph: ModelGraph, layers: Sequence[Layer], tracked: Iterable[fx.Node]) -> ModelTemplate:
        return DirectoryTemplate.from_graphs(self.graphs, graph, layers)

    def create_model_builder(
        self,
        template: ModelTemplate,
        plan: Int8Plan,
        config: CompressionConfig,
        skipped_layers: Mapping[str, str],
        dynamic_int8_layers: set[str],
    ) -> FileBuilder:
        assert isinstance(template, DirectoryTemplate)
        return DirectoryBuilder(template, self.make_metadata(config), skipped_layers, dynamic_int8_layers)

    def make_metadata(self, config: CompressionConfig) -> Metadata:
        return replace(super().make_metadata(config), outputs={}, axes={})
