"""Decides whether a call of `export` or `compress` asks for a generative model's directory."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from onnxpress.compressor.models.hugging_face import find_model_class
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.initialization import ModelArguments
from onnxpress.pipeline.output_files import OutputExtras

_DATA_OPTIONS = ("tokenizer", "text_columns", "label_column", "ignore_columns")


def is_generative_request(model: object, output: str | Path) -> bool:
    """Whether `model` is an `hf:` spec of a model that generates, and `output` does not end in `.onnx`."""
    if not isinstance(model, str) or not model.startswith("hf:") or Path(output).suffix.lower() == ".onnx":
        return False
    model_class = find_model_class(model.removeprefix("hf:"))
    return hasattr(model_class, "can_generate") and model_class.can_generate()


def check_compress_options(arguments: ModelArguments, config: CompressionConfig, extras: OutputExtras) -> None:
    """Raise if `compress` has an option that applies only to a single file."""
    options: dict[str, object] = {name: getattr(arguments, name) for name in ("source", "outputs", "output_kind")}
    options |= {name: getattr(config, name) for name in ("speedup", "metric", "time", "distil")}
    flags = asdict(extras) | {"activations=int8": config.activations == "int8"}
    options |= {name: is_set or None for name, is_set in flags.items()}
    reject_file_options(options | {name: x for name, x in vars(arguments.inputs).items() if name not in _DATA_OPTIONS})


def reject_file_options(options: Mapping[str, object]) -> None:
    """Raise if any of `options`, which apply only to a single file, is neither None nor an empty collection."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, tuple | list | dict) and not value):
            raise ValueError(
                f"{name} does not apply to a generative model's directory; omit it, or write an .onnx file"
            )
