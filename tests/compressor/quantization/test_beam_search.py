import itertools

import pytest
import torch

from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.quantization.beam_search import search_codes
from onnxpress.compressor.quantization.gptq import quantize_gptq
from tests.compressor.quantization.test_gptq import compute_output_error, make_correlated_hessian


def test_one_path_gives_the_codes_of_gptq():
    values = 5 * torch.randn(2, 8, 37).double()
    factorization = HessianFactorization.from_hessian(make_correlated_hessian(2, 37).double())
    assert search_codes(values, 7, factorization, 1).equal(quantize_gptq(values, 7, factorization))


def test_wider_beams_lower_the_output_error():
    values, hessian = 5 * torch.randn(2, 64, 100), make_correlated_hessian(2, 100)
    factorization = HessianFactorization.from_hessian(hessian)
    greedy, narrow, wide = (
        compute_output_error(values, quantize_gptq(values, 127, factorization, width), hessian) for width in (1, 4, 64)
    )
    assert wide < 0.97 * narrow < 0.97**2 * greedy


def test_beam_that_holds_every_path_finds_the_best_codes():
    values, hessian = torch.rand(1, 20, 5) - 0.5, make_correlated_hessian(1, 5)
    errors = values[0, :, None] - torch.tensor([*itertools.product((-1.0, 0.0, 1.0), repeat=5)])
    expected = float((errors @ hessian[0] * errors).sum(2).amin(1).sum())
    codes = search_codes(values, 1, HessianFactorization.from_hessian(hessian), 64)
    assert compute_output_error(values, codes, hessian) == pytest.approx(expected, rel=1e-4)


def test_chunks_of_rows_give_the_same_codes(monkeypatch):
    values = 100 * torch.randn(2, 7, 20).double()
    factorization = HessianFactorization.from_hessian(make_correlated_hessian(2, 20).double())
    expected = search_codes(values, 63, factorization, 8)
    monkeypatch.setattr("onnxpress.compressor.quantization.beam_search._MAX_CHUNK_ELEMENTS", 3 * 8 * 2 * 20)
    assert search_codes(values, 63, factorization, 8).equal(expected)
    assert expected.abs().max() == 63
