"""Runs the pipeline for `compress`, with the options that add to its file or to its report."""

from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from onnxpress.compressor.data.tokenization import get_tokenizer_path, serialize_tokenizer
from onnxpress.pipeline.compression import CompressionPipeline
from onnxpress.pipeline.image_input import ImageInput
from onnxpress.pipeline.initialization import ModelArguments
from onnxpress.pipeline.result import Result
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.file_output import check_output_path


@dataclass(frozen=True)
class OutputExtras:
    """The arguments of `compress` of the same names."""

    baseline: bool
    embed_preprocessing: bool
    save_tokenizer: bool


def produce_files(
    pipeline: CompressionPipeline,
    arguments: ModelArguments,
    extras: OutputExtras,
    output_path: Path,
    test_data: Dataset | None,
    start_time: float,
) -> tuple[Result, dict[Path, bytes]]:
    """The result, and the files to write. An option that does not suit the model is rejected before the long work."""
    context, files = pipeline.context, {}
    if extras.save_tokenizer:
        if context.prepared.tokenizer is None:
            raise ValueError("--save-tokenizer needs a text model; name its tokenizer with --tokenizer")
        check_output_path(path := get_tokenizer_path(output_path), [arguments.data, arguments.eval_data])
        files[path] = serialize_tokenizer(context.prepared.tokenizer).encode()
    image_input = ImageInput(pipeline, arguments) if extras.embed_preprocessing else None
    size = context.config.size
    candidate = pipeline.compress(max(size - image_input.extra_bytes, 1) if size and image_input else size)
    result = pipeline.evaluator.verify_and_measure(
        candidate, output_path, None if image_input else test_data, start_time
    )
    serialized = candidate.serialized
    if image_input:
        result = image_input.update_result(result, serialized := image_input.embed(serialized))
    if extras.baseline:
        result = pipeline.evaluator.add_baseline(result, test_data)
    return replace(result, seconds=perf_counter() - start_time), files | serialized.list_files(output_path)
