"""What this user's earlier commands recorded on this machine: facts that must not travel with a file or a run."""

import contextlib
import hashlib
from pathlib import Path

import platformdirs

from onnxpress.runtime.file_output import write_atomically


def write_user_state(key: str, value: str) -> None:
    """Without a writable home directory nothing is recorded, and a later command asks for an option instead."""
    with contextlib.suppress(OSError):
        path = _get_path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(value.encode(), path)


def read_user_state(key: str) -> str | None:
    path = _get_path(key)
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _get_path(key: str) -> Path:
    return platformdirs.user_state_path("onnxpress", appauthor=False) / hashlib.sha256(key.encode()).hexdigest()
