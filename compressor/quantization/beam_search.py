"""A beam search over GPTQ's rounding decisions.

GPTQ is Babai's nearest-plane algorithm: it rounds each column once, whatever that does to the later ones. Here each row
keeps several partial solutions, and extends each with both integers around its target. The result has the same form and
about the same entropy, and a lower output error.
"""

import torch
from torch import Tensor

from onnxpress.compressor.calibration.factorization import HessianFactorization

_MAX_CHUNK_ELEMENTS = 2**26  # Rows are searched in chunks, which bounds the memory of their beams.


def search_codes(values: Tensor, qmax: int, factorization: HessianFactorization, beam_width: int) -> Tensor:
    """Quantize (groups, rows, columns) `values` to integers in [-qmax, qmax], with `beam_width` paths per row."""
    chunk_rows = max(_MAX_CHUNK_ELEMENTS // (beam_width * values[:, 0].numel()), 1)
    chunks = values[:, :, factorization.permutation].split(chunk_rows, 1)
    codes = torch.cat([_BeamSearch(chunk, qmax, factorization, beam_width).run() for chunk in chunks], 1)
    return codes[:, :, factorization.permutation.argsort()]


class _BeamSearch:
    """The search of some rows, whose columns are in quantization order. All their paths are stacked along one axis."""

    def __init__(self, values: Tensor, qmax: int, factorization: HessianFactorization, beam_width: int) -> None:
        self._values, self._qmax, self._factorization = values, qmax, factorization
        groups, rows, _ = values.shape
        self._costs = values.new_full((groups, rows, beam_width), torch.inf)
        self._costs[:, :, 0] = 0.0  # The paths of a row start out equal, so only one may be extended.
        self._first_paths = beam_width * torch.arange(groups * rows, device=values.device).view(groups, rows, 1)

    def run(self) -> Tensor:
        errors, _ = self._extend(self._values.flatten(0, 1).repeat_interleave(self._costs.shape[2], 0), 0)
        return (self._values - errors[self._first_paths[:, :, 0] + self._costs.argmin(2)]).round()

    def _extend(self, targets: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Extend the paths by the columns from `start`, whose (paths, columns) `targets` compensate for earlier errors.

        Halving the columns turns compensation into matrix products, and reorders each value only once per level.

        Returns:
            The surviving paths' errors in these columns, and the index of the path that each continues.
        """
        if targets.shape[1] == 1:
            return self._extend_by_column(targets.view_as(self._costs), start)
        half = targets.shape[1] // 2
        left_errors, left_parents = self._extend(targets[:, :half], start)
        middle, stop, by_group = start + half, start + targets.shape[1], (len(self._values), -1)
        right_targets = targets[:, half:].index_select(0, left_parents)
        right_targets.unflatten(0, by_group).baddbmm_(
            left_errors.unflatten(0, by_group), self._factorization.unit_triangular[:, start:middle, middle:stop]
        )
        right_errors, right_parents = self._extend(right_targets, middle)
        errors = torch.cat([left_errors.index_select(0, right_parents), right_errors], 1)
        return errors, left_parents.index_select(0, right_parents)

    def _extend_by_column(self, targets: Tensor, column: int) -> tuple[Tensor, Tensor]:
        lower = targets.floor().clamp_(-self._qmax, self._qmax - 1)
        codes = torch.stack([lower, lower + 1], 3)
        pivots = self._factorization.diagonal[:, column, None, None, None]
        costs = torch.addcmul(self._costs[..., None], (targets[..., None] - codes).square_(), pivots)
        self._costs, indices = costs.flatten(2).topk(targets.shape[2], largest=False, sorted=False)
        errors = self._values[:, :, column, None] - codes.flatten(2).gather(2, indices)
        return errors.view(-1, 1), (self._first_paths + (indices >> 1)).flatten()
