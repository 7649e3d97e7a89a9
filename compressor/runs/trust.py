"""Which code a run may import unasked: only what this user has trained on this machine.

The record lies outside the run, since anything inside could have been written by the run's author.
"""

import json
from pathlib import Path

from onnxpress.compressor.models.loading import runs_user_code
from onnxpress.runtime.user_state import read_user_state, write_user_state


def record_trust(spec: str | None, directory: str | None) -> None:
    if spec and runs_user_code(spec):
        write_user_state(_make_key(spec, directory), spec)


def check_trust(run_path: Path, spec: str, directory: str | None) -> None:
    if runs_user_code(spec) and read_user_state(_make_key(spec, directory)) is None:
        location = f" from {directory!r}" if directory else ""
        raise ValueError(
            f"opening {run_path} would run the code of {spec!r}{location}, which you have not trained here. "
            "If you trust it, give --trust-code; or name your own copy with --source file.py:name"
        )


def _make_key(spec: str, directory: str | None) -> str:
    return json.dumps(["trusted code", spec, directory])
