"""Measures, once per graph, the loss of quantizing each layer and each activation."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.activation_cache import ActivationCache
from onnxpress.compressor.calibration.activation_observer import ActivationObserver, ActivationQuantizationParams
from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.calibration.gradients import (
    FisherProbe,
    backpropagate,
    split_sensitivity_data,
)
from onnxpress.compressor.calibration.hessian import count_patches_per_batch, sample_patches
from onnxpress.compressor.calibration.reconstruction import PATCHES_PER_COLUMN
from onnxpress.compressor.calibration.reconstruction_store import ReconstructionStore
from onnxpress.compressor.calibration.regression import LayerReconstruction, reconstruct_layer
from onnxpress.compressor.calibration.result_cache import ResultCache
from onnxpress.compressor.calibration.token_frequency import estimate_token_weights
from onnxpress.compressor.calibration.weight_observer import WeightObserver
from onnxpress.compressor.data.batching import split_batches
from onnxpress.compressor.graph.equivalence import TorchFunction
from onnxpress.compressor.graph.layers import Layer, find_output_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, Values
from onnxpress.compressor.quantization.config import LayerConfig
from onnxpress.compressor.quantization.gptq import compute_two_sided_variances
from onnxpress.compressor.quantization.rate_distortion import RateDistortionModel

_ROUGH_PATCHES_PER_COLUMN = 6  # A rough Hessian suffices to shape the probe noise.
_HEADROOM_LOSS = 0.03  # What all activations together may lose for wider ranges.
_PERTURBATION_SCALE = 0.125  # Relative to the weights' RMS: about five bits per weight.
# Of an output row, relative to the rows that the data uses. A class that the data lacks gets under 4 bits fewer.
_MIN_OUTPUT_SENSITIVITY = 4.0**-3.75
# Relative to a row's RMS. Errors larger than the weights move later layers' inputs to where a float Hessian is blind.
_MAX_SHARED_SCALE = 1.5
_MIN_BATCH_COUNT = 8  # Batches alternate between two halves, whose agreement the weight observers measure.


@dataclass(frozen=True)
class SensitivityAnalysis:
    """Each layer's rate-distortion model by name, and the uint8 parameters of each observed activation.

    Attributes:
        unclipped_params: The best parameters among those that cover every observed value.
        reconstructions: The layers with their float Hessians, if those are precise enough to quantize with.
    """

    rate_distortion: Mapping[str, RateDistortionModel]
    activation_params: Mapping[fx.Node, ActivationQuantizationParams] = field(default_factory=dict)
    unclipped_params: Mapping[fx.Node, ActivationQuantizationParams] = field(default_factory=dict)
    reconstructions: ReconstructionStore | None = None


def save_sensitivity(analysis: SensitivityAnalysis, cache: ResultCache) -> None:
    """Each Hessian is an entry of its own, so that one is in memory at a time."""
    store = analysis.reconstructions
    for name in store.names if store and cache.directory else ():
        cache.derive("hessian", name).save(store and store.load(name))
    cache.save((replace(analysis, reconstructions=None), store and store.names))


def load_sensitivity(cache: ResultCache) -> SensitivityAnalysis | None:
    analysis, names = cache.load() or (None, None)
    if analysis is None or names is None:
        return analysis
    store = ReconstructionStore()
    for name in names:
        if (reconstruction := cache.derive("hessian", name).load()) is None:
            return None
        store.save(name, reconstruction)
    return replace(analysis, reconstructions=store)


def assume_uniform_sensitivity(graph: ModelGraph, layers: Sequence[Layer]) -> SensitivityAnalysis:
    """Without data, assume that equal relative errors matter equally in every layer and channel."""
    models = {}
    for layer in layers:
        reconstruction = LayerReconstruction.from_weight(layer, graph.tensors[layer.name])
        matrix = reconstruction.matrix
        sensitivity = 1 / (12 * matrix[:, :, 0].numel() * matrix.square().mean(2).clamp(min=1e-30))
        models[layer.name] = RateDistortionModel.measure(layer, reconstruction, sensitivity)
    return SensitivityAnalysis(models)


def analyze_sensitivity(
    graph: ModelGraph,
    layer_configs: Mapping[Layer, LayerConfig],
    activation_observers: Mapping[fx.Node, ActivationObserver],
    calibration: CalibrationContext,
    probe: FisherProbe,
    measure_loss: Callable[[TorchFunction], float],
    has_heavy_tails: bool = False,
    keeps_hessians: bool = False,
) -> SensitivityAnalysis:
    """Model the rate and distortion of the layers, and choose a range for each observed activation.

    Args:
        measure_loss: The loss of a modified graph, for the layers that no gradient reaches.
        has_heavy_tails: Whether a few samples' gradients far exceed the loss that they suffer. Each batch then counts
            equally, at the median gradient norm.
        keeps_hessians: Collect the Hessians on all samples but those of the gradients, and return them too.
    """
    generator = calibration.create_generator()
    hessian_data, gradient_data = split_sensitivity_data(graph, calibration)
    patches_per_column = _ROUGH_PATCHES_PER_COLUMN
    if keeps_hessians:
        hessian_data = calibration.dataset.select_first(calibration.dataset.sample_count - gradient_data.sample_count)
        patches_per_column = PATCHES_PER_COLUMN
    weight_observers, models = [], {}
    store = ReconstructionStore()
    for layer, reconstruction in _collect_hessians(
        graph, [*layer_configs], replace(calibration, dataset=hessian_data), patches_per_column, generator
    ):
        weight_observers.append(
            WeightObserver(graph, layer, reconstruction, generator, layer_configs[layer].is_two_sided)
        )
        hessian = reconstruction.hessian if keeps_hessians or layer_configs[layer].allows_transform else None
        store.save(layer.name, replace(reconstruction, hessian=hessian))
    gradient_calibration = replace(calibration, dataset=gradient_data)
    observed_count = _observe_gradients(
        graph, weight_observers, activation_observers, gradient_calibration, probe, has_heavy_tails
    )
    output_layers = find_output_layers(graph, layer_configs)
    for index, observer in enumerate(weight_observers):
        calibration.progress("Estimating bit rates", index, len(weight_observers))
        layer = observer.layer
        sensitivity = observer.compute_sensitivity() / observed_count
        if not sensitivity.any():
            sensitivity = _measure_by_perturbation(graph, layer, measure_loss, generator)
        if layer.kind == "embedding":
            token_weights = estimate_token_weights(graph, layer, calibration.dataset)
            sensitivity = sensitivity.sum() * observer.mix_head_weights(token_weights.to(sensitivity.device))[None]
        elif layer in output_layers:
            typical = float((sensitivity.double().square().sum() / sensitivity.sum()).nan_to_num(0.0, 0.0))
            sensitivity = sensitivity.clamp(min=_MIN_OUTPUT_SENSITIVITY * typical)
        covariance = observer.pop_gradient_covariance()
        models[layer.name] = _build_rate_distortion_model(
            layer,
            layer_configs[layer],
            store.load(layer.name),
            sensitivity,
            covariance,
            _MAX_SHARED_SCALE if keeps_hessians else math.inf,
        )
    observed = {node: observer for node, observer in activation_observers.items() if observer.has_gradient}
    params, unclipped_params = (
        {
            node: x.compute_params(observed_count, allows_clipping, _HEADROOM_LOSS / len(observed))
            for node, x in observed.items()
        }
        for allows_clipping in (True, False)
    )
    return SensitivityAnalysis(models, params, unclipped_params, store if keeps_hessians else None)


def _measure_by_perturbation(
    graph: ModelGraph, layer: Layer, measure_loss: Callable[[TorchFunction], float], generator: torch.Generator
) -> Tensor:
    """The sensitivity, taken to be equal in all rows, from the loss that uniform noise on the weights causes."""
    weight = graph.tensors[layer.name]
    scale = _PERTURBATION_SCALE * float(weight.square().mean().sqrt()) or 1.0
    noise = scale * (torch.rand(weight.shape, generator=generator) - 0.5).to(weight.device)
    rows = layer.to_matrix(weight)[:, :, 0]
    return torch.full_like(
        rows, measure_loss(graph.with_tensors({layer.name: weight + noise})) / scale**2 / rows.numel()
    )


def _collect_hessians(
    graph: ModelGraph,
    layers: Sequence[Layer],
    calibration: CalibrationContext,
    patches_per_column: float,
    generator: torch.Generator,
) -> Iterator[tuple[Layer, LayerReconstruction]]:
    """Each layer's unchanged weights, with its factored Hessian if it has one."""
    cache = ActivationCache(graph, calibration.dataset, graph_count=1)
    patches_per_column *= calibration.sample_fraction
    for index, layer in enumerate(layers):
        calibration.progress("Collecting Hessians", index, len(layers))
        weight = graph.tensors[layer.name]
        if not layer.has_input_hessian:
            yield layer, LayerReconstruction.from_weight(layer, weight)
            continue
        patch_count = count_patches_per_batch(layer, patches_per_column, cache.count_batches(layer.node))
        pairs = (
            sample_patches(layer, values[layer.input_node], values[layer.node], patch_count, generator)
            for (values,) in cache.advance_to(layer.node, graph)
        )
        yield layer, reconstruct_layer(layer, weight, pairs, updates_weights=False)


def _observe_gradients(
    graph: ModelGraph,
    weight_observers: Sequence[WeightObserver],
    activation_observers: Mapping[fx.Node, ActivationObserver],
    calibration: CalibrationContext,
    probe: FisherProbe,
    normalizes_gradient: bool,
) -> float:
    """Backpropagate every batch through the observers, and return the divisor that makes their sums means."""
    by_call = {
        call: observer
        for observer in weight_observers
        if observer.layer.is_matrix_product
        for call in observer.layer.calls
    }
    by_weight = {
        observer.layer.name: observer.observe_weight_gradient
        for observer in weight_observers
        if not observer.layer.is_matrix_product
    }

    def observe(split_index: int, node: fx.Node, values: Values, gradient: Tensor) -> None:
        if node in by_call:
            by_call[node].observe_call(node, values, gradient, split_index)
        if node in activation_observers:
            activation_observers[node].observe(values[node], gradient)

    dataset, nodes = calibration.dataset, {*by_call, *activation_observers}
    batches = split_batches(dataset, graph, max(dataset.sample_count // _MIN_BATCH_COUNT, 1))
    norms = []
    for index, indices in enumerate(batches):
        calibration.progress("Measuring sensitivity", index, len(batches))
        inputs, observe_split = dataset.read(indices).inputs, partial(observe, index % 2)
        norms.append(backpropagate(graph, inputs, nodes, probe, observe_split, by_weight, normalizes_gradient))
    return sum(map(len, batches)) / statistics.median(norms or [1.0]) ** 2


def _build_rate_distortion_model(
    layer: Layer,
    config: LayerConfig,
    reconstruction: LayerReconstruction,
    sensitivity: Tensor,
    covariance: Tensor | None,
    max_relative_scale: float,
) -> RateDistortionModel:
    """With a gradient `covariance`, error compensation moves a layer's errors to less sensitive directions."""
    if covariance is None:
        return RateDistortionModel.measure(
            layer, reconstruction, sensitivity, config.allows_transform, max_relative_scale
        )
    if layer.kind == "embedding":
        weight = layer.from_matrix(reconstruction.matrix)
        reconstruction = LayerReconstruction.from_weight(layer, weight, hessian=covariance)
        sensitivity = sensitivity * reconstruction.layout.compute_row_variances() / covariance[0].trace()
        return replace(RateDistortionModel.measure(layer, reconstruction, sensitivity), gradient_covariance=covariance)
    factorization = HessianFactorization.from_hessian(covariance)
    sensitivity = sensitivity * compute_two_sided_variances(factorization) / covariance[0].diagonal()
    model = RateDistortionModel.measure(layer, reconstruction, sensitivity, max_relative_scale=max_relative_scale)
    return replace(model, output_factorization=factorization)
