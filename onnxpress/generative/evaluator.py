"""Runs the candidate directories of a generative model, through the cache, beside its float32 directory."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from onnxpress.compressor.quantization.encodings import dequantize_weights
from onnxpress.exporters import verification
from onnxpress.generative.context import GenerativeContext, list_model_inputs
from onnxpress.pipeline.candidate_builder import Candidate
from onnxpress.pipeline.candidate_evaluator import has_usable_bit_rate
from onnxpress.runtime.benchmark.generation_memory import measure_generation_cost
from onnxpress.runtime.benchmark.memory import LoadCost, measure_optional_costs
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.file_output import write_directory
from onnxpress.runtime.generation.evaluation import OUTPUT_NAME, measure_generative_accuracy
from onnxpress.runtime.generation.samples import Sample, SampleSet
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.metrics.evaluation import Accuracy
from onnxpress.runtime.metrics.user_metric import MetricFunction
from onnxpress.runtime.validation import CheckFailed

_SANITY_SAMPLE_COUNT, _MAX_SANE_KL = 2, 2.0
_INT8_TOLERANCE = 0.15  # The relative error of the logits. int8 activations cause a few percent.
_CHECKED_TOKEN_COUNT, _CACHED_STEP_COUNT = 32, 2


class DirectoryEvaluator:
    """An `Evaluator` of directories. A dataset's labels are indices into `sample_set`.

    Args:
        top_level_files: The configuration and tokenizer files, by name.
    """

    def __init__(
        self,
        context: GenerativeContext,
        top_level_files: Mapping[str, bytes],
        original: Candidate,
        sample_set: SampleSet,
    ) -> None:
        self._context, self._top_level_files, self._sample_set = context, top_level_files, sample_set
        self.original = original
        self.reference = self._load(original, context.directory / "float32")
        self._cached_session: tuple[Candidate, GenerativeSession] | None = None

    def list_files(self, candidate: Candidate) -> dict[str, bytes]:
        """The content of the candidate's directory, by relative path."""
        graph_files = candidate.serialized.list_files(Path([*self._context.graphs][-1]))
        return {**self._top_level_files, **{path.as_posix(): content for path, content in graph_files.items()}}

    def open_session(self, candidate: Candidate) -> GenerativeSession:
        if self._cached_session is None or self._cached_session[0] is not candidate:
            self._cached_session = None
            self._cached_session = candidate, self._load(candidate, self._context.directory / "compressed")
        return self._cached_session[1]

    def measure_accuracy(
        self, candidate: Candidate, dataset: Dataset, metric: MetricFunction | None = None
    ) -> Accuracy:
        samples = [self._sample_set.samples[index] for index in dataset.read_head(dataset.sample_count).labels]
        return self.measure_samples(candidate, replace(self._sample_set, samples=samples))

    def measure_samples(self, candidate: Candidate, sample_set: SampleSet) -> Accuracy:
        report_progress = partial(self._context.progress, "Measuring accuracy")
        return measure_generative_accuracy(self.open_session(candidate), self.reference, sample_set, report_progress)

    def measure_streaming(self, candidate: Candidate, dataset: Dataset) -> None:
        """`measure_accuracy` already runs through the cache."""

    def passes_sanity_check(self, candidate: Candidate, dataset: Dataset | None) -> bool:
        if dataset is None:
            return has_usable_bit_rate(candidate)
        accuracy = self.measure_samples(candidate, SampleSet(self._sample_set.samples[-_SANITY_SAMPLE_COUNT:]))
        return accuracy.outputs[OUTPUT_NAME]["token_kl"].value <= _MAX_SANE_KL

    @torch.no_grad()
    def verify(self, candidate: Candidate, sample: Sample, has_int8_kernels: bool) -> None:
        """Check the format, the folding, and the logits against the same weights in PyTorch."""
        self._context.progress("Checking the files", 0, 0)
        session = self.open_session(candidate)
        for path, reference in zip(session.directory.graph_paths, self.reference.directory.graph_paths, strict=True):
            verification.check_format(path)
            verification.check_folded(path, reference)
        assert sample.token_ids is not None
        token_ids = sample.token_ids[:_CHECKED_TOKEN_COUNT]
        inputs = map(torch.tensor, list_model_inputs(replace(sample, token_ids=token_ids)).values())
        (expected,) = candidate.graph.with_tensors(dequantize_weights(candidate.tensors))(*inputs)
        session.reset(sample.encoder_inputs)
        logits = session.force_tokens(token_ids, _CACHED_STEP_COUNT)
        error = verification.compute_relative_error(logits[None], expected.numpy())
        if not error <= (_INT8_TOLERANCE if has_int8_kernels else verification.FLOAT32_TOLERANCE):
            advice = "; try --activations float" * has_int8_kernels
            raise CheckFailed(f"the logits differ by {error:.2%} between onnxruntime and PyTorch{advice}")

    def measure_load_costs(self, candidate: Candidate) -> list[LoadCost | None]:
        """The candidate's and the reference's."""
        self._context.progress("Measuring load time and memory", 0, 0)
        sessions = [self.open_session(candidate), self.reference]
        return measure_optional_costs(lambda session: measure_generation_cost(session, 1, None), sessions)

    def _load(self, candidate: Candidate, directory: Path) -> GenerativeSession:
        shutil.rmtree(directory, ignore_errors=True)
        write_directory(self.list_files(candidate), directory)
        return GenerativeSession(directory, spin="within_calls")
