"""A private disk cache of deterministic results, keyed by content. It lets a killed `compress` resume."""

import contextlib
import hashlib
import os
import pickle
import stat
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import platformdirs
import torch
from torch import Tensor, fx

MAX_CACHE_BYTES = 4e9  # Past this, the least recently used entries are deleted.


@dataclass(frozen=True)
class ResultCache:
    """One entry, from which others are derived. Without a `directory`, nothing is stored.

    Attributes:
        nodes: Those that a result may refer to, by name.
    """

    directory: Path | None = None
    key: str = ""
    nodes: Mapping[str, fx.Node] = field(default_factory=dict)

    def derive(self, *parts: object) -> ResultCache:
        """The entry for a result that also depends on `parts`, whose `repr` must identify them."""
        return replace(self, key=compute_digest([self.key, *parts]))

    def get_or_compute[T](self, compute: Callable[[], T]) -> T:
        if (result := self.load()) is None:
            self.save(result := compute())
        return result

    def load(self) -> Any:
        """The result, or None if it is missing or damaged."""
        if self.directory is None:
            return None
        try:
            with (path := self.directory / self.key).open("rb") as file:
                path.touch()
                return _Unpickler(file, self.nodes).load()
        except Exception:  # Unpickling can raise anything.
            return None

    def save(self, result: object) -> None:
        """A full disk only means that the result is not stored."""
        if self.directory is None:
            return
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=self.directory, delete_on_close=False) as file:
                _Pickler(file).dump(result)
                file.close()
                Path(file.name).replace(self.directory / self.key)
            _evict_entries(self.directory)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return value.name if isinstance(value, fx.Node) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], nodes: Mapping[str, fx.Node]) -> None:
        super().__init__(file)
        self._nodes = nodes

    def persistent_load(self, name: str) -> fx.Node:
        return self._nodes[name]


def open_cache_directory() -> Path | None:
    """The user's cache directory. None if it cannot be made or is not private, since loading an entry runs code."""
    directory = platformdirs.user_cache_path("onnxpress", appauthor=False)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO))
    return None if is_shared else directory


def compute_digest(parts: Iterable[object]) -> str:
    """A hash of tensors and bytes by their content, and of anything else by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return digest.hexdigest()


def _evict_entries(directory: Path) -> None:
    total_bytes = 0
    for status, path in sorted(((x.stat(), x) for x in directory.iterdir()), key=lambda x: -x[0].st_mtime_ns):
        if (total_bytes := total_bytes + status.st_size) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
