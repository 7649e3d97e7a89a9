"""Loads the model and data of one `compress`, `sweep` or `export` call, and creates its pipeline."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from onnxpress.compressor.data.input_options import InputOptions, OutputKindOption
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.data.splits import split_data
from onnxpress.compressor.devices import resolve_device
from onnxpress.compressor.graph.diagnostics import ExportError
from onnxpress.compressor.models.preparation import PreparedModel, prepare_model
from onnxpress.compressor.runs.loading import ModelSource, open_model
from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.compressor.user_code import load_metric
from onnxpress.exporters.targets.target import TARGETS
from onnxpress.inputs.onnx_preparation import PreparedFile, is_onnx_file, prepare_file
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.pipeline.compression import CompressionPipeline
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.context import PipelineContext
from onnxpress.pipeline.time_budget import TimeBudget
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.metrics.user_metric import MetricFunction
from onnxpress.runtime.progress import Progress
from onnxpress.runtime.temporary_files import create_temporary_directory
from onnxpress.runtime.validation import CheckFailed


@dataclass(frozen=True)
class ModelArguments:
    """The unprocessed model and data arguments, as `compress` documents them."""

    model: ModelSource
    weights: str | Path | None
    source: nn.Module | str | None
    data: DataSource | None
    eval_data: DataSource | None
    inputs: InputOptions
    output_kind: OutputKindOption | None
    device: str
    metric: MetricFunction | str | None = None
    trust_code: bool = False
    outputs: Sequence[str] = ()
    uses_cache: bool = False


@contextlib.contextmanager
def open_pipeline(
    arguments: ModelArguments,
    config: CompressionConfig,
    start_time: float,
    progress: Progress,
    is_lossless: bool = False,
) -> Iterator[tuple[CompressionPipeline, Dataset | None]]:
    """Yield the pipeline and the dataset to report on, within a temporary directory and seeded generators."""
    config.check_data(arguments.data is not None)
    if arguments.metric is not None and arguments.data is None and arguments.eval_data is None:
        raise ValueError("--metric needs --data or --eval")
    device, metric = resolve_device(arguments.device), load_metric(arguments.metric)
    with create_temporary_directory() as directory, fork_seeded_rng(config.seed):
        prepared = _prepare(arguments, config, is_lossless, directory, progress)
        time_budget = TimeBudget(config.time, start_time)
        progress("Tracing", 0, 0)

        def create_pipeline(prepared: PreparedModel) -> CompressionPipeline:

            dataset, graph, splits = prepared.supported_dataset, prepared.graph, None
            skipped_count = prepared.dataset.sample_count - dataset.sample_count
            if skipped_count > dataset.sample_count and not (is_lossless or prepared.tokenizer):
                raise ValueError(f"{skipped_count:,} samples of the data do not fit: {'; '.join(graph.notes)}")
            if prepared.has_data and not is_lossless:
                needs_held_out = config.distils or prepared.is_classifier
                splits = split_data(dataset, graph, config.seed, config.needs_validation_data, needs_held_out)
            return CompressionPipeline(
                PipelineContext(
                    prepared,
                    splits,
                    config,
                    is_lossless,
                    device,
                    directory,
                    time_budget,
                    progress,
                    metric,
                    arguments.uses_cache,
                )
            )

        pipeline = (
            create_pipeline(prepared)
            if isinstance(prepared, PreparedFile)
            else _create_with_fewer_axes(create_pipeline, prepared)
        )
        test_data = pipeline.context.splits.test if pipeline.context.splits else None
        if arguments.eval_data is not None:
            metadata = replace(pipeline.context.make_metadata(config), tokenizer=prepared.tokenizer)
            options = replace(arguments.inputs, shape=None, mean=None, std=None)  # The metadata holds these.
            test_data = open_data_for_session(pipeline.evaluator.reference_file, arguments.eval_data, options, metadata)
        if test_data and (metric or arguments.eval_data is not None):
            pipeline.evaluator.check_scorable(test_data)
        yield pipeline, test_data


def _prepare(
    arguments: ModelArguments, config: CompressionConfig, is_lossless: bool, directory: Path, progress: Progress
) -> PreparedModel:
    data, options, kind = arguments.data, arguments.inputs, arguments.output_kind
    if not is_onnx_file(arguments.model):
        loaded = open_model(arguments.model, arguments.weights, arguments.source, arguments.trust_code, progress)
        return prepare_model(
            replace(loaded, outputs=arguments.outputs or loaded.outputs), data, options, kind, config.seed
        )
    if arguments.weights or arguments.source or options.constants:
        raise ValueError("--weights, --source and --constant do not apply to an .onnx file")
    progress("Loading the model", 0, 0)
    fuses_attention = TARGETS[config.target].allows_contrib_operators and not is_lossless
    return prepare_file(Path(str(arguments.model)), data, options, arguments.outputs, kind, fuses_attention, directory)


def _create_with_fewer_axes(
    create_pipeline: Callable[[PreparedModel], CompressionPipeline], prepared: PreparedModel
) -> CompressionPipeline:
    """A graph that traces may still not export with all of its dynamic axes. The first error is the one to report."""
    graph = prepared.graph
    try:
        return create_pipeline(prepared)
    except ExportError, CheckFailed:
        for names in dict.fromkeys(filter(None, [tuple(graph.sample_axes), tuple(graph.example_sizes)])):
            with contextlib.suppress(ValueError, CheckFailed):
                return create_pipeline(replace(prepared, fixed_axes=names))
        raise
