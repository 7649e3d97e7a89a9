import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main

NET = "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8))"
CONFIG = """
data = "data.npy"
size = "1MB"
Seed = 3
exclude = ["2"]
input-shape = [1, 16]
output_kind = "scores"
cache = false
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    np.save("data.npy", np.random.default_rng(0).standard_normal((64, 16), np.float32))


def run_compress(arguments):
    return CliRunner().invoke(main, f"compress {arguments}", catch_exceptions=False)


def test_config_file_gives_the_same_bytes_as_flags_and_flags_win():
    Path("c.toml").write_text(f'\ufeffmodel = "net.py:net"\noutput = "config.onnx"{CONFIG}', newline="\r\n")
    flags = "--data data.npy --size 9KB --seed 3 --exclude 2 --input-shape 1,16 --output-kind scores --no-cache"
    assert run_compress(f"net.py:net -o flags.onnx {flags}").exit_code == 0
    run = run_compress("--size 9KB --config c.toml --baseline --report r.html --json")
    onnxpress.compress("net.py:net", "python.onnx", config="c.toml", size="9KB")
    assert Path("config.onnx").read_bytes() == Path("flags.onnx").read_bytes() == Path("python.onnx").read_bytes()

    baseline, page = json.loads(run.stdout)["baseline"], Path("r.html").read_text()
    assert baseline["form"] in page
    assert 0 < baseline["accuracy"]["outputs"]["output"]["kl"]["value"] < 0.01
    assert all(text in page for text in ("<td>method<td>auto", "<td>seed<td>3", "<td>CPU<td>", "<td>torch<td>"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_drp = 1", "has the key max_drp"),
        ("size = 8MB", "not valid TOML"),
        ("seed = 1.5", "'1.5' is not a valid integer"),
        ("max_drop = true", "'True' is not a valid float"),
        ("max_drop = 1\nmax-drop = 2", "sets max-drop twice"),
        ("[size]\nmb = 1", "must be a string, a number or a boolean"),
    ],
)
def test_bad_config_file_names_its_fault(text, message):
    Path("c.toml").write_text(text)
    assert message in run_compress("net.py:net -o m.onnx --config c.toml").stderr
    with pytest.raises(ValueError, match=message):
        onnxpress.compress("net.py:net", "m.onnx", config="c.toml")
