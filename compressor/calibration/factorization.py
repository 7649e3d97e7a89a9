"""The LDL factorization of a Hessian, from which GPTQ error compensation is computed."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class HessianFactorization:
    """``H = V diag(diagonal) V.T``, for the Hessian H permuted by `permutation` and the upper `unit_triangular` V.

    With error compensation, the squared output error is the sum over columns of each column's squared quantization
    error times its entry of `diagonal`.
    """

    permutation: Tensor  # (columns,)
    unit_triangular: Tensor  # (groups, columns, columns)
    diagonal: Tensor  # (groups, columns)

    @classmethod
    def from_hessian(cls, hessian: Tensor, block_size: int = 1) -> HessianFactorization:
        """Factor a positive definite Hessian in activation order: column blocks with the largest inputs come first."""
        block_starts = block_size * hessian.diagonal(dim1=1, dim2=2).mean(0).view(-1, block_size).mean(1).argsort(
            stable=True
        )
        ascending = (block_starts[:, None] + torch.arange(block_size - 1, -1, -1, device=hessian.device)).flatten()
        cholesky = torch.linalg.cholesky(hessian[:, ascending].index_select(2, ascending))
        pivots = cholesky.diagonal(dim1=1, dim2=2).clone()
        return cls(ascending.flip(0), cholesky.div_(pivots[:, None]).flip(1, 2), pivots.square().flip(1))

    def compute_block_metrics(self, block_size: int) -> Tensor:
        """(groups, blocks, block_size, block_size), in quantization order: each block's metric after compensation."""
        diagonal_blocks = (
            self.unit_triangular.unflatten(2, (-1, block_size))
            .unflatten(1, (-1, block_size))
            .diagonal(dim1=1, dim2=3)
            .movedim(3, 1)
        )
        return (diagonal_blocks * self.diagonal.view(len(diagonal_blocks), -1, 1, block_size)) @ diagonal_blocks.mT

    def compute_diagonal_blocks(self, block_size: int) -> Tensor:
        """The diagonal blocks of H: each block's metric without compensation."""
        rows = self.unit_triangular.unflatten(1, (-1, block_size))
        return (rows * self.diagonal[:, None, None]) @ rows.mT

    def compute_quadratic_forms(self, rows: Tensor) -> Tensor:
        """(groups, rows): ``row @ H @ row``."""
        return ((rows[:, :, self.permutation] @ self.unit_triangular).square_() * self.diagonal[:, None]).sum(2)

    def solve(self, right_side: Tensor) -> Tensor:
        """``right_side @ inverse(H)``."""
        intermediate = torch.linalg.solve_triangular(
            self.unit_triangular.mT, right_side[:, :, self.permutation], upper=False, left=False, unitriangular=True
        )
        return self.propagate_errors(intermediate / self.diagonal[:, None])

    def propagate_errors(self, errors: Tensor) -> Tensor:
        """The weight change that compensation produces from `errors`, which are in quantization order."""
        change = torch.linalg.solve_triangular(self.unit_triangular, errors, upper=True, left=False, unitriangular=True)
        return change[:, :, self.permutation.argsort()]
