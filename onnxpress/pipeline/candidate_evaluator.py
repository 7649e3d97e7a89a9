"""Runs candidate files in onnxruntime: to select between them, to verify the selected one, and to measure it."""

import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from onnxpress.compressor.data.verification_inputs import select_verification_batches
from onnxpress.compressor.graph.equivalence import TorchFunction
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.models.signature import find_state_outputs
from onnxpress.compressor.quantization.encodings import dequantize_weights
from onnxpress.exporters import verification
from onnxpress.exporters.frontends.onnx_model.fixed_noise import with_fixed_noise
from onnxpress.exporters.serialization import SerializedModel
from onnxpress.pipeline.baseline import measure_baseline
from onnxpress.pipeline.candidate_builder import Candidate
from onnxpress.pipeline.context import PipelineContext
from onnxpress.pipeline.result import Result
from onnxpress.runtime.benchmark.latency import time_sessions
from onnxpress.runtime.benchmark.memory import LoadCost, measure_load_cost, measure_optional_costs
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.inference.adapters import CachedSession, StreamingSession, adapt_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.messages import format_names
from onnxpress.runtime.metadata import LayerRecord, Metadata
from onnxpress.runtime.metrics.evaluation import Accuracy, measure_accuracy, run_batch
from onnxpress.runtime.metrics.tolerances import beats_mean_baseline
from onnxpress.runtime.metrics.user_metric import MetricFunction

_TIMING_SECONDS = 0.4  # Per file, for the report. A speed goal is timed for longer.
_STREAM_STEP_COUNT = 128
_SANITY_SAMPLE_COUNT = 24  # Enough to detect a broken file.
_MIN_DATA_FREE_BITS = 1.5  # Per weight. Round-to-nearest below this rate destroys a model.


class Evaluator(Protocol):
    """What the goal searches need, for a file or a directory. `CandidateEvaluator` documents the methods."""

    original: Candidate

    def measure_accuracy(
        self, candidate: Candidate, dataset: Dataset, metric: MetricFunction | None = None
    ) -> Accuracy: ...

    def measure_streaming(self, candidate: Candidate, dataset: Dataset) -> Accuracy | None: ...

    def passes_sanity_check(self, candidate: Candidate, dataset: Dataset | None) -> bool: ...


class CandidateEvaluator:
    """Compares candidates with the float32 file `original`, which it first verifies against `expected_model`."""

    def __init__(self, context: PipelineContext, original: Candidate, expected_model: TorchFunction) -> None:
        self._context, self._prepared, self._progress = context, context.prepared, context.progress
        self._directory = Path(tempfile.mkdtemp(dir=context.directory))
        self.original = original
        self._cached_timing: tuple[SerializedModel, tuple[float, float, tuple[LayerRecord, ...]]] | None = None
        self._cached_session: tuple[SerializedModel, Session] | None = None
        self._progress("Checking the export", 0, 0)
        # onnxruntime accepts some degenerate sizes, such as a pool's window beyond its input, that torch rejects.

        self._batches = select_verification_batches(
            self._prepared.supported_dataset, original.graph, [expected_model, *[original.graph] * bool(context.source)]
        )
        self.reference_file = Session(self._write_file(original, "float32.onnx"), spin="never")
        self.reference = adapt_session(CachedSession(self.reference_file), original.graph.is_per_call)
        self.check_reference_matches(expected_model)

    def check_reference_matches(self, model: TorchFunction) -> None:
        verification.check_outputs(self.reference, self._batches, model, mask_index=self._prepared.mask_index)

    def check_float16(self, graph: ModelGraph) -> None:
        verification.check_float16(graph, self._prepared.supported_dataset.read_head(_SANITY_SAMPLE_COUNT).inputs)

    def check_scorable(self, dataset: Dataset) -> None:
        """Score a few samples, so that unusable evaluation data or a faulty metric is rejected before the long work."""
        order = np.arange(dataset.sample_count) if dataset.lengths is None else dataset.lengths.argsort()
        spread = dataset.select(np.unique(order[np.linspace(0, dataset.sample_count - 1, 8).astype(int)]))
        metric = self._context.metric  # It may be undefined on a few samples, so it gets them all.
        measure_accuracy(self.reference, dataset if metric else spread, self._prepared.output_kinds, metric=metric)

    def measure_accuracy(
        self, candidate: Candidate, dataset: Dataset, metric: MetricFunction | None = None
    ) -> Accuracy:
        session, kinds = self._open(candidate), self._prepared.output_kinds
        report_progress = partial(self._progress, "Measuring accuracy")
        return measure_accuracy(session, dataset, kinds, self.reference, report_progress, metric)

    def measure_streaming(self, candidate: Candidate, dataset: Dataset) -> Accuracy | None:
        """For a model with a recurrent state: the accuracy on a stream in which each file is fed its own state."""
        if not (state_outputs := find_state_outputs(self.original.graph)):
            return None
        session, reference = (StreamingSession(x, state_outputs) for x in (self._open(candidate), self.reference))
        stream = dataset.select(np.resize(np.arange(dataset.sample_count), _STREAM_STEP_COUNT))
        # The first pass only settles the state, whose transient would inflate each channel's deviation.
        measure_accuracy(session, stream, self._prepared.output_kinds, reference)
        return measure_accuracy(session, stream, self._prepared.output_kinds, reference)

    def passes_sanity_check(self, candidate: Candidate, dataset: Dataset | None) -> bool:
        """Whether the candidate's outputs still track the reference's. Without data, only its bit rate can tell."""
        if dataset is None:
            return has_usable_bit_rate(candidate)
        head, session = dataset.select_first(_SANITY_SAMPLE_COUNT), self._open(candidate)
        batches = [
            head.read(indices).inputs for indices in head.split_by_shape(1 if head.is_per_call else head.sample_count)
        ]
        actual, expected = (
            zip(*(run_batch(x, inputs) for inputs in batches), strict=True) for x in (session, self.reference)
        )
        return all(map(beats_mean_baseline, actual, expected, strict=True))

    def verify_and_measure(
        self, candidate: Candidate, output_path: Path, dataset: Dataset | None, start_time: float
    ) -> Result:
        """Verify the candidate, then measure it against the reference."""
        self._progress("Checking the file", 0, 0)
        path = self._write(candidate)
        target = self._context.target
        if not target.allows_contrib_operators:
            verification.check_portable(path)
        verification.check_format(path, self._context.source.path if self._context.source else None)
        if candidate is not self.original:
            verification.check_folded(path, self.reference.path)
            graph = candidate.graph.with_tensors(dequantize_weights(candidate.tensors))
            simulation: TorchFunction | None = None
            if candidate.int8_plan.activation_params:
                simulation = verification.simulate_int8(graph, candidate.tensors, candidate.int8_plan)
            elif target.uses_float16:
                simulation = verification.simulate_float16(graph)
            variable = [
                name for name, axes in zip(graph.output_names, graph.output_axes, strict=True) if "data" in axes
            ]
            verification.check_outputs(
                self._open(candidate), self._batches, graph, simulation, self._prepared.mask_index, variable
            )
        accuracy = self.measure_accuracy(candidate, dataset, self._context.metric) if dataset else None

        reference_ms, candidate_ms, layers = self._measure_latencies(candidate, _TIMING_SECONDS)
        notes = (
            *self._prepared.notes,
            *candidate.graph.notes,
            *(dataset.notes if dataset else ()),
        )
        if not self._context.is_lossless:
            notes += list_layer_notes(layers, self._context)
        if not target.runs_on_cpu:
            notes += (f"its latency is this CPU's; measure it with `bench --provider {target.provider}` on the GPU",)
        notes += tuple(
            f"the weights are too large for one .onnx file, and are stored in {file}; keep the two together"
            for file in candidate.serialized.external_data
        )
        sizes = len(candidate.serialized), len(self.original.serialized)
        load, original_load = self._measure_load_costs(candidate)
        seconds = time.perf_counter() - start_time
        latencies = candidate_ms, reference_ms
        result = Result(output_path, *sizes, *latencies, None, layers, notes, seconds, None, load, original_load)
        return self._context.attach_accuracy(result, accuracy)

    def add_baseline(self, result: Result, dataset: Dataset | None) -> Result:
        """`result`, with onnxruntime's best int8 measured on `dataset`."""

        def measure(session: Session) -> Accuracy | None:
            kinds, report_progress = self._prepared.output_kinds, partial(self._progress, "Measuring the baseline")
            metric = self._context.metric
            return (
                measure_accuracy(session, dataset, kinds, self.reference, report_progress, metric) if dataset else None
            )

        baseline = measure_baseline(self._context, self.reference.path, self._single_sample, _TIMING_SECONDS, measure)
        notes = ("onnxruntime's quantizer fails on this model, so there is no baseline",) * (baseline is None)
        return replace(result, baseline=baseline, notes=result.notes + notes)

    def measure_speedup(self, candidate: Candidate) -> float:
        """The reference's latency divided by the candidate's, on one sample."""
        self._cached_timing = None
        reference_ms, candidate_ms, _ = self._measure_latencies(candidate, 3 * _TIMING_SECONDS)
        return reference_ms / candidate_ms

    def _measure_latencies(self, candidate: Candidate, seconds: float) -> tuple[float, float, tuple[LayerRecord, ...]]:
        """Both latencies and the layer records. Cached, so that the report shows the timing that met the goal."""
        if self._cached_timing is None or self._cached_timing[0] is not candidate.serialized:
            self._progress("Timing", 0, 0)
            files = dict.fromkeys([self.reference.path, self._write(candidate)])
            sessions = [adapt_session(Session(file), candidate.graph.is_per_call) for file in files]
            latencies = time_sessions([(session, self._single_sample) for session in sessions], seconds)
            layers = Metadata.from_properties(sessions[-1].metadata).layers
            self._cached_timing = (
                candidate.serialized,
                (latencies[0].get_quiet_median_ms(), latencies[-1].get_quiet_median_ms(), layers),
            )
        return self._cached_timing[1]

    def _measure_load_costs(self, candidate: Candidate) -> list[LoadCost | None]:
        """The candidate's and the reference's."""
        self._progress("Measuring load time and memory", 0, 0)
        inputs = [x[0, ...] for x in self._single_sample] if candidate.graph.is_per_call else self._single_sample
        return measure_optional_costs(lambda x: measure_load_cost(x, inputs), [self._open(candidate), self.reference])

    @property
    def _single_sample(self) -> list[np.ndarray]:
        return [x[: self.reference.fixed_batch_size or 1].numpy() for x in self._prepared.example_inputs]

    def _open(self, candidate: Candidate) -> Session:
        """The latest candidate's session is kept, since loading takes seconds for a large model."""
        if self._cached_session is None or self._cached_session[0] is not candidate.serialized:
            session = adapt_session(Session(self._write(candidate), spin="never"), candidate.graph.is_per_call)
            self._cached_session = candidate.serialized, session
        return self._cached_session[1]

    def _write(self, candidate: Candidate) -> Path:
        return self.reference.path if candidate is self.original else self._write_file(candidate, "compressed.onnx")

    def _write_file(self, candidate: Candidate, name: str) -> Path:
        is_random = self._context.source and self._context.source.is_random
        serialized = with_fixed_noise(candidate.serialized) if is_random else candidate.serialized
        return serialized.write_temporary(self._directory / name)


def has_usable_bit_rate(candidate: Candidate) -> bool:
    weight_count = sum(tensor.encoding.decode().numel() for tensor in candidate.tensors.values())
    return 8 * len(candidate.serialized) >= _MIN_DATA_FREE_BITS * weight_count


def list_layer_notes(layers: tuple[LayerRecord, ...], context: PipelineContext) -> tuple[str, ...]:
    notes = []
    for reason in dict.fromkeys(layer.note for layer in layers if layer.note):
        names = [layer.name for layer in layers if layer.note == reason]
        notes.append(f"kept in float32 ({reason}): {format_names(names)}")
    uniform_layers = [layer.name for layer in layers if layer.form == "grid"]
    if uniform_layers and context.config.method in ("pq", "palette"):
        notes.append(
            "uniformly quantized, being too small or too high in bit rate for a codebook: "
            f"{format_names(uniform_layers)}"
        )
    if not context.prepared.has_data:
        notes.append(
            "without --data, weights were quantized without calibration and arithmetic stays float; "
            "a few hundred unlabelled samples allow int8 kernels, a smaller file and a measured accuracy"
        )
    elif context.config.is_near_lossless and not context.can_measure_loss:
        notes.append("an output's length depends on the data, so its loss cannot be bounded, and weights have 8 bits")
    return tuple(notes)
