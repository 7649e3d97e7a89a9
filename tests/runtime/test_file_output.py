import os
import signal
import subprocess
import sys

import pytest

from onnxpress.runtime.file_output import write_atomically


@pytest.mark.parametrize("mode", [0o400, 0o660])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "a").touch()
    path.chmod(mode)
    write_atomically(b"new", path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_leaves_no_temporary_file(tmp_path, number):
    code = f"""import signal
from onnxpress.runtime.temporary_files import create_temporary_directory
signal.signal({number}, signal.SIG_DFL)
with create_temporary_directory() as outer, create_temporary_directory():
    (outer / "weights").touch()
    signal.raise_signal({number})"""
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (process.returncode, list(tmp_path.iterdir())) == (-number, [])
