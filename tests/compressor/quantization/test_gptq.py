import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.quantization.encodings import Scales
from onnxpress.compressor.quantization.gptq import compute_two_sided_variances, quantize_gptq, quantize_two_sided


def make_correlated_hessian(groups, columns):
    mix = torch.randn(groups, columns, columns) * torch.logspace(0, -1.5, columns)
    return mix @ mix.mT + 1e-2 * torch.eye(columns)


def compute_output_error(values, codes, hessian):
    return float((((values - codes) @ hessian) * (values - codes)).sum())


def test_round_to_nearest_errs_by_at_most_half_a_scale():
    values = 5 * torch.randn(2, 8, 50)
    assert (quantize_gptq(values, 127, None) - values).abs().max() <= 0.5


def test_gptq_reaches_the_predicted_error():
    values, hessian = 5 * torch.randn(2, 64, 300), make_correlated_hessian(2, 300)
    factorization = HessianFactorization.from_hessian(hessian)
    error = compute_output_error(values, quantize_gptq(values, 127, factorization), hessian)
    assert 0.95 < error / (64 * float(factorization.diagonal.sum()) / 12) < 1.05
    assert error < 0.5 * compute_output_error(values, values.round(), hessian)


def test_factorization_solve_inverts_the_hessian():
    hessian, right_side = make_correlated_hessian(2, 20).double(), torch.randn(2, 3, 20).double()
    torch.testing.assert_close(HessianFactorization.from_hessian(hessian).solve(right_side) @ hessian, right_side)


def test_gptq_codes_stay_within_qmax():
    assert (
        quantize_gptq(
            100 * torch.randn(1, 8, 40), 63, HessianFactorization.from_hessian(make_correlated_hessian(1, 40))
        )
        .abs()
        .max()
        == 63
    )


@given(st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=20))
def test_stored_scales_are_at_most_one_code_larger(lower_bounds):
    lower_bounds = torch.tensor(lower_bounds)
    ratios = Scales.from_lower_bounds(lower_bounds, 0).decode() / lower_bounds
    assert ratios.min() > 1 - 1e-5
    assert ratios.max() < 2 ** (1 / 8) + 1e-5


@pytest.mark.parametrize("rows", [5, 48, 200])
def test_two_sided_compensation_reaches_the_predicted_error(rows):
    directions, matrix, scales = torch.randn(3, rows), torch.randn(1, rows, 500), torch.rand(1, rows) / 10 + 0.1
    hessian = directions.T @ directions + 0.05 * torch.eye(rows)
    output_factorization = HessianFactorization.from_hessian(hessian[None])

    def compute_cost(codes):
        errors = (codes * scales[:, :, None] - matrix)[0]
        return float((errors * (hessian @ errors)).sum() / 500)

    two_sided = compute_cost(quantize_two_sided(matrix, scales, 127, None, output_factorization))
    assert two_sided == pytest.approx(
        float((compute_two_sided_variances(output_factorization) * scales**2).sum() / 12), rel=0.15
    )
    one_sided = compute_cost(quantize_gptq(matrix / scales[:, :, None], 127, None))
    assert two_sided / one_sided < {5: 1.001, 48: 0.4, 200: 0.1}[rows]
