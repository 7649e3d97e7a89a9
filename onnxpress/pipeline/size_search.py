"""The search for `--size`: rate-controlled quantization, repeated for a small model to use the whole budget."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnxpress.compressor.quantization.encodings import CompressedWeights
from onnxpress.compressor.quantization.rate_control import RateController
from onnxpress.exporters.encoding.entropy_encoder import TYPICAL_DECODER_BYTES
from onnxpress.exporters.model_builder import make_placeholder_weights
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.pipeline.accuracy_search import ACTIVATION_LOSS_FRACTION
from onnxpress.pipeline.candidate_builder import Candidate, CandidateBuilder
from onnxpress.pipeline.config import GoalNotMet

_TYPICAL_TRIALS, _MAX_TRIALS = 3, 7  # The maximum applies only while every trial has exceeded the size.
_MIN_BITS = 0.05  # Per weight. No search starts below this rate.
_USEFUL_BITS = 2  # Per weight. The error for a size that is too small suggests this rate.
# The last, small layers can neither predict nor recover a change in the shared tables.
_TABLE_RESERVE = 0.003
# Up to this model size, a file that leaves more of the budget unused is built again.
_MAX_RETRIED_WEIGHTS, _MAX_UNUSED_FRACTION = 2e6, 0.02


def search_for_size(
    builder: CandidateBuilder, size: int, passes_sanity_check: Callable[[Candidate], bool]
) -> Candidate:
    """The most accurate file of at most `size` bytes. Raises `GoalNotMet` if none `passes_sanity_check`."""
    fixed_bytes = len(
        builder.make_model_builder(Int8Plan()).build_model(make_placeholder_weights(builder.analysis.layers))
    )
    weight_count = builder.analysis.count_nonzero_weights()
    error = GoalNotMet(
        f"no working file of this model fits in {size:,} bytes: {fixed_bytes:,} go to its graph, "
        f"biases and float32 tensors, and too few are left for {weight_count:,} weights; "
        f"try {max(fixed_bytes + weight_count * _USEFUL_BITS // 8, 2 * size):,}"
    )
    if fixed_bytes + weight_count * _MIN_BITS / 8 > size:
        raise error

    decoder_bytes = TYPICAL_DECODER_BYTES if builder.config.method in ("pq", "palette") else 0
    table_bytes = sum(min(decoder_bytes, layer.weight_count) for layer in builder.analysis.layers)
    code_bytes = max(size - fixed_bytes - table_bytes, (size - fixed_bytes) / 4)
    distortion = builder.allocate_all_layers().find_distortion_for_bytes(code_bytes)
    allocation = builder.allocate_all_layers().exclude_sensitive(distortion)
    # Where the weights lose more than the tolerance, the activations may lose as much.
    activation_loss = max(ACTIVATION_LOSS_FRACTION, allocation.predict_loss(distortion))
    plan = builder.plan_quantization(lambda layers: layers.exclude_sensitive(distortion), activation_loss)
    configs = builder.analysis.layer_configs if builder.context.splits else {}
    reconstructed = {x.name for x, config in configs.items() if config.reconstructs_weights and x.has_input_hessian}
    plan = replace(plan, allocation=plan.allocation.discount_repairable(distortion, reconstructed))
    layers = {layer.name: layer for layer in builder.analysis.layers if layer.name in plan.allocation.qmax}
    fixed_layer_bytes = {
        name: plan.model_builder.count_layer_bytes(layer, make_placeholder_weights([layer]))
        for name, layer in layers.items()
    }

    def count_extra_bytes(tensors: CompressedWeights) -> int:
        name = next(iter(tensors))
        return plan.model_builder.count_layer_bytes(layers[name], tensors) - fixed_layer_bytes[name]

    placeholders = plan.sparse_weights | make_placeholder_weights(layers.values())

    def measure_remaining_bytes(limit: int, tensors: CompressedWeights) -> int:
        return limit - len(plan.model_builder.build_model(placeholders | tensors))

    empty_size = len(plan.model_builder.build_model(placeholders))
    byte_budget = size - empty_size
    byte_budget -= int(_TABLE_RESERVE * max(byte_budget, 0))
    best, overflow_count = None, 0
    for trial_count in range(1, _MAX_TRIALS + 1):
        measure = partial(measure_remaining_bytes, empty_size + byte_budget)
        controller = RateController(plan.allocation, byte_budget, count_extra_bytes, measure, decoder_bytes)
        candidate = builder.build_quantized(plan, distortion, controller)
        unused_bytes = size - len(candidate.serialized)
        is_improvement = unused_bytes >= 0 and (best is None or len(candidate.serialized) > len(best.serialized))
        best = candidate if is_improvement else best
        overflow_count = overflow_count + (unused_bytes < 0)
        # Size predictions are least accurate for small models, where another trial is also cheap.
        has_converged = weight_count > _MAX_RETRIED_WEIGHTS or (
            unused_bytes >= 0 and (unused_bytes <= _MAX_UNUSED_FRACTION * size or not is_improvement)
        )
        if (best and (has_converged or trial_count > _TYPICAL_TRIALS)) or (unused_bytes < 0 and byte_budget <= 0):
            break
        byte_budget += unused_bytes * 3 // 4 if unused_bytes > 0 else overflow_count * (unused_bytes - 8 * len(layers))
    if best is None or not passes_sanity_check(best):
        raise error
    return best
