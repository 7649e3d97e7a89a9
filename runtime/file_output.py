"""Output path checks and atomic file writes."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from onnxpress.runtime.temporary_files import remove_on_termination


def check_output_path(path: Path, inputs: Iterable[object]) -> None:
    """Raise if `path` is not writable or would overwrite one of `inputs`. Call it before any long work."""
    if path.is_dir():
        raise IsADirectoryError(f"the output {path} is a directory; name a file, such as {path / 'model.onnx'}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the output's directory {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the output's directory {path.parent} is not writable")
    for source in inputs:
        if isinstance(source, str | Path) and path.exists():
            for source_path in (Path(source), Path(str(source).rpartition(":")[0])):
                if source_path.is_file() and source_path.samefile(path):
                    raise ValueError(f"the output {path} is also an input; choose another name")
            directory = Path(str(source).removeprefix("hf:")).resolve()
            if (
                path.suffix.lower() not in (".onnx", ".html")
                and directory in path.resolve().parents
                and directory != Path.cwd()
            ):
                raise ValueError(f"the output {path} would replace a file of the input {source}; choose another name")


def check_plot_path(path: Path, inputs: Iterable[object] = ()) -> None:
    check_output_path(path, inputs)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a plot's file name must end in .png, .svg or .pdf; got {path.name}")


def write_all_atomically(files: Mapping[Path, bytes]) -> None:
    for path, content in files.items():
        write_atomically(content, path)


def write_directory(files: Mapping[str, bytes], path: Path, is_durable: bool = False) -> None:
    """Write `files` under `path` by their relative paths, and create the directories that they need.

    Args:
        is_durable: Flush each file to the disk, which a temporary directory does not need.
    """
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if is_durable:
            write_atomically(content, path / name)
        else:
            (path / name).write_bytes(content)


def write_atomically(content: bytes, path: Path) -> None:
    """Write `content` so that `path` holds either all of it or its previous content, and keeps its permissions."""
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with remove_on_termination(temporary_path), temporary_path.open("xb") as file:
            if path.exists():
                _copy_permissions(path, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    shutil.copymode(source, destination)
    if (group := source.stat().st_gid) != destination.stat().st_gid:
        try:
            os.chown(destination, -1, group)
        except PermissionError:  # The rights of the old group must not pass to another.
            destination.chmod(stat.S_IMODE(destination.stat().st_mode) & ~stat.S_IRWXG)
