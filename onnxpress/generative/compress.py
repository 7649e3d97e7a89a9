"""`compress` of a generative model: one calibration, and a directory whose graphs share its weights."""

from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np

from onnxpress.compressor.data.generative.completion import complete_samples
from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.sources import read_samples
from onnxpress.compressor.data.splits import DataSplits
from onnxpress.compressor.devices import resolve_device
from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.exporters.generative.graphs import export_graphs
from onnxpress.exporters.generative.signatures import describe_encoder
from onnxpress.exporters.generative.verification import check_generation
from onnxpress.exporters.targets.target import TARGETS
from onnxpress.generative.context import GenerativeContext, PreparedGenerator, make_index_dataset
from onnxpress.generative.evaluator import DirectoryEvaluator
from onnxpress.generative.export import LATENCY_NOTE, time_decoding_step
from onnxpress.generative.loading import GenerativeModel, load_generative_model
from onnxpress.generative.output import check_output_directory, stage_directory
from onnxpress.pipeline.candidate_builder import CandidateBuilder
from onnxpress.pipeline.candidate_evaluator import list_layer_notes
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.goals import GoalSearch
from onnxpress.pipeline.graph_analysis import GraphAnalysis
from onnxpress.pipeline.initialization import ModelArguments
from onnxpress.pipeline.result import Result
from onnxpress.pipeline.time_budget import TimeBudget
from onnxpress.runtime.generation.samples import Sample, SampleSet
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.progress import Progress
from onnxpress.runtime.temporary_files import create_temporary_directory

# An encoder-decoder's sample has far fewer decoder tokens than a window of text.
_MAX_WINDOW_COUNT, _MAX_ENCODER_DECODER_COUNT = 72, 192
_MIN_SAMPLE_COUNT = 8
_HELD_OUT_FRACTION = 1 / 8  # For testing, and as much again for validation.


def compress_directory(
    arguments: ModelArguments, config: CompressionConfig, output: Path, progress: Progress
) -> Result:
    """Write the compressed directory of `hf:NAME`, once it has been verified and measured."""
    start_time, spec = perf_counter(), str(arguments.model)
    check_output_directory(output, spec)
    config.check_data(arguments.data is not None)
    device = resolve_device(arguments.device)
    progress("Loading the model", 0, 0)
    loaded = load_generative_model(spec, arguments.weights)
    has_data = arguments.data is not None or arguments.eval_data is not None
    preprocessor = Preprocessor.load(spec.removeprefix("hf:"), arguments.inputs.tokenizer) if has_data else None
    evaluation_set = None
    if preprocessor and arguments.eval_data is not None:
        evaluation_set = read_samples(arguments.eval_data, preprocessor, arguments.inputs)
    sample_set = _read_shuffled_samples(arguments, loaded, preprocessor, config.seed)
    with create_temporary_directory() as directory, fork_seeded_rng(config.seed):
        progress("Exporting the graphs", 0, 0)
        graphs = export_graphs(loaded.module, TARGETS[config.target])
        test_count = max(int(_HELD_OUT_FRACTION * len(sample_set.samples)), 2) * (arguments.data is not None)
        held_out_count = test_count * (1 + config.needs_validation_data)
        samples = sample_set.samples[held_out_count:]
        if preprocessor and arguments.data is not None:
            calibration_set = replace(sample_set, samples=samples)
            samples = complete_samples(loaded.module, preprocessor, calibration_set, config.seed, progress).samples
        progress("Tracing", 0, 0)
        prepared = PreparedGenerator.from_samples(loaded.module, samples, arguments.data is not None)
        test, validation = map(make_index_dataset, np.split(np.arange(held_out_count), [test_count]))
        calibration = prepared.supported_dataset
        splits = DataSplits(calibration, calibration, validation, test) if prepared.has_data else None
        time_budget = TimeBudget(None, start_time)
        context = GenerativeContext(
            prepared,
            splits,
            config,
            False,
            device,
            directory,
            time_budget,
            progress,
            None,
            arguments.uses_cache,
            graphs,
        )
        context.check_patterns()
        builder = CandidateBuilder(GraphAnalysis(prepared.graph, context), context, config)

        progress("Checking the export", 0, 0)
        evaluator = DirectoryEvaluator(context, loaded.files, builder.build_reference(), sample_set)
        loaded.module.set_attn_implementation("eager")  # The default one ignores a soft cap on the scores.
        check_generation(evaluator.reference, loaded.module, config.seed)
        candidate = GoalSearch(builder, evaluator, prepared.graph, is_pruned=False).find_candidate()

        session = evaluator.open_session(candidate)
        records = (Metadata.from_properties(x.metadata).layers for x in (session.encoder, session.decoder) if x)
        layers = tuple({layer.name: layer for part in records for layer in part}.values())
        evaluator.verify(candidate, samples[0], any(layer.arithmetic == "int8" for layer in layers))
        accuracy = evaluator.measure_samples(candidate, evaluation_set) if evaluation_set else None
        accuracy = accuracy or (evaluator.measure_accuracy(candidate, test) if splits else None)
        progress("Timing", 0, 0)
        latency_ms, original_latency_ms = (time_decoding_step(x, loaded.module) for x in (session, evaluator.reference))
        load, original_load = evaluator.measure_load_costs(candidate)
    with stage_directory(evaluator.list_files(candidate), output):
        pass  # The same files have been verified.
    notes = (*loaded.notes, *sample_set.notes, *list_layer_notes(layers, context), LATENCY_NOTE)
    result = Result(
        path=output,
        bytes=len(candidate.serialized),
        original_bytes=len(evaluator.original.serialized),
        latency_ms=latency_ms,
        original_latency_ms=original_latency_ms,
        accuracy=None,
        layers=layers,
        notes=notes,
        seconds=perf_counter() - start_time,
        load=load,
        original_load=original_load,
    )
    return context.attach_accuracy(result, accuracy)


def _read_shuffled_samples(
    arguments: ModelArguments, loaded: GenerativeModel, preprocessor: Preprocessor | None, seed: int
) -> SampleSet:
    """Without data, two samples that only serve for tracing."""
    has_encoder = loaded.module.config.is_encoder_decoder
    if preprocessor is None or arguments.data is None:
        examples = describe_encoder(loaded.module).example_inputs if has_encoder else {}
        return SampleSet([Sample(np.arange(1, 9), {name: x[:1].numpy() for name, x in examples.items()})] * 2)
    max_count = _MAX_ENCODER_DECODER_COUNT if has_encoder else _MAX_WINDOW_COUNT
    sample_set = read_samples(arguments.data, preprocessor, arguments.inputs, max_count)
    if (count := len(sample_set.samples)) < _MIN_SAMPLE_COUNT:
        raise ValueError(f"the data has {count} samples; give at least {_MIN_SAMPLE_COUNT}, and better {max_count}")
    return replace(
        sample_set, samples=[sample_set.samples[i] for i in np.random.default_rng(seed).permutation(count).tolist()]
    )
