import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import onnxpress
from tests.fixtures.models import make_blobs

NET = """
from torch import nn
def net():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
"""
# Each process names a directory of its own, as if on another machine. Process 1 is killed once, in the second round.
SCRIPT = """
import os, pathlib, onnxpress, onnxpress.compressor.runs.executor, onnxpress.reports.plots, safetensors.torch, torch
rank = os.environ["RANK"]
onnxpress.compressor.runs.executor._CHECKPOINT_SECONDS, onnxpress.reports.plots.plot_run = 0, lambda run: None
def loss(y, labels, steps=[]):
    steps += [0] * (torch.is_grad_enabled() and y.requires_grad)
    pathlib.Path(f"steps-{rank}").write_text(str(len(steps)))
    if rank == "1" and len(steps) == 95 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    return torch.nn.functional.cross_entropy(y, labels)
run = onnxpress.ticket("net.py:net", f"run-{rank}", data="d.npz", steps=60, sparsity=0.7, rate=0.5, loss=loss,
                       options=onnxpress.TrainOptions(lr=0.02))
safetensors.torch.save_file(run.model.state_dict(), f"model-{rank}")
"""


def test_two_ranks_match_one_process_and_resume_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onnxpress.reports.plots.plot_run", lambda run: None)
    Path("net.py").write_text(NET)
    Path("script.py").write_text(SCRIPT)
    np.savez("d.npz", **dict(zip("xy", make_blobs(1000), strict=True)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "script.py"]
    assert [subprocess.run(torchrun, capture_output=True, timeout=200).returncode for _ in range(2)] == [1, 0]
    assert int(Path("steps-0").read_text()) < 100
    assert Path("model-0").read_bytes() == Path("model-1").read_bytes()
    assert not Path("run-1").exists()

    options = onnxpress.TrainOptions(lr=0.02)
    single = onnxpress.ticket("net.py:net", "alone", data="d.npz", steps=60, sparsity=0.7, rate=0.5, options=options)
    distributed = json.loads(Path("run-0/run.json").read_text())["rounds"][-1]
    assert distributed["accuracy"]["value"] == single.final.accuracy.value > 90
    assert distributed["loss"] == pytest.approx(single.final.loss, rel=1e-3)
    masks = [safetensors.torch.load_file(f"{run}/round-02/masks.safetensors") for run in ("alone", "run-0")]
    assert all(mask.equal(masks[1][name]) for name, mask in masks[0].items())
