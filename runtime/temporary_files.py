"""Temporary files that a termination signal does not leave behind. They may hold a model's weights."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_owner_by_path: dict[Path, int] = {}  # A forked worker inherits the handler, and must not remove its parent's files.


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """A directory that only this user can read."""
    with tempfile.TemporaryDirectory(prefix="onnxpress-") as name, remove_on_termination(Path(name)):
        yield Path(name)


@contextlib.contextmanager
def remove_on_termination(path: Path) -> Iterator[None]:
    """Remove `path` if a signal is about to end the process. An application's own handlers stay as they are."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _SIGNALS if is_main_thread and signal.getsignal(number) is signal.SIG_DFL]
    _owner_by_path[path] = os.getpid()
    for number in unhandled:
        signal.signal(number, _remove_and_terminate)
    try:
        yield
    finally:
        del _owner_by_path[path]
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _remove_and_terminate(number: int, frame: object) -> None:
    for path in [path for path, owner in _owner_by_path.items() if owner == os.getpid()]:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # The first process of a container ignores a signal that has no handler.
