"""GPTQ (Frantar et al., 2023) in its LDLQ form, as plain tensor functions.

Matrices are (groups, rows, columns), and each group is an independent problem.
"""

import itertools
import math

import torch
from torch import Tensor

from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.quantization.beam_search import search_codes

_COLUMN_BLOCK_SIZE = 128  # Updates are applied lazily per block of columns, as matrix products.
_LAST_ROW_BLOCK_SIZE = 24  # Row blocks halve down to this size; each costs one GPTQ sweep over the columns.


def quantize_gptq(values: Tensor, qmax: int, factorization: HessianFactorization | None, beam_width: int = 1) -> Tensor:
    """Quantize `values`, in units of their row's scale, to integers in [-qmax, qmax].

    Without a `factorization` this is round-to-nearest. A `beam_width` above 1 finds better codes, slowly.
    """
    if factorization is None:
        return values.round().clamp(-qmax, qmax)
    if beam_width > 1:
        return search_codes(values, qmax, factorization, beam_width)

    # Transposed, so that each column is contiguous.
    residuals = values.mT[:, factorization.permutation].contiguous()
    targets = residuals.clone()
    codes = torch.empty_like(residuals)
    for start in range(0, residuals.shape[1], _COLUMN_BLOCK_SIZE):
        block = slice(start, start + _COLUMN_BLOCK_SIZE)
        coefficients = factorization.unit_triangular[:, :, block].mT
        if start:  # `residuals` holds the errors of the quantized columns.
            targets[:, block].baddbmm_(coefficients[:, :, :start], residuals[:, :start])
        pending = targets[:, block]
        columns = (t.split(1, 1) for t in (pending, residuals[:, block], codes[:, block]))
        for target, error, code, coefficient in zip(*columns, coefficients[:, :, block].split(1, 2), strict=True):
            torch.round(target, out=code).clamp_(-qmax, qmax)
            pending.addcmul_(coefficient, error.sub_(code))
    return codes[:, factorization.permutation.argsort()].mT


def quantize_two_sided(
    matrix: Tensor,
    scales: Tensor,
    qmax: int,
    factorization: HessianFactorization | None,
    output_factorization: HessianFactorization,
    beam_width: int = 1,
) -> Tensor:
    """GPTQ with compensation between rows too: each row block compensates for the errors of those before it.

    Args:
        scales: (groups, rows).
        output_factorization: Of the covariance of the output gradients.
    """
    residuals = matrix[:, output_factorization.permutation]
    scales = scales[:, output_factorization.permutation, None]
    codes = torch.empty_like(matrix)
    for row_block in _split_row_blocks(matrix.shape[1]):  # `residuals` holds the errors of the quantized rows.
        coefficients = output_factorization.unit_triangular[:, :, row_block].mT
        correction = coefficients[:, :, : row_block.start] @ residuals[:, : row_block.start]
        targets = residuals[:, row_block] + torch.linalg.solve_triangular(
            coefficients[:, :, row_block], correction, upper=False
        )
        codes[:, row_block] = quantize_gptq(targets / scales[:, row_block], qmax, factorization, beam_width)
        residuals[:, row_block] -= codes[:, row_block] * scales[:, row_block]
    return codes[:, output_factorization.permutation.argsort()]


def compute_two_sided_variances(output_factorization: HessianFactorization) -> Tensor:
    """(groups, rows): the cost of a row's error after the later row blocks have compensated for it."""
    row_blocks = _split_row_blocks(len(output_factorization.permutation))
    costs = [
        (
            output_factorization.unit_triangular[:, row_block, row_block].square()
            * output_factorization.diagonal[:, None, row_block]
        ).sum(2)
        for row_block in row_blocks
    ]
    return torch.cat(costs, 1)[:, output_factorization.permutation.argsort()]


def _split_row_blocks(row_count: int) -> list[slice]:
    """Each block is about as large as all later ones, since a few rows can cancel most of the weighted error."""
    remaining_rows = [
        _LAST_ROW_BLOCK_SIZE * 2**i for i in range((row_count // (2 * _LAST_ROW_BLOCK_SIZE)).bit_length())
    ]
    return list(
        itertools.starmap(slice, itertools.pairwise([0, *(row_count - n for n in reversed(remaining_rows)), row_count]))
    )


def compute_entropy_bits(codes: Tensor) -> float:
    """The empirical entropy of `codes`, in bits per code."""
    counts = torch.bincount((codes.flatten() + 128).long())
    return float(torch.special.entr(counts / codes.numel()).sum()) / math.log(2)
