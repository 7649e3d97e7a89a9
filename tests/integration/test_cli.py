import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from onnxpress.cli.commands import main
from onnxpress.compressor.models.zoo import ZOO
from onnxpress.runtime.validation import parse_size
from tests.fixtures.models import run_file

TINY = """
from torch import nn
print("a model that talks")
def net():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 3))
"""


def invoke_cli(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def invoke_for_json(line):
    result = invoke_cli(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("out.onnx").write_bytes(b"earlier")
    np.savez("good.npz", x=np.random.default_rng(0).integers(0, 256, (40, 28, 28), np.uint8))
    np.savez("narrow.npz", x=np.zeros((40, 5), np.float32))
    np.savez("few.npz", x=np.zeros((3, 784), np.float32))
    state = ZOO["lenet-300-100"].build().state_dict()
    torch.save(state | {"fc2.weight": torch.zeros(3, 3)}, "mismatched.pt")
    torch.save(state | {"fc2.weight": state["fc2.weight"] * torch.nan}, "nan.pt")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py:net", "missing.py does not exist"),
        ("LENET --weights missing.pt", "missing.pt does not exist"),
        ("LENET --data missing.npz", "missing.npz does not exist"),
        ("LENET --data empty", "empty holds no images"),
        ("LENET --data few.npz", "the data has 3 samples"),
        ("LENET --weights mismatched.pt", "fc2.weight is (3, 3) in the file and (100, 300) in the model"),
        ("LENET --weights nan.pt", "NaN or infinite values: fc2.weight"),
        ("LENET --data narrow.npz", "does not accept input of shape (2, 5)"),
        ("LENET --input-shape 1,3,8,8", "does not accept input of shape (2, 3, 8, 8)"),
        ("LENET --data good.npz --eval narrow.npz", "the data's samples are float32[5]"),
        ("LENET --data good.npz --size 1KB", "no working file of this model fits in 1,000 bytes"),
        ("LENET --data good.npz --size 6KB", "no working file of this model fits in 6,000 bytes"),
        ("LENET --size 20KB", "no working file of this model fits in 20,000 bytes"),
        ("LENET --method int8 --size 50KB", "--method int8 gives"),
        ("LENET --size big", "such as 8MB"),
        ("LENET --activations int8", "needs --data"),
        ("LENET --device cuda:99", "no device cuda:99"),
        ("LENET --weights out.onnx", "is also an input"),
        ("LENET -o nowhere/out.onnx", "nowhere does not exist"),
    ],
)
@pytest.mark.usefixtures("single_size_trial")
def test_invalid_input_gives_one_message_and_changes_nothing(directory, arguments, message):
    before = sorted(directory.iterdir())
    result = invoke_cli(f"compress -o out.onnx {arguments.replace('LENET', 'zoo:lenet-300-100')}")
    (error,) = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in error
    assert (sorted(directory.iterdir()), Path("out.onnx").read_bytes()) == (before, b"earlier")


def test_user_model_and_images_work_in_every_command(directory):
    Path("tiny.py").write_text(TINY)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    for i, image in enumerate(pixels):
        Path("all", "abc"[i // 10]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"all/{'abc'[i // 10]}/{i}.png")
    Path("some").mkdir()
    Path("some/c").symlink_to(directory / "all/c")

    invoke_for_json("export tiny.py:net --data all --mean 0.5 --std 0.25 -o exact.onnx")
    compression = invoke_for_json("compress tiny.py:net --data all --mean 0.5 --std 0.25 -o out.onnx")
    assert compression["bytes"] == Path("out.onnx").stat().st_size < compression["original_bytes"]

    inspection = invoke_for_json("inspect out.onnx")
    assert (inspection["classes"], inspection["preprocessing"]["std"]) == (["a", "b", "c"], [0.25])
    assert [(layer["name"], layer["weights"]) for layer in inspection["layers"]] == [
        ("0.weight", 432),
        ("3.weight", 1728),
    ]
    assert inspection["loaded_bytes"] > inspection["bytes"] > sum(layer["bytes"] for layer in inspection["layers"])

    x = ((pixels[20:].transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25).astype(np.float32)
    metrics = invoke_for_json("eval out.onnx --data some --against exact.onnx")["outputs"]["output"]
    assert metrics["top1"]["value"] == pytest.approx(100 * (run_file("out.onnx", x)[0].argmax(1) == 2).mean())
    assert 0 < metrics["kl"]["value"] < 0.05

    timings = invoke_for_json("bench out.onnx --batch 1,4 --threads 1 --seconds 0.01")["timings"]
    assert [(timing["batch"], timing["threads"]) for timing in timings] == [(1, 1), (4, 1)]


def test_commands_print_tables(compressed, monkeypatch):
    monkeypatch.chdir(compressed[0])
    assert "4.conv1.weight" in invoke_cli("inspect small.onnx").stdout
    assert "400 samples" in invoke_cli("eval small.onnx --data data.npz").stdout
    assert "top-1 lost" in invoke_cli("eval small.onnx --data data.npz --against exact.onnx").stdout
    assert "p99 ms" in invoke_cli("bench small.onnx --seconds 0.01").stdout


def test_demo_writes_a_small_accurate_file(tmp_path):
    result = invoke_cli(f"demo -o {tmp_path}")
    assert all(label in result.stdout for label in ("size", "latency", "top-1 accuracy"))
    assert (tmp_path / "digits.onnx").stat().st_size < (
        tmp_path / "digits-run-0/round-00/weights.safetensors"
    ).stat().st_size / 8
    test = np.load(tmp_path / "digits-test.npz")
    assert (run_file(tmp_path / "digits.onnx", test["x"])[0].argmax(1) == test["y"]).mean() > 0.97


@pytest.mark.parametrize(("text", "size"), [("8MB", 8_000_000), ("1.615 mb", 1_615_000), ("2MiB", 2**21), (500, 500)])
def test_parse_size_accepts_decimal_and_binary_units(text, size):
    assert parse_size(text) == size
