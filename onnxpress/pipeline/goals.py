"""Chooses and runs the search that the size and accuracy goals call for, on one graph."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxpress.compressor.data.splits import count_held_out
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.quantization.bit_allocation import MIN_DISTORTION
from onnxpress.compressor.quantization.config import TOO_SMALL_REASON
from onnxpress.pipeline.accuracy_search import plan_for_loss, search_for_accuracy
from onnxpress.pipeline.candidate_builder import Candidate, CandidateBuilder
from onnxpress.pipeline.candidate_evaluator import CandidateEvaluator, Evaluator
from onnxpress.pipeline.config import GoalNotMet
from onnxpress.pipeline.size_search import search_for_size
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.metrics.tolerances import compute_drop_loss, compute_loss, compute_safe_loss

_INITIAL_LOSS_PER_POINT = 3.0  # The predicted loss that one point of accuracy is first assumed to allow.
# The fraction of its bound at which a search ends: the first where trials are cheap or the bound is explicit.
_CLOSE_LOSS, _ROUGH_LOSS = 0.8, 0.6
_REPAIR_FACTOR = 1.15  # Reconstruction repairs part of the predicted loss, so a first trial requests this much more.
_MAX_PERTURBED_LOSS = 2.5  # On scaled or shifted samples. Unseen ones then stay within three times the tolerance.
# After pruning: the loss that quantization may add, relative to that of pruning, and the loss planned for the weights.
_QUANTIZATION_LOSS_RATIO, _PRUNED_WEIGHT_LOSS = 0.35, 0.5
_FIXED_RATE_ACTIVATION_LOSS = 2.0  # Fixed-rate codebooks lose far more than this anyway.
_FIRST_GUESS_POINTS = (0.1, 3.0)  # The user's metric may have any scale and offset.
# If the loss cannot be measured, the smallest layers get 12 bits: they tend to matter most.
_UNMEASURED_WIDE_FRACTION, _UNMEASURED_QMAX = 0.01, 2032
_NO_CANDIDATE_REASON = "quantization loses too much"


@dataclass(frozen=True)
class GoalSearch:
    """Finds the candidate of `builder` that meets the goals of its configuration.

    Attributes:
        evaluator: Compares with the original model.
        teacher: The graph that the result is distilled from.
        is_pruned: Whether the builder's graph has been structurally pruned.
    """

    builder: CandidateBuilder
    evaluator: Evaluator
    teacher: ModelGraph
    is_pruned: bool

    def find_candidate(self) -> Candidate:
        builder, config = self.builder, self.builder.config
        candidate = self._run_search()
        is_quantized = any(weight.scales for weight in candidate.tensors.values())
        may_exceed_lossless = is_quantized and len(candidate.serialized) > 4 * builder.analysis.count_nonzero_weights()
        if may_exceed_lossless and not candidate.int8_plan.layers and not config.is_fixed_rate:
            lossless = builder.build_lossless(TOO_SMALL_REASON)
            candidate = min(lossless, candidate, key=lambda option: len(option.serialized))
        if config.size is not None and len(candidate.serialized) > config.size:
            cause = "--method int8 gives" if config.method == "int8" else "these codebook settings give"
            raise GoalNotMet(f"{cause} {len(candidate.serialized):,} bytes; use --method auto for {config.size:,}")
        has_time_left = config.time and not builder.context.time_budget.is_expired()
        return self._distil(candidate) if has_time_left or config.distil else candidate

    def _run_search(self) -> Candidate:
        builder, config = self.builder, self.builder.config
        if config.is_fixed_rate:  # Layers without a codebook keep their full precision.
            plan = builder.plan_quantization(lambda layers: layers, _FIXED_RATE_ACTIVATION_LOSS)
            return builder.build_quantized(plan, MIN_DISTORTION)
        if config.max_drop:
            return self._search_within_drop(config.max_drop)
        if config.size is not None and builder.is_variable_rate:
            return self._search_for_size(config.size, self._create_quantization_evaluator())
        if not builder.context.can_measure_loss:
            plan = builder.plan_quantization(
                lambda x: x.limit_to_int8().widen_smallest(_UNMEASURED_WIDE_FRACTION, _UNMEASURED_QMAX), 0.0
            )
            return builder.build_quantized(plan, MIN_DISTORTION)
        evaluator = self._create_quantization_evaluator()
        return self._quantize_pruned(evaluator) or self._search_near_lossless(evaluator)

    def _create_quantization_evaluator(self) -> Evaluator:
        """The evaluator of the quantization loss alone: a pruned graph is its own reference."""
        if not self.is_pruned:
            return self.evaluator
        context = self.builder.context
        reference = self.builder.build_reference()
        return CandidateEvaluator(context, reference, expected_model=reference.graph)

    def _search_for_size(self, size: int, evaluator: Evaluator) -> Candidate:
        splits = self.builder.context.splits
        dataset = splits.calibration if splits else None
        return search_for_size(self.builder, size, partial(evaluator.passes_sanity_check, dataset=dataset))

    def _quantize_pruned(self, evaluator: Evaluator) -> Candidate | None:
        """A first trial, if it adds little to a large loss from pruning. A search would only give up int8 kernels."""
        if not self.is_pruned:
            return None
        builder, dataset = self.builder, self._validation_data.select_first(count_held_out(self.teacher))
        bound = _QUANTIZATION_LOSS_RATIO * compute_loss(self.evaluator.measure_accuracy(evaluator.original, dataset))
        if not bound > 1:
            return None
        weight_loss = _PRUNED_WEIGHT_LOSS / builder.context.prepared.preset.loss_margin
        candidate = builder.build_quantized(*plan_for_loss(builder, bound, weight_loss))
        return candidate if compute_loss(evaluator.measure_accuracy(candidate, dataset)) <= bound else None

    def _search_near_lossless(self, evaluator: Evaluator) -> Candidate:
        builder, context = self.builder, self.builder.context
        margin = context.prepared.preset.loss_margin
        losses = []

        def measure_loss(candidate: Candidate) -> float:
            datasets = [self._validation_data, *context.perturbed.validation]
            typical, *perturbed = (compute_safe_loss(evaluator.measure_accuracy(candidate, x)) for x in datasets)
            stream = evaluator.measure_streaming(candidate, self._validation_data)
            streaming = compute_safe_loss(stream) if stream else 0.0
            losses.append(max([typical, streaming, *(loss / _MAX_PERTURBED_LOSS for loss in perturbed)]))
            return margin * losses[-1]

        factor, min_loss = (1.0, _CLOSE_LOSS) if context.calibrates_once else (_REPAIR_FACTOR, _ROUGH_LOSS)
        best = search_for_accuracy(builder, measure_loss, factor / margin, min_loss, context.time_budget.is_expired)
        if best is None and builder.config.activations == "int8":
            raise GoalNotMet(
                f"with int8 activations the best file loses {min(losses):.1f} times what counts as "
                "near-lossless; use --activations auto, or set a goal with --size"
            )
        return best or builder.build_lossless(_NO_CANDIDATE_REASON)

    def _search_within_drop(self, max_drop: float) -> Candidate:
        """The smallest file found within `max_drop` of the original model. Pruning counts toward the drop."""
        builder, size = self.builder, self.builder.config.size
        pruning_loss = self._measure_drop_loss(builder.build_reference()) if builder.config.speedup else 0.0
        if pruning_loss >= 1:
            raise GoalNotMet(
                f"at that speed the model loses {self._format_drop(pruning_loss)}, not {max_drop:g}; relax a goal"
            )

        def measure_loss(candidate: Candidate) -> float:
            return (self._measure_drop_loss(candidate) - pruning_loss) / (1 - pruning_loss)

        expected_bound = _INITIAL_LOSS_PER_POINT * self._convert_to_points(max_drop) * (1 - pruning_loss)
        is_expired = builder.context.time_budget.is_expired
        best = search_for_accuracy(builder, measure_loss, expected_bound, _CLOSE_LOSS, is_expired)
        best = best or builder.build_lossless(_NO_CANDIDATE_REASON)
        if size is None or len(best.serialized) <= size:
            return best
        sized = self._search_for_size(size, self.evaluator)
        if (loss := self._measure_drop_loss(sized)) > 1:
            raise GoalNotMet(
                f"the best file of {size:,} bytes loses {self._format_drop(loss)}; "
                f"the smallest found within {max_drop:g} has {len(best.serialized):,} bytes"
            )
        return sized

    def _distil(self, candidate: Candidate) -> Candidate:
        """Spend `--distil`, or the rest of `--time`, on the quantized layers, unless the result misses a goal."""
        context, config = self.builder.context, self.builder.config
        graph, distiller = candidate.graph.to(context.device), context.create_distiller(self.teacher)
        if config.distil:
            epochs = config.distil - config.layerwise_epochs
        else:
            epochs = distiller.count_epochs(graph, context.time_budget.get_distillation_macs(graph, 0, 0))
        quantized = {name: x for name, x in candidate.tensors.items() if x.scales or x.mask is None}
        distilled = candidate.with_tensors(candidate.tensors | distiller.finetune(graph, quantized, epochs))
        if config.size and len(distilled.serialized) > config.size:
            return candidate
        return candidate if config.max_drop and self._measure_drop_loss(distilled) > 1 else distilled

    def _measure_drop_loss(self, candidate: Candidate) -> float:
        """The fraction of `--max-drop` that the candidate uses."""
        assert self.builder.config.max_drop
        accuracy = self.evaluator.measure_accuracy(candidate, self._validation_data, self.builder.context.metric)
        return compute_drop_loss(accuracy, self.builder.config.max_drop)

    def _convert_to_points(self, drop: float) -> float:
        """A drop in the user's metric counts as that percentage of the original's value, for a first guess."""
        if not (metric := self.builder.context.metric):
            return drop
        estimates = self.evaluator.measure_accuracy(self.evaluator.original, self._validation_data, metric).metric
        assert estimates
        return float(np.clip(100 * drop / (abs(estimates["value"].value) or 1.0), *_FIRST_GUESS_POINTS))

    def _format_drop(self, loss: float) -> str:
        config = self.builder.config
        assert config.max_drop
        return (
            f"{loss * config.max_drop:.3g} in {config.metric}"
            if config.metric
            else f"{loss * config.max_drop:.1f} points"
        )

    @property
    def _validation_data(self) -> Dataset:
        assert self.builder.context.splits
        return self.builder.context.splits.validation
