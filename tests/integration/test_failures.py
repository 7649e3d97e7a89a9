import errno
import os
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main
from tests.fixtures.models import build_conv_net, build_mlp, make_blobs, make_smooth_images

COMMANDS = {
    "compress": "compress zoo:digits-cnn --input-shape 1,1,8,8 -o out.onnx",
    "ticket": "ticket zoo:digits-cnn --data digits.npz --steps 4 --method one-shot -o run",
}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onnxpress.reports.plots.plot_run", lambda run: None)
    Path("out.onnx").write_bytes(b"earlier")
    np.savez("digits.npz", x=np.random.default_rng(0).random((40, 1, 8, 8)), y=np.arange(40) % 10)


def invoke_for_error(command):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    (message,) = [line for line in result.stderr.splitlines() if line and not line.endswith("...")]
    assert result.exit_code == 1
    return message


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("failure", "message"),
    [(OSError(errno.ENOSPC, "No space left"), "No space left"), (KeyboardInterrupt(), "Aborted")],
)
def test_full_disk_or_interrupt_preserves_earlier_outputs(monkeypatch, command, failure, message):
    def fsync(file):
        if command == "compress" or Path("run/round-01").exists():
            raise failure

    monkeypatch.setattr(os, "fsync", fsync)
    assert message in invoke_for_error(COMMANDS[command])
    assert Path("out.onnx").read_bytes() == b"earlier"
    assert not [*Path().rglob("*.partial"), *Path().glob("run/round-01/*")]
    if command == "ticket":
        assert onnxpress.load("run")(torch.zeros(1, 1, 8, 8)).shape == (1, 10)


def test_sigkill_during_a_write_preserves_the_earlier_file():
    script = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); import onnxpress.__main__"
    assert subprocess.run([sys.executable, "-c", script, *COMMANDS["compress"].split()]).returncode == -signal.SIGKILL
    assert Path("out.onnx").read_bytes() == b"earlier"
    assert sorted(path.name for path in Path().glob("[!.]*")) == ["digits.npz", "out.onnx"]


@pytest.mark.parametrize(
    "command", ["inspect F", "eval F --data digits.npz", "bench F", "unpack F -o plain.onnx", "serve F --port 0"]
)
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.999])
def test_truncated_file_gives_one_message(compressed, command, kept_fraction):
    content = compressed[3].path.read_bytes()
    Path("cut.onnx").write_bytes(content[: int(kept_fraction * len(content))])
    assert "cut.onnx" in invoke_for_error(command.replace("F", "cut.onnx"))


def test_oversized_arrays_are_rejected_unread(monkeypatch):
    with zipfile.ZipFile("lies.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)})
    assert "cannot read lies.npz" in invoke_for_error("export zoo:digits-cnn --data lies.npz -o out.onnx")
    monkeypatch.setattr("onnxpress.runtime.data.arrays.MAX_UNCOMPRESSED_BYTES", 1000)
    assert "the limit is 1,000" in invoke_for_error("export zoo:digits-cnn --data digits.npz -o out.onnx")


def test_output_never_replaces_a_file_of_a_run():
    onnxpress.train("zoo:digits-cnn", "run", data="digits.npz", steps=2)
    assert "would replace a file of the input run" in invoke_for_error("export run -o run/run.json")


@pytest.mark.usefixtures("single_size_trial")
def test_float64_and_channels_last_arrays_give_the_same_file():
    model, x = build_conv_net(), make_smooth_images(40)
    for name, data in {"plain.onnx": x, "turned.onnx": x.permute(0, 2, 3, 1).double()}.items():
        onnxpress.compress(model, name, data=data, size="60KB")
    assert Path("plain.onnx").read_bytes() == Path("turned.onnx").read_bytes()


def test_table_with_string_labels_trains_and_evaluates():
    x, y = make_blobs(200, features=4, classes=2)
    rows = [
        ";".join([*(f"{v:.3f}".replace(".", ",") for v in row), ["No", "yes"][n]]) for row, n in zip(x, y, strict=True)
    ]
    Path("table.csv").write_text("\n".join(["Survey;;;;", "a;b;c;d;Label", *rows]))
    model = build_mlp(4, 16, 2)
    onnxpress.train(model, "run", data="table.csv", steps=150)
    onnxpress.export("run", "m.onnx", source=model)
    assert onnxpress.inspect("m.onnx").classes == ("No", "yes")
    accuracy = onnxpress.evaluate("m.onnx", "table.csv")
    assert accuracy.outputs["output"]["top1"].value > 85
    reordered = [";".join(["a remark", *row.split(";")[::-1]]) for row in rows]
    Path("turned.csv").write_text("\n".join(["Notes;Label;D;C;B;A", *reordered]))
    assert onnxpress.evaluate("m.onnx", "turned.csv") == replace(
        accuracy, notes=("the model does not take notes of turned.csv",)
    )
