"""`inspect`: the contents of an `.onnx` file, on disk and after loading."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxpress.runtime.data.preprocessing import Preprocessing
from onnxpress.runtime.generation.directory import ModelDirectory
from onnxpress.runtime.inference.optimized_graph import count_file_bytes, count_tensor_bytes, load_optimized_graph
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import LayerRecord, Metadata, Processor
from onnxpress.runtime.tensor_spec import TensorSpec


@dataclass(frozen=True)
class Inspection:
    """A file's contents.

    Attributes:
        loaded_bytes: Its weights once onnxruntime has decoded them.
        operators: How many of each operator onnxruntime runs on this machine's CPU.
        version: The onnxpress that wrote it; empty for another tool's file.
    """

    path: Path
    bytes: int
    loaded_bytes: int
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    layers: tuple[LayerRecord, ...]
    operators: dict[str, int]
    version: str
    settings: Mapping[str, Any]
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None
    processor: Processor | None


@dataclass(frozen=True)
class DirectoryInspection:
    """The graphs of a generative model's directory. `bytes` is the size of everything in `onnx/`."""

    path: Path
    bytes: int
    files: tuple[Inspection, ...]


def inspect(file: str | Path) -> Inspection | DirectoryInspection:
    """Describe any `.onnx` file, or each graph of a generative model's directory.

    For another tool's file, each stored matrix or kernel counts as a layer.
    """
    if not Path(file).is_dir():
        return _inspect_file(file)
    directory = ModelDirectory.open(file)
    return DirectoryInspection(directory.path, directory.size_bytes, tuple(map(_inspect_file, directory.graph_paths)))


def _inspect_file(file: str | Path) -> Inspection:
    session = Session(file)
    metadata = Metadata.from_properties(session.metadata)
    optimized = load_optimized_graph(file)
    layers = metadata.layers
    if not metadata.version:
        layers = tuple(
            LayerRecord(
                t.name,
                onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name,
                math.prod(t.dims),
                count_tensor_bytes(t),
                "",
            )
            for t in onnx.load(file, load_external_data=False).graph.initializer
            if len(t.dims) > 1
        )
    return Inspection(
        session.path,
        count_file_bytes(session.path),
        optimized.weight_bytes,
        session.inputs,
        session.outputs,
        layers,
        dict(optimized.operators.most_common()),
        metadata.version,
        metadata.settings,
        metadata.preprocessing,
        metadata.classes,
        metadata.processor,
    )
