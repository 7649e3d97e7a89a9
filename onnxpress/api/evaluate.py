"""`evaluate`: the accuracy of any `.onnx` file, or of a generative model's directory, on a dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.sources import DEFAULT_SAMPLE_COUNT, read_samples
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.user_code import load_metric
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.generation.evaluation import measure_generative_accuracy
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.inference.adapters import adapt_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.metrics.evaluation import Accuracy, measure_accuracy
from onnxpress.runtime.metrics.user_metric import MetricFunction
from onnxpress.runtime.progress import Progress, ignore_progress


def evaluate(
    file: str | Path,
    data: DataSource,
    *,
    against: str | Path | None = None,
    metric: MetricFunction | str | None = None,
    inputs: InputOptions | None = None,
    samples: int | None = None,
    provider: str = "cpu",
    progress: Progress = ignore_progress,
) -> Accuracy:
    """Score a file against the data's labels, against another file, or both.

    Args:
        against: The reference, such as the lossless export. It gets the same inputs, in its own dtypes.
        metric: Your own measure to report, as for `compress`.
        inputs: Pixel scaling and class names, for files whose metadata lacks them.
        samples: For a generative model's directory, the maximum number of windows, texts or clips. By default 128.
    """
    report_progress = partial(progress, "Measuring accuracy")
    if Path(file).is_dir():
        if metric:
            raise ValueError(f"--metric applies to an .onnx file, but {file} is a directory")
        accuracy = _evaluate_directory(
            file, data, against, inputs or InputOptions(), samples, provider, report_progress
        )
    elif samples is not None:
        raise ValueError(f"--samples applies to a generative model's directory, but {file} is not one")
    else:
        accuracy = _evaluate_file(file, data, against, metric, inputs, provider, report_progress)
    if not (accuracy.metric or any(accuracy.outputs.values())):
        raise ValueError("the data has no labels that fit the file's outputs; give labels, or a file with --against")
    return accuracy


def _evaluate_directory(
    path: str | Path,
    data: DataSource,
    against: str | Path | None,
    inputs: InputOptions,
    max_count: int | None,
    provider: str,
    report_progress: Callable[[int, int], None],
) -> Accuracy:
    session = GenerativeSession(path, provider, spin="within_calls")
    reference = GenerativeSession(against, provider, spin="within_calls") if against else None
    preprocessor = Preprocessor.load(path, inputs.tokenizer)
    sample_set = read_samples(data, preprocessor, inputs, DEFAULT_SAMPLE_COUNT if max_count is None else max_count)
    return measure_generative_accuracy(session, reference, sample_set, report_progress)


def _evaluate_file(
    file: str | Path,
    data: DataSource,
    against: str | Path | None,
    metric: MetricFunction | str | None,
    inputs: InputOptions | None,
    provider: str,
    report_progress: Callable[[int, int], None],
) -> Accuracy:
    session = Session(file, provider, spin="never" if against else "always")
    reference = Session(against, provider, spin="never") if against else None
    metadata = Metadata.from_properties(session.metadata)
    if reference and not metadata.version:
        reference_metadata = Metadata.from_properties(reference.metadata)
        names = {own_spec.name: spec.name for own_spec, spec in zip(session.outputs, reference.outputs, strict=False)}
        metadata = replace(
            reference_metadata,
            outputs={n: reference_metadata.outputs[m] for n, m in names.items() if m in reference_metadata.outputs},
        )
    dataset = open_data_for_session(session, data, inputs, metadata, reference)
    session, reference = (
        adapt_session(session, dataset.is_per_call),
        reference and adapt_session(reference, dataset.is_per_call),
    )
    return measure_accuracy(session, dataset, metadata.outputs, reference, report_progress, load_metric(metric))
