"""The expensive results that every candidate file of one graph shares, whatever the goal."""

from collections.abc import Collection
from functools import cached_property, partial

import torch
from torch import fx

from onnxpress.compressor.calibration.activation_observer import (
    ActivationObserver,
    measure_extremes,
    run_fake_quantized,
)
from onnxpress.compressor.calibration.activation_ranges import ActivationRanges
from onnxpress.compressor.calibration.gradients import split_sensitivity_data
from onnxpress.compressor.calibration.proxy_losses import make_loss_function
from onnxpress.compressor.calibration.result_cache import ResultCache
from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.data.torch_datasets import convert_inputs_to_tensors, make_tensor_dataset
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.graph.operators import merge_tokens
from onnxpress.compressor.quantization.sensitivity import (
    SensitivityAnalysis,
    analyze_sensitivity,
    assume_uniform_sensitivity,
    load_sensitivity,
    save_sensitivity,
)
from onnxpress.exporters.targets.float16 import convert_to_float16
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.pipeline.cache_key import open_result_cache
from onnxpress.pipeline.context import PipelineContext
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.data.perturbation import perturb_dataset
from onnxpress.runtime.metrics.output_kinds import create_metric

_PERTURBATION_SAMPLE_COUNT = 16  # For each layer that no gradient reaches.


class GraphAnalysis:
    """One graph's layer configurations, ONNX template, int8 partitioner and, on first use, sensitivity.

    Attributes:
        graph: On the calibration device. `template.graph` is the same on the CPU.
        layers: Those that may be quantized.
        skipped_layers: The reason that each other weight is kept in float32.
        float32_template: For the reference file. `template` has the target's compute dtype.
    """

    def __init__(self, graph: ModelGraph, context: PipelineContext) -> None:
        self._context = context
        cpu_graph = graph.to("cpu")
        target = context.target
        self.graph = cpu_graph.to(context.device)
        self.layer_configs, self.skipped_layers = context.resolve_layers(cpu_graph)
        self.layers = list(self.layer_configs)
        self.partitioner = context.create_partitioner(cpu_graph, self.layer_configs)
        self.float32_template = context.export_template(cpu_graph, self.layers, self.partitioner.quantization_points)
        self.template = (
            convert_to_float16(self.float32_template, target) if target.uses_float16 else self.float32_template
        )

    @cached_property
    def cache(self) -> ResultCache:
        return open_result_cache(self.graph, self._context).derive(self.layer_configs, self.partitioner.range_sources)

    @cached_property
    def sensitivity(self) -> SensitivityAnalysis:
        if not self._context.mixed_calibration or not self.layers:
            return assume_uniform_sensitivity(self.graph, self.layers)
        if (analysis := load_sensitivity(self.cache)) is None:
            save_sensitivity(analysis := self._analyze_sensitivity(), self.cache)
        return analysis

    def _analyze_sensitivity(self) -> SensitivityAnalysis:
        calibration = self._context.mixed_calibration
        assert calibration
        probe = self._context.make_probe(self.graph)
        observers = self._create_activation_observers(split_sensitivity_data(self.graph, calibration)[1])
        kinds = list(self._context.prepared.output_kinds.values())
        measure_loss = make_loss_function(
            self.graph, calibration.dataset.select_last(_PERTURBATION_SAMPLE_COUNT), kinds
        )
        has_heavy_tails = any(create_metric(kind).has_heavy_tails for kind in kinds)
        return analyze_sensitivity(
            self.graph,
            self.layer_configs,
            observers,
            calibration,
            probe,
            measure_loss,
            has_heavy_tails,
            self._context.calibrates_once,
        )

    def plan_int8(self, quantized_layers: Collection[str], max_loss: float) -> Int8Plan:
        """The plan with the most int8 arithmetic within `max_loss`, once a measurement has confirmed its loss."""
        if not self.sensitivity.activation_params:
            return Int8Plan()
        while True:
            plan = self.partitioner.make_plan(self._activation_ranges.params, quantized_layers, max_loss)
            self._context.progress("Measuring the int8 activations", 0, 0)
            if self._activation_ranges.confirm_or_repair(plan.range_sources):
                return plan

    @cached_property
    def _activation_ranges(self) -> ActivationRanges:
        calibration = self._context.mixed_calibration
        assert calibration
        held_out, _ = split_sensitivity_data(self.graph, calibration)
        kinds = list(self._context.prepared.output_kinds.values())
        measure_loss = make_loss_function(self.graph, held_out, kinds)
        return ActivationRanges(
            self.sensitivity.activation_params,
            self.sensitivity.unclipped_params,
            lambda params: self.cache.derive(params).get_or_compute(
                partial(measure_loss, partial(run_fake_quantized, self.graph, params))
            ),
            is_continuous=not self.graph.fx_graph.find_nodes(op="call_function", target=merge_tokens),
        )

    def _create_activation_observers(self, gradient_data: Dataset) -> dict[fx.Node, ActivationObserver]:
        """Their extremes cover `gradient_data`, perturbed samples and the whole pixel range."""
        context, graph, nodes = self._context, self.graph, self.partitioner.range_sources
        assert context.splits
        if not nodes:
            return {}
        pixel_range = context.perturbed.pixel_range
        allows_clipping = context.prepared.preset.has_bounded_inputs or pixel_range is not None
        datasets = [gradient_data]
        if not allows_clipping:  # A clipped range follows from `gradient_data` alone, some of which is perturbed.
            source = context.splits.calibration.select_last(gradient_data.sample_count)
            datasets += [convert_inputs_to_tensors(perturb_dataset(source, x)) for x in context.perturbed.perturbations]
        if pixel_range is not None:
            (example,) = graph.example_inputs
            black_and_white = torch.tensor(pixel_range).expand(2, *example.shape[1:])
            datasets.append(make_tensor_dataset([torch.cat([black_and_white] * len(example))]))
        context.progress("Measuring activation ranges", 0, 0)
        extremes = measure_extremes(graph, nodes, (inputs for x in datasets for inputs in iterate_inputs(x, graph)))
        return {
            node: ActivationObserver(node, extremes[node], allows_clipping and node not in graph.inputs)
            for node in nodes
        }

    def count_nonzero_weights(self) -> int:
        return sum(int(self.graph.tensors[layer.name].count_nonzero()) for layer in self.layers)
