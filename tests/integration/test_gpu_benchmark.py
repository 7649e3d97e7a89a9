import runpy
from pathlib import Path

import numpy as np
from click.testing import CliRunner

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NET = "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8))"


def test_gpu_benchmark_meets_its_targets_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BENCHMARKS)
    Path("net.py").write_text(NET)
    for seed, name in enumerate(("calibration", "validation")):
        np.save(name, np.random.default_rng(seed).standard_normal((200, 16), np.float32))
    arguments = "net.py:net calibration.npy validation.npy -o out --provider cpu --device cpu --seconds 0.01"
    run = CliRunner().invoke(runpy.run_path(BENCHMARKS / "gpu.py")["main"], arguments, catch_exceptions=False)
    assert (run.exit_code, run.stdout.count("\nmet ")) == (0, 2), run.stdout
