import json

import pytest
import torch

import onnxpress


def test_run_imports_only_code_that_this_user_has_trained(tmp_path):
    code = "import torch\ndef build(): return torch.nn.Linear(4, 2)\n"
    (tmp_path / "net.py").write_text(code)
    run = onnxpress.train(
        f"{tmp_path}/net.py:build", tmp_path / "run", data=(torch.randn(16, 4), torch.arange(16) % 2), steps=1
    )
    assert onnxpress.load(run.path).weight.equal(run.model.weight)

    marker, record = tmp_path / "marker", json.loads((run.path / "run.json").read_text())
    (run.path / "other.py").write_text(f"open({str(marker)!r}, 'w').close()\n{code}")
    record["model"]["spec"] = f"{run.path}/other.py:build"
    (run.path / "run.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"would run the code of .*other\.py.* --trust-code"):
        onnxpress.load(run.path)
    assert onnxpress.load(run.path, source=f"{tmp_path}/net.py:build").weight.equal(run.model.weight)
    assert not marker.exists()
    onnxpress.load(run.path, trust_code=True)
    assert marker.exists()
