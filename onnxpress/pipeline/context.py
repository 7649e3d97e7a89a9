"""What every stage of one `compress`, `sweep` or `export` call shares."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import fx

from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.gradients import FisherProbe, count_sensitivity_samples
from onnxpress.compressor.calibration.proxy_losses import make_distillation_loss, make_fisher_probe
from onnxpress.compressor.data.image_processors import make_black_and_white
from onnxpress.compressor.data.perturbed_splits import PerturbedSplits, perturb_splits
from onnxpress.compressor.data.splits import DataSplits, count_held_out
from onnxpress.compressor.data.tokenization import make_portable
from onnxpress.compressor.data.torch_datasets import convert_inputs_to_tensors
from onnxpress.compressor.graph.layers import Layer, count_macs, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.graph.size_limits import UNLIMITED
from onnxpress.compressor.models.binding import takes_token_ids
from onnxpress.compressor.models.preparation import PreparedModel
from onnxpress.compressor.quantization.config import (
    CodebookOptions,
    LayerConfig,
    QuantizationOptions,
    check_patterns,
    resolve_layer_config,
)
from onnxpress.compressor.training.augmentation import append_augmented_copies, can_augment
from onnxpress.compressor.training.distillation import Distiller
from onnxpress.exporters.frontends.onnx_model.emission import emit_template
from onnxpress.exporters.frontends.onnx_model.loading import OnnxSource
from onnxpress.exporters.frontends.pytorch import export_template
from onnxpress.exporters.frontends.template import ModelTemplate
from onnxpress.exporters.model_builder import FileBuilder, ModelBuilder
from onnxpress.exporters.targets.int8_partitioning import Int8Partitioner, Int8Plan
from onnxpress.exporters.targets.target import TARGETS, Target
from onnxpress.inputs.onnx_preparation import PreparedFile
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.result import Result
from onnxpress.pipeline.time_budget import TimeBudget
from onnxpress.runtime.data.perturbation import mix_perturbations
from onnxpress.runtime.metadata import AxisRecord, Metadata, Tokenizer
from onnxpress.runtime.metrics.evaluation import Accuracy
from onnxpress.runtime.metrics.tolerances import describe_large_loss
from onnxpress.runtime.metrics.user_metric import MetricFunction
from onnxpress.runtime.progress import Progress
from onnxpress.version import __version__

# A time budget is planned for this many quantization passes: one for a size goal, two otherwise, and more to prune.
_SIZE_PASSES, _ACCURACY_PASSES, _PRUNING_PASSES = 1.0, 2.0, 3.0
_MIN_LABELLED_BYTES = 3e6  # Under a smaller size goal, readable names for ImageNet's classes cost too much.
_MIN_LIMITED_COUNT = 256  # A preset's limit on MACs leaves this many calibration samples.
_MAX_AUGMENTATION_FACTOR = 4  # Further copies of the same images add little accuracy, and gigabytes of memory.
_PERTURBED_FRACTION = 2 / 3  # The validation samples of each perturbation, relative to the sensitivity samples.


@dataclass(frozen=True)
class PipelineContext:
    """The prepared model, its data and the user's options.

    Attributes:
        splits: None without calibration data.
        directory: A temporary directory for candidate files.
        metric: The user's own measure of quality.
    """

    prepared: PreparedModel
    splits: DataSplits | None
    config: CompressionConfig
    is_lossless: bool
    device: str
    directory: Path
    time_budget: TimeBudget
    progress: Progress
    metric: MetricFunction | None = None
    uses_cache: bool = False

    @property
    def target(self) -> Target:
        return TARGETS[self.config.target]

    @property
    def source(self) -> OnnxSource | None:
        """The user's `.onnx` file, if that is the model."""
        return self.prepared.source if isinstance(self.prepared, PreparedFile) else None

    @property
    def can_measure_loss(self) -> bool:
        """Whether there is data, and every output's metric is strong enough to choose bit rates by."""
        return self.splits is not None and "signal" not in self.prepared.output_kinds.values()

    @property
    def calibrates_once(self) -> bool:
        """Whether every trial quantizes with the float model's Hessians. Codebooks need other factorizations."""
        scope, config = self.prepared.preset.calibrates_once, self.config
        is_in_scope = scope == "always" or (scope == "near_lossless" and config.is_near_lossless)
        return is_in_scope and config.method not in ("pq", "palette")

    def export_template(self, graph: ModelGraph, layers: Sequence[Layer], tracked: Iterable[fx.Node]) -> ModelTemplate:
        self.progress("Exporting the graph", 0, 0)
        if self.source:
            return emit_template(self.source.model, graph, layers, tracked, self.target.allows_contrib_operators)
        return export_template(graph, layers, tracked, self.target.opset, self.target.allows_contrib_operators)

    def create_model_builder(
        self,
        template: ModelTemplate,
        plan: Int8Plan,
        config: CompressionConfig,
        skipped_layers: Mapping[str, str],
        dynamic_int8_layers: set[str],
    ) -> FileBuilder:
        return ModelBuilder(template, plan, self.make_metadata(config), skipped_layers, dynamic_int8_layers)

    def select_dynamic_int8_layers(self, layer_configs: Mapping[Layer, LayerConfig]) -> set[str]:
        """The layers whose activations are quantized at run time. A single file has static ranges instead."""
        return set()

    @property
    def quantization_pass_count(self) -> float:
        """The quantization passes that the size and accuracy goals are expected to take."""
        return _SIZE_PASSES if self.config.size and not self.config.max_drop else _ACCURACY_PASSES

    @cached_property
    def calibration(self) -> CalibrationContext | None:
        """The calibration split, reduced to what the time budget allows."""
        if not self.splits:
            return None
        graph = self.prepared.graph
        dataset = convert_inputs_to_tensors(self.splits.calibration)
        if max_macs := self.prepared.preset.max_calibration_macs:
            dataset = dataset.select_first(max(int(max_macs / max(count_macs(graph), 1.0)), _MIN_LIMITED_COUNT))
        self.time_budget.measure_throughput(graph.to(self.device), dataset)
        pass_count = self.quantization_pass_count + _PRUNING_PASSES * bool(self.config.speedup)
        fraction = self.time_budget.choose_sample_fraction(graph, dataset.sample_count, pass_count)
        max_count = self.prepared.preset.max_sensitivity_count
        calibration = CalibrationContext(dataset, self.config.seed, self.progress, max_sensitivity_count=max_count)
        return calibration.with_sample_fraction(min(fraction, 1.0))

    @cached_property
    def augmented_calibration(self) -> CalibrationContext | None:
        """`calibration`, with as many augmented copies of a small image set as the remaining `--time` allows."""
        calibration, graph = self.calibration, self.prepared.graph
        if not (calibration and self.prepared.preset.augments_images and can_augment(graph, calibration.dataset)):
            return calibration
        sample_count = calibration.dataset.sample_count
        affordable = self.time_budget.choose_sample_fraction(graph, sample_count, self.quantization_pass_count)
        if (factor := int(min(affordable, _MAX_AUGMENTATION_FACTOR))) <= 1:
            return calibration
        dataset = append_augmented_copies(calibration.dataset, factor - 1, self.config.seed)
        return replace(calibration, dataset=dataset, augmentation_factor=factor)

    @cached_property
    def beam_width(self) -> int:
        """The paths per row with which codes are searched: 1, unless `--time` exceeds what calibration can use."""
        calibration = self.calibration if self.config.is_near_lossless else self.augmented_calibration
        if not calibration or calibration.sample_fraction < 1:
            return 1
        sample_count, pass_count = calibration.dataset.sample_count, self.quantization_pass_count
        return self.time_budget.choose_beam_width(self.prepared.graph, sample_count, pass_count)

    @cached_property
    def perturbed(self) -> PerturbedSplits:
        assert self.splits and self.calibration
        graph = self.prepared.graph
        validation_count = int(_PERTURBED_FRACTION * count_sensitivity_samples(graph, self.calibration))
        is_image = len(graph.inputs) == 1 and not graph.is_per_call
        black_and_white = (
            make_black_and_white(self.prepared.preprocessing, self.prepared.processor) if is_image else None
        )
        return perturb_splits(self.splits, graph.to(self.device), black_and_white, validation_count)

    @cached_property
    def mixed_calibration(self) -> CalibrationContext | None:
        """`calibration`, with some of its samples perturbed."""
        if not (self.splits and self.calibration):
            return None
        mixed = convert_inputs_to_tensors(mix_perturbations(self.splits.calibration, self.perturbed.perturbations))
        return replace(self.calibration, dataset=mixed.select_first(self.calibration.dataset.sample_count))

    def check_patterns(self) -> None:
        layers, skipped_layers = find_layers(self.prepared.graph)
        weight_names = [*(layer.name for layer in layers), *skipped_layers]
        check_patterns("--exclude", self.config.exclude or (), weight_names)
        check_patterns("--float-activations", self.config.float_activations or (), weight_names)

    def resolve_layers(self, graph: ModelGraph) -> tuple[dict[Layer, LayerConfig], dict[str, str]]:
        """The configuration of each layer to quantize, and the reason that each other weight is kept in float32."""
        config = self.config
        options = QuantizationOptions(
            config.method,
            CodebookOptions(config.block, config.codewords, config.objective or "feedback", config.is_fixed_rate),
            allows_int8=config.activations != "float" and self.target.int8_qmax is not None,
            exclude=config.exclude or (),
            float_activations=config.float_activations or (),
        )
        layers, skipped_layers = find_layers(graph)
        configs = {
            layer: resolve_layer_config(layer, options, self.prepared.preset, bool(self.splits)) for layer in layers
        }
        skipped_layers |= {layer.name: configs[layer].skip_reason for layer in layers if configs[layer].skip_reason}
        return {layer: configs[layer] for layer in layers if layer.name not in skipped_layers}, skipped_layers

    def create_partitioner(self, graph: ModelGraph, layer_configs: Mapping[Layer, LayerConfig]) -> Int8Partitioner:
        layers = [layer for layer, config in layer_configs.items() if config.allows_int8]
        cost_model = (
            replace(self.target.cost_model, min_int8_saving=0.0) if self.config.speedup else self.target.cost_model
        )
        return Int8Partitioner(graph, layers, cost_model, requires_speedup=self.config.activations == "auto")

    def make_probe(self, graph: ModelGraph) -> FisherProbe:
        assert self.calibration
        prepared = self.prepared
        return make_fisher_probe(
            prepared.output_kinds.values(), graph, self.calibration, prepared.preset.softens_scores
        )

    def create_distiller(self, teacher: ModelGraph, temperature: float = 1.0) -> Distiller:
        assert self.splits
        return Distiller(
            teacher.to(self.device),
            convert_inputs_to_tensors(self.splits.distillation),
            convert_inputs_to_tensors(self.splits.validation.select_first(count_held_out(teacher))),
            self.prepared.preset.augments_images,
            make_distillation_loss(self.prepared.output_kinds.values(), temperature),
            self.config.seed,
            self.progress,
        )

    def attach_accuracy(self, result: Result, accuracy: Accuracy | None) -> Result:
        """`result` with `accuracy`, and with a warning about a large loss unless the user's metric bounds it."""
        warning = describe_large_loss(accuracy) if accuracy and not (self.metric and self.config.max_drop) else None
        return replace(result, accuracy=accuracy, warning=warning, notes=(*filter(None, [warning]), *result.notes))

    def make_metadata(self, config: CompressionConfig) -> Metadata:
        """The metadata of a file for `config`, without its layer records."""
        prepared = self.prepared
        settings = {name: value for name, value in asdict(config).items() if value is not None}
        return Metadata(
            version=__version__,
            settings={"method": "lossless"} if self.is_lossless else settings,
            preprocessing=prepared.preprocessing,
            classes=prepared.classes,
            labels=prepared.labels if not config.size or config.size >= _MIN_LABELLED_BYTES else None,
            outputs={name: kind for name, kind in prepared.output_kinds.items() if kind != "values"},
            tokenizer=self._portable_tokenizer,
            processor=prepared.processor,
            axes=_describe_axes(prepared),
            is_per_call=prepared.graph.is_per_call,
            columns=prepared.dataset.columns,
        )

    @cached_property
    def _portable_tokenizer(self) -> Tokenizer | None:
        return self.prepared.tokenizer and make_portable(self.prepared.tokenizer)


def _describe_axes(prepared: PreparedModel) -> dict[str, AxisRecord]:
    """The record of each dynamic axis but the batch. That of text is left out unless it has a limit."""
    graph, records = prepared.graph, {}
    for name in graph.sample_axes:
        sizes = graph.size_limits.get(name, range(1, UNLIMITED))
        if name in graph.size_limits or not takes_token_ids(prepared.specs):
            maximum = None if sizes.stop == UNLIMITED else sizes[-1]
            records[name] = AxisRecord(graph.example_sizes[name], sizes.start, maximum, sizes.step)
    return records
