"""Programs read the `--json` output, so every key in `json_keys.json` must stay."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from onnxpress.cli.commands import main

EXPECTED_KEYS = Path(__file__).with_name("json_keys.json")
COMMANDS = [
    "train zoo:highway-2 --data data.npz --steps 4 -o run",
    "ticket zoo:highway-2 --data data.npz --steps 4 --method one-shot -o ticket",
    "plot ticket -o plot.png",
    "gates run --data data.npz -o gates.png",
    "export run -o exact.onnx",
    "compress run --data data.npz --size 40KB -o small.onnx",
    "sweep run --data data.npz --sizes 1KB,40KB -o sizes",
    "inspect small.onnx",
    "unpack small.onnx -o plain.onnx",
    "eval small.onnx --data data.npz --against exact.onnx",
    "bench exact.onnx small.onnx --seconds 0.01",
    "demo -o demo",
    "serve small.onnx --port 0",
]
MACHINE_DEPENDENT = ("operators", "slowest")  # Their keys are the operators that onnxruntime selects on this CPU.


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict) or not value or prefix.endswith(MACHINE_DEPENDENT):
        return {prefix[1:]}
    return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}.{key}")}


@pytest.mark.usefixtures("single_size_trial")
def test_every_command_prints_the_recorded_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("onnxpress.api.demo._EPOCHS", 1)
    np.savez("data.npz", x=np.random.default_rng(0).integers(0, 256, (200, 28, 28), np.uint8), y=np.arange(200) % 10)
    actual = {}
    for command in COMMANDS:
        result = CliRunner().invoke(main, f"{command} --json", catch_exceptions=False)
        actual[command.split()[0]] = sorted(list_key_paths(json.loads(result.stdout)))
    assert actual.keys() == main.commands.keys()
    assert actual == json.loads(EXPECTED_KEYS.read_text())
