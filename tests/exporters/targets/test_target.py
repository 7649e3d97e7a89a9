from typing import get_args

import onnx
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.exporters.targets.target import TARGETS, TargetName


def test_every_target_name_has_a_table_entry():
    assert get_args(TargetName) == tuple(TARGETS)


@pytest.mark.parametrize("name", TARGETS)
def test_file_follows_its_target(name, tmp_path):
    target = TARGETS[name]
    model = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).eval()
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=torch.randn(40, 8, 256), size="1MB", target=name)
    opsets = {opset.domain: opset.version for opset in onnx.load(result.path).opset_import}
    assert opsets[""] == target.opset
    assert target.allows_contrib_operators or "com.microsoft" not in opsets
    assert any(layer.arithmetic == "int8" for layer in result.layers) == (target.int8_qmax is not None)
