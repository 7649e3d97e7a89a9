import pytest
import torch

from onnxpress.compressor.calibration.hessian import HessianAccumulator, add_damping


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("onnxpress.compressor.calibration.hessian._COLUMN_BLOCK_SIZE", 5)


def accumulate(x, is_centered, weights=None):
    accumulator = HessianAccumulator(is_centered)
    for rows in torch.arange(x.shape[1]).split(70):
        accumulator.add(x[:, rows].clone(), None if weights is None else weights[rows])
    return accumulator


def test_uncentered_hessian_is_the_second_moment():
    x = torch.randn(2, 200, 12, dtype=torch.float64) + 1
    torch.testing.assert_close(accumulate(x, is_centered=False).pop_hessian(), x.mT @ x / 200)


def test_weighted_hessian_is_the_weighted_covariance():
    x, weights = torch.randn(1, 200, 12, dtype=torch.float64) + 1, torch.rand(200, dtype=torch.float64)
    accumulator = accumulate(x, is_centered=True, weights=weights)
    torch.testing.assert_close(accumulator.pop_hessian()[0], x[0].T.cov(correction=0, aweights=weights))
    torch.testing.assert_close(accumulator.mean.value[0, 0], weights @ x[0] / weights.sum())


def test_centered_hessian_survives_a_large_offset_in_float32():
    x = torch.randn(1, 200, 12) + 1e4
    expected = x[0].double().T.cov(correction=0).float()
    torch.testing.assert_close(accumulate(x, is_centered=True).pop_hessian()[0], expected, atol=0.01, rtol=0)


def test_damping_makes_a_singular_hessian_positive_definite():
    x = torch.randn(1, 3, 12)
    x[:, :, 0] = 0
    accumulator = accumulate(x, is_centered=True)
    assert accumulator.choose_damping() > 10 * accumulate(torch.randn(1, 700, 12), True).choose_damping()
    assert torch.linalg.eigvalsh(add_damping(accumulator.pop_hessian(), accumulator.choose_damping())).min() > 0.01
