"""The stages of compression, in order: reference export, graph passes, structured pruning and the goal search."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from onnxpress.compressor.calibration.proxy_losses import make_distillation_loss
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.passes.stages import COMPRESSION_PASSES, EXPORT_PASSES, PassResult, list_calibrated_passes
from onnxpress.compressor.pruning.structured_pruner import StructuredPruner
from onnxpress.compressor.quantization.config import matches_any
from onnxpress.compressor.quantization.encodings import dequantize_weights
from onnxpress.compressor.training.student import encode_float_layers
from onnxpress.pipeline.candidate_builder import Candidate, CandidateBuilder
from onnxpress.pipeline.candidate_evaluator import CandidateEvaluator
from onnxpress.pipeline.context import PipelineContext
from onnxpress.pipeline.goals import GoalSearch
from onnxpress.pipeline.graph_analysis import GraphAnalysis
from onnxpress.pipeline.latency_search import search_for_latency
from onnxpress.runtime.metrics.output_kinds import create_metric
from onnxpress.runtime.metrics.output_metric import MAX_KL

_PRUNING_TEMPERATURE = 2.0  # Pruning and its distillation must also see the samples that the model is confident of.
_MIN_DISTILLED_LOSS = MAX_KL  # A pruned graph that is already near-lossless is distilled only under `--time`.


class CompressionPipeline:
    """Produces the candidates of one call. `evaluator` compares them with the model's verified float32 export."""

    def __init__(self, context: PipelineContext) -> None:
        prepared, config = context.prepared, context.config
        has_scores = any(create_metric(kind).is_classification for kind in prepared.output_kinds.values())
        if config.max_drop and not (has_scores or config.metric):
            raise ValueError(
                "--max-drop needs class scores or a --metric; for scores, give labels or --output-kind scores"
            )
        context.check_patterns()
        self.context = context
        self._exported = PassResult(prepared.graph).run(EXPORT_PASSES)
        self._reference_analysis = GraphAnalysis(prepared.graph, context)
        reference = CandidateBuilder(self._reference_analysis, context, config).build_reference()
        if context.source:  # The user's own file is the reference, and the converted graph must match it.
            reference = replace(reference, serialized=context.source.serialized)
        self.evaluator = CandidateEvaluator(context, reference, expected_model=prepared.model.run_fresh)
        if context.source:
            self.evaluator.check_reference_matches(prepared.graph)
        if context.target.uses_float16:
            self.evaluator.check_float16(self._exported.graph)

    def export(self) -> Candidate:
        """The smallest lossless file."""
        self._verify_passes(self._exported)
        candidate = CandidateBuilder(self._analyze(self._exported), self.context, self.context.config).build_lossless()
        original = self.evaluator.original
        is_smaller = len(candidate.serialized) < len(original.serialized) or original.serialized.external_data
        return (
            candidate
            if candidate.serialized != original.serialized and (is_smaller or not self.context.source)
            else original
        )

    def compress(self, size: int | None = None) -> Candidate:
        """The file that meets the goals. `size` overrides the size goal; repeated calls share all analysis."""
        config = replace(self.context.config, size=size or self.context.config.size)

        def create_builder(pruned: ModelGraph | None) -> CandidateBuilder:
            analysis = (
                self._unpruned_analysis if pruned is None else self._analyze(PassResult(pruned, is_modified=True))
            )
            distiller = self.context.create_distiller(self._exported.graph) if self.context.splits else None
            return CandidateBuilder(analysis, self.context, config, distiller)

        def build_candidate(pruned: ModelGraph | None) -> Candidate:
            builder = create_builder(pruned and self._distil_pruned(pruned))
            return GoalSearch(builder, self.evaluator, self._exported.graph, pruned is not None).find_candidate()

        if config.speedup is None:
            return build_candidate(None)
        return search_for_latency(
            config.speedup,
            self._create_pruner,
            self.evaluator.measure_speedup,
            lambda pruned: create_builder(pruned).build_latency_proxy(),
            build_candidate,
        )

    @cached_property
    def _unpruned(self) -> PassResult:
        result = self._exported.run(COMPRESSION_PASSES)
        self._verify_passes(result)
        return result

    @cached_property
    def _unpruned_analysis(self) -> GraphAnalysis:
        return self._analyze(self._unpruned)

    def _verify_passes(self, result: PassResult) -> None:
        if result.is_modified:
            self.evaluator.check_reference_matches(result.graph)

    def _analyze(self, result: PassResult) -> GraphAnalysis:
        """Run the calibrated passes, and export the graph unless it is still the one that the reference has."""
        context = self.context
        if context.calibration:

            def select_int8_layers(graph: ModelGraph) -> Sequence[Layer]:
                return context.create_partitioner(graph, context.resolve_layers(graph)[0]).layers

            passes = list_calibrated_passes(context.calibration.dataset, context.prepared.preset, select_int8_layers)
            result = result._replace(graph=result.graph.to(context.device)).run(passes)
        return GraphAnalysis(result.graph, context) if result.is_modified else self._reference_analysis

    def _create_pruner(self, cost_fraction: float) -> StructuredPruner:
        context = self.context
        assert context.calibration
        graph = self._unpruned.graph.to(context.device)
        loss = make_distillation_loss(context.prepared.output_kinds.values(), _PRUNING_TEMPERATURE)
        probe = context.make_probe(graph)
        patterns = [*(context.config.exclude or ()), *(context.config.float_activations or ())]
        return StructuredPruner(
            graph,
            context.calibration,
            probe,
            loss,
            context.target.cost_model,
            cost_fraction,
            can_add_operators=not context.source,
            unfactorized_names=[name for name in graph.tensors if matches_any(name, patterns)],
        )

    def _distil_pruned(self, pruned: ModelGraph) -> ModelGraph:
        context = self.context
        assert context.calibration
        sample_count = context.calibration.dataset.sample_count
        mac_budget = context.time_budget.get_distillation_macs(pruned, sample_count, context.quantization_pass_count)
        min_loss = 0.0 if context.config.time else _MIN_DISTILLED_LOSS
        distiller = context.create_distiller(self._exported.graph, _PRUNING_TEMPERATURE)
        epochs = distiller.count_epochs(pruned, mac_budget)
        return pruned.with_tensors(
            dequantize_weights(distiller.finetune(pruned, encode_float_layers(pruned), epochs, min_loss))
        )
