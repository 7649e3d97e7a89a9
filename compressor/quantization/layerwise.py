"""Layer-sequential quantization: each layer is reconstructed from the quantized layers before it, then quantized."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.gradients import count_sensitivity_samples
from onnxpress.compressor.calibration.reconstruction import RegressionSampler, is_regression_underdetermined
from onnxpress.compressor.calibration.reconstruction_store import ReconstructionStore
from onnxpress.compressor.calibration.regression import LayerReconstruction, compute_means, reconstruct_layer
from onnxpress.compressor.calibration.result_cache import ResultCache
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.quantization.bit_allocation import BitAllocation
from onnxpress.compressor.quantization.encodings import CompressedWeights, dequantize_weights
from onnxpress.compressor.quantization.quantizer import QuantizationProblem, WeightQuantizer
from onnxpress.runtime.progress import Progress, ignore_progress

_BIAS_SAMPLE_FRACTION = 1 / 3  # Of the sensitivity samples. Both graphs see the same ones, so few suffice.
# The fraction of the regression's update that is dropped if it would overfit. Augmented copies lower it.
_UNDERDETERMINED_SHRINKAGE = 0.5
QuantizeAt = Callable[[float], CompressedWeights]
"""Quantizes one layer at a given distortion."""
RatePolicy = Callable[[str, QuantizeAt], CompressedWeights]
"""Given a layer's name, chooses its distortion and returns the result."""


def make_constant_policy(distortion: float) -> RatePolicy:
    return lambda name, quantize: quantize(distortion)


class _CachedQuantizer:
    """A `QuantizeAt` that reconstructs its layer only once a result is missing from the cache."""

    def __init__(
        self, quantizer: WeightQuantizer, create_problem: Callable[[], QuantizationProblem], cache: ResultCache
    ) -> None:
        self._quantizer, self._get_problem, self._cache = quantizer, functools.cache(create_problem), cache
        self._skipped_distortions: list[float] = []
        self._entries: list[tuple[CompressedWeights, ResultCache]] = []

    def __call__(self, distortion: float) -> CompressedWeights:
        self._cache = self._cache.derive(distortion)
        self._skipped_distortions.append(distortion)
        self._entries.append((tensors := self._cache.get_or_compute(self._quantize_skipped), self._cache))
        return tensors

    def get_entry_of(self, tensors: CompressedWeights) -> ResultCache:
        return next(entry for result, entry in self._entries if result is tensors)

    def _quantize_skipped(self) -> CompressedWeights:
        """A quantizer may depend on its earlier calls, so those that the cache answered are made too."""
        while self._skipped_distortions:
            tensors = self._quantizer.quantize(self._get_problem(), self._skipped_distortions.pop(0))
        return tensors


def quantize_layers(
    graph: ModelGraph,
    allocation: BitAllocation,
    quantizers: Mapping[str, WeightQuantizer],
    rate_policy: RatePolicy,
    calibration: CalibrationContext | None,
    finetune: Callable[[ModelGraph, CompressedWeights], CompressedWeights] | None = None,
    progress: Progress = ignore_progress,
    cache: ResultCache | None = None,
    stored: ReconstructionStore | None = None,
) -> CompressedWeights:
    """Quantize the layers of `allocation`, and return their weights and corrected biases by name.

    Args:
        calibration: Without it, there is no reconstruction or error compensation.
        finetune: Given the graph with one more layer quantized, improves that layer's tensors.
        cache: Derived from every other argument but `rate_policy`. A layer that it holds is not computed again.
        stored: The layers with their float Hessians. A few samples of `calibration` then only correct the biases.
    """
    if calibration and stored:
        sample_count = math.ceil(_BIAS_SAMPLE_FRACTION * count_sensitivity_samples(graph, calibration))
        calibration = replace(calibration, dataset=calibration.dataset.select_first(sample_count))
    sampler = RegressionSampler(graph, calibration) if calibration else None
    shrinkage = 0.0
    if calibration and is_regression_underdetermined(graph, calibration):
        shrinkage = _UNDERDETERMINED_SHRINKAGE / calibration.augmentation_factor**0.5
    compressed: CompressedWeights = {}
    current, cache = graph, cache or ResultCache()

    has_biases = any(allocation.rate_distortion[name].layer.adjustable_bias for name in allocation.qmax)
    needs_current = finetune or (sampler and (has_biases or not stored))  # It is a second copy of every weight.

    def create_problem(name: str) -> QuantizationProblem:
        rate_distortion, options = allocation.rate_distortion[name], quantizers[name].reconstruction_options
        layer, weight = rate_distortion.layer, graph.tensors[name]
        if sampler and stored and layer.has_input_hessian:
            reconstruction = stored.load(name)
            if reconstruction.means:
                reconstruction = replace(reconstruction, means=compute_means(sampler.sample_pairs(current, layer)))
        elif sampler and layer.has_input_hessian:
            reconstruction = reconstruct_layer(layer, weight, sampler.sample_pairs(current, layer), *options)
            if shrinkage:
                matrix = layer.to_matrix(weight).lerp(reconstruction.matrix, 1 - shrinkage)
                reconstruction = replace(reconstruction, matrix=matrix)
        else:
            metric = rate_distortion.gradient_covariance
            reconstruction = LayerReconstruction.from_weight(layer, weight, options.block_size, metric)
        return QuantizationProblem(rate_distortion, reconstruction, allocation.qmax[name])

    for index, name in enumerate(allocation.qmax):
        progress("Quantizing layers", index, len(allocation.qmax))
        quantize = _CachedQuantizer(quantizers[name], partial(create_problem, name), cache.derive(name))
        tensors = rate_policy(name, quantize)
        cache = quantize.get_entry_of(tensors)
        if finetune:
            tensors = finetune(current.with_tensors(dequantize_weights(tensors)), tensors)
        compressed |= tensors
        if needs_current:
            current = current.with_tensors(dequantize_weights(tensors))
    return compressed
