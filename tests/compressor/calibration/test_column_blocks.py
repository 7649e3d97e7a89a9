import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.calibration.column_blocks import ColumnBlocks
from tests.fixtures.models import compute_relative_error, run_file


@pytest.mark.parametrize("column_count", [6145, 100_352, 10**6])
def test_blocks_bound_the_hessian_and_round_trip(column_count):
    blocks, matrix = ColumnBlocks.for_width(column_count), torch.randn(2, 3, column_count)
    assert blocks.count * blocks.width**2 <= 1.01 * 2**25
    assert blocks.merge(blocks.split(matrix)).equal(matrix)


@pytest.mark.parametrize(("sparsity", "method"), [(0.0, "auto"), (0.5, "auto"), (0.0, "pq")])
@pytest.mark.usefixtures("single_size_trial")
def test_wide_layer_keeps_error_compensation_within_its_blocks(tmp_path, monkeypatch, sparsity, method):
    monkeypatch.setattr("onnxpress.compressor.calibration.column_blocks.MAX_DENSE_WIDTH", 100)
    monkeypatch.setattr("onnxpress.compressor.calibration.column_blocks._MAX_BLOCK_WIDTH", 64)
    monkeypatch.setattr("onnxpress.compressor.quantization.config.MAX_DENSE_WIDTH", 100)
    model = nn.Sequential(nn.Linear(250, 128))
    model[0].weight.data *= torch.rand(128, 250) >= sparsity
    x = torch.randn(1000, 10) @ torch.randn(10, 250)
    errors = []
    for options in ({"data": x}, {"inputs": onnxpress.InputOptions(shape=(1, 250))}):
        result = onnxpress.compress(model, tmp_path / "m.onnx", size="16KB", method=method, **options)
        errors.append(compute_relative_error(run_file(result.path, x)[0], model(x)))
    assert errors[0] < 0.6 * errors[1]


def test_groups_share_the_memory_of_one_dense_hessian():
    blocks = ColumnBlocks.for_width(6144, group_count=16)
    assert 16 * blocks.count * blocks.width**2 < 6144**2
    assert ColumnBlocks.for_width(49, group_count=2048).count == 1
