"""Builds candidate files of one analyzed graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.quantization.bit_allocation import BitAllocation
from onnxpress.compressor.quantization.encodings import CompressedWeights
from onnxpress.compressor.quantization.layerwise import RatePolicy, make_constant_policy, quantize_layers
from onnxpress.compressor.quantization.quantizer import WeightQuantizer
from onnxpress.compressor.quantization.rate_distortion import INT8_QMAX, WIDE_QMAX
from onnxpress.compressor.quantization.selection import select_quantizer
from onnxpress.compressor.training.distillation import Distiller
from onnxpress.compressor.training.temperature import fit_output_gain
from onnxpress.exporters.model_builder import FileBuilder, make_placeholder_weights
from onnxpress.exporters.serialization import SerializedModel
from onnxpress.exporters.targets.dynamic_int8 import INT4_QMAX
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.context import PipelineContext
from onnxpress.pipeline.graph_analysis import GraphAnalysis

_TOO_SENSITIVE_REASON = "too sensitive"


@dataclass(frozen=True)
class QuantizationPlan:
    """Which layers are quantized and which run on int8 kernels: every choice but the distortion.

    Attributes:
        sparse_weights: Lossless sparse encodings of the pruned layers that are not quantized.
    """

    allocation: BitAllocation
    int8_plan: Int8Plan
    model_builder: FileBuilder
    sparse_weights: CompressedWeights


@dataclass(frozen=True)
class Candidate:
    """A serialized file that has not been verified yet, and what it was built from."""

    serialized: SerializedModel
    graph: ModelGraph
    tensors: CompressedWeights
    int8_plan: Int8Plan
    model_builder: FileBuilder

    def with_tensors(self, tensors: CompressedWeights) -> Candidate:
        return replace(self, serialized=self.model_builder.build_model(tensors), tensors=tensors)


@dataclass(frozen=True)
class CandidateBuilder:
    """Builds files that record `config`. It is cheap to create, since `analysis` holds the expensive state.

    Attributes:
        distiller: Toward the original model. None without data.
    """

    analysis: GraphAnalysis
    context: PipelineContext
    config: CompressionConfig
    distiller: Distiller | None = None

    @property
    def is_variable_rate(self) -> bool:
        """If false, every quantized layer keeps the full precision of its `qmax`."""
        return self.config.method != "int8"

    def build_reference(self) -> Candidate:
        """The plain float32 export."""
        analysis = self.analysis
        model_builder = self.context.create_model_builder(
            analysis.float32_template, Int8Plan(), self.config, analysis.skipped_layers, set()
        )
        return self._build(model_builder, {}, Int8Plan())

    def build_lossless(self, reason: str = "") -> Candidate:
        """The smallest file in which no weight is quantized. `reason` is recorded for each layer."""
        model_builder = self.make_model_builder(Int8Plan(), reason)
        return self._build(model_builder, model_builder.encode_sparse_layers(self.analysis.layers), Int8Plan())

    def build_latency_proxy(self) -> Candidate:
        """A file with every possible int8 kernel and meaningless weights, for timing only."""
        partitioner, layers = self.analysis.partitioner, self.analysis.layers
        params = dict.fromkeys(partitioner.quantization_points.values(), ActivationQuantizationParams(1.0, 0, 0.0))
        int8_plan = partitioner.make_plan(params, {layer.name for layer in layers}, math.inf)
        tensors: CompressedWeights = {}
        for index, layer in enumerate(layer for layer in layers if layer.name in int8_plan.layers):
            # onnxruntime would share the memory of equal weights, which would then run too fast.
            tensors |= make_placeholder_weights([layer], code=index % 255 - 127)
        return self._build(self.make_model_builder(int8_plan), tensors, int8_plan)

    def allocate_all_layers(self) -> BitAllocation:
        allows_wide_codes = self.config.method in ("auto", "grid") and self.context.splits
        qmax = {layer.name: WIDE_QMAX if allows_wide_codes else INT8_QMAX for layer in self.analysis.layers}
        return BitAllocation(self.analysis.sensitivity.rate_distortion, qmax)

    def plan_quantization(
        self,
        select_layers: Callable[[BitAllocation], BitAllocation],
        max_activation_loss: float,
    ) -> QuantizationPlan:
        """Quantize the selected layers, and run as many on int8 kernels as `max_activation_loss` allows.

        Only those that are also selected with int8 codes may. `--activations int8` lifts both limits.
        """
        analysis, all_layers = self.analysis, self.allocate_all_layers()
        if self.config.activations == "int8":
            allocation, int8_plan = all_layers, analysis.plan_int8(all_layers.qmax, math.inf)
        else:
            allocation = select_layers(all_layers)
            int8_plan = analysis.plan_int8(select_layers(all_layers.limit_to_int8()).qmax, max_activation_loss)
        qmax = {
            name: (self.context.target.int8_qmax or INT8_QMAX) if name in int8_plan.layers else allocation.qmax[name]
            for name in all_layers.qmax
            if name in allocation.qmax or name in int8_plan.layers
        }
        model_builder = self.make_model_builder(int8_plan, _TOO_SENSITIVE_REASON)
        sparse_weights = model_builder.encode_sparse_layers(
            layer for layer in analysis.layers if layer.name not in qmax
        )
        return QuantizationPlan(replace(allocation, qmax=qmax), int8_plan, model_builder, sparse_weights)

    def make_model_builder(self, int8_plan: Int8Plan, skip_reason: str = "") -> FileBuilder:
        """A model builder that records `skip_reason` for each layer that it gets no compressed weight for."""
        analysis = self.analysis
        reasons = {layer.name: skip_reason for layer in analysis.layers} | analysis.skipped_layers
        dynamic_int8_layers = self.context.select_dynamic_int8_layers(analysis.layer_configs)
        return self.context.create_model_builder(
            analysis.template, int8_plan, self.config, reasons, dynamic_int8_layers
        )

    def build_quantized(
        self, plan: QuantizationPlan, distortion: float, rate_policy: RatePolicy | None = None
    ) -> Candidate:
        """Quantize every layer at `distortion`, or at what `rate_policy` chooses near it."""
        graph, context, distiller = self.analysis.graph, self.context, self.distiller
        quantizers = self._select_quantizers(plan, distortion)
        finetune = None
        if distiller and self.config.layerwise_epochs:
            finetune = partial(distiller.finetune, epochs=self.config.layerwise_epochs / max(len(quantizers), 1))
        rate_policy = rate_policy or make_constant_policy(distortion)
        # Under an explicit goal, every bit serves the data as it was given.
        calibration = context.mixed_calibration if self.config.is_near_lossless else context.augmented_calibration
        dynamic_int8_layers = context.select_dynamic_int8_layers(self.analysis.layer_configs)
        allocation = plan.allocation.narrow_where_cheap(dynamic_int8_layers, INT4_QMAX, distortion)  # A faster kernel.
        stored = self.analysis.sensitivity.reconstructions
        cache_key = (
            distortion,
            allocation.qmax,
            sorted(plan.int8_plan.layers),
            calibration and calibration.augmentation_factor,
            context.beam_width,
        )
        cache = None if finetune else self.analysis.cache.derive(self.config, *cache_key)
        tensors = quantize_layers(
            graph, allocation, quantizers, rate_policy, calibration, finetune, context.progress, cache, stored
        )
        if distiller and context.prepared.is_classifier and not self.config.is_near_lossless:
            context.progress("Fitting the temperature", 0, 0)
            tensors = fit_output_gain(distiller.teacher, graph, tensors, distiller.held_out, distiller.loss)
        context.progress("Entropy coding", 0, 0)
        return self._build(plan.model_builder, plan.sparse_weights | tensors, plan.int8_plan)

    def _select_quantizers(self, plan: QuantizationPlan, distortion: float) -> dict[str, WeightQuantizer]:
        quantizers = {}
        for name, qmax in plan.allocation.qmax.items():
            model = plan.allocation.rate_distortion[name]
            config = self.analysis.layer_configs[model.layer]
            if model.limit_qmax(distortion, qmax) > INT8_QMAX:
                config = replace(config, codebook=None)
            bits = model.predict_nonzero_bits(distortion, qmax)
            count_bytes = partial(plan.model_builder.count_layer_bytes, model.layer)
            quantizers[name] = select_quantizer(
                config, model, bits, count_bytes, self.config.seed, self.context.beam_width
            )
        return quantizers

    def _build(self, model_builder: FileBuilder, tensors: CompressedWeights, int8_plan: Int8Plan) -> Candidate:
        graph = self.analysis.template.graph
        return Candidate(model_builder.build_model(tensors), graph, tensors, int8_plan, model_builder)
