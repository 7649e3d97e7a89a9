"""Writes a generative model's directory, without touching files that are not its own."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from onnxpress.exporters.serialization import EXTERNAL_DATA_PATTERN
from onnxpress.generative.loading import TOP_LEVEL_FILES
from onnxpress.runtime.file_output import check_output_path, write_directory
from onnxpress.runtime.generation.directory import CAUSAL_FILE, DECODER_FILE, ENCODER_FILE
from onnxpress.runtime.metadata import PRODUCER
from onnxpress.runtime.temporary_files import remove_on_termination

_GRAPH_FILES = (CAUSAL_FILE, ENCODER_FILE, DECODER_FILE)
_OWN_PATTERNS = (*TOP_LEVEL_FILES, *_GRAPH_FILES, f"onnx/{EXTERNAL_DATA_PATTERN}")
_HEADER_BYTES = 16  # An ONNX file starts with its IR version and its producer's name.


def check_output_directory(path: Path, spec: str) -> None:
    """Raise unless the directory of the model `spec` can be written at `path`. Call it before any long work."""
    if not path.exists():
        check_output_path(path, ())
        return
    if not path.is_dir():
        raise NotADirectoryError(f"the output {path} is a file; name a directory, or a file that ends in .onnx")
    if not os.access(path, os.W_OK):
        raise PermissionError(f"the output directory {path} is not writable")
    if path.resolve() == Path(spec.removeprefix("hf:")).resolve():
        raise ValueError(f"the output {path} is also an input; choose another directory")
    graph_paths = [path / name for name in _GRAPH_FILES if (path / name).is_file()]
    if (replaced := _list_own_files(path)) and not (graph_paths and all(map(_is_own_graph, graph_paths))):
        raise FileExistsError(
            f"{replaced[0]} was not written by {PRODUCER} and would be lost; choose another directory"
        )


@contextmanager
def stage_directory(files: Mapping[str, bytes], path: Path) -> Iterator[Path]:
    """Yield a temporary directory with `files`. If the block does not raise, they then appear at `path`.

    A new directory appears in one rename. In an existing one, each file is replaced in one rename, the other files of
    an earlier model are removed, and all others stay.
    """
    path = path.resolve()
    staged = (path if path.is_dir() else path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with remove_on_termination(staged):
            write_directory(files, staged, is_durable=True)
            yield staged
            if path.is_dir():
                _replace_files(staged, path, sorted(files, key=_GRAPH_FILES.__contains__))
            else:
                staged.rename(path)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _replace_files(source: Path, destination: Path, names: list[str]) -> None:
    stale_paths = set(_list_own_files(destination)) - {destination / name for name in names}
    (destination / "onnx").mkdir(exist_ok=True)
    for name in names:
        (source / name).replace(destination / name)
    for stale_path in stale_paths:
        stale_path.unlink()


def _list_own_files(directory: Path) -> list[Path]:
    """The files whose names a model's directory uses."""
    return [path for pattern in _OWN_PATTERNS for path in directory.glob(pattern)]


def _is_own_graph(path: Path) -> bool:
    with path.open("rb") as file:
        return PRODUCER.encode() in file.read(_HEADER_BYTES)
