"""The order in which a layer's weights are quantized, for dense, sparse and block quantizers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from onnxpress.compressor.calibration.column_blocks import ColumnBlocks
from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.graph.layers import Layer

# Each segment has its own Hessian, so both bound the memory of a pruned layer.
_MAX_SEGMENT_LENGTH, _MAX_HESSIAN_ELEMENTS = 384, 2**26
_CONJUGATE_GRADIENT_STEPS = 8  # The segment Hessians are a good preconditioner, so a few steps suffice.


@dataclass(frozen=True)
class WeightLayout:
    """A layer's matrix, rearranged into the (groups, rows, columns) that a quantizer operates on.

    Dense rows share one Hessian and stay whole. Each row of a pruned layer reads different inputs, so the nonzero
    weights are cut into segments, and each segment is a one-row group with its own Hessian.

    Attributes:
        shape: The shape of the layer's matrix.
        flat_indices: Each entry's flat index in the matrix, in the stored weight's order. Padding entries point past
            the end. None leaves the matrix unchanged.
        mask: True at the nonzero weights, in the weight's shape.
        block_count: For a wide, dense layer, the column blocks that each group is split into.
    """

    shape: tuple[int, ...]
    factorization: HessianFactorization | None = None
    flat_indices: Tensor | None = None
    mask: Tensor | None = None
    block_count: int = 1

    @classmethod
    def from_layer(
        cls, layer: Layer, matrix: Tensor, hessian: Tensor | None, mask: Tensor | None, block_size: int | None
    ) -> WeightLayout:
        """With `block_size`, each run of that many consecutive stored weights stays together."""
        shape = _, rows, columns = tuple(matrix.shape)
        block_count = 1 if hessian is None else len(hessian) // len(matrix)
        if mask is None and block_size is None:
            factorization = None if hessian is None else HessianFactorization.from_hessian(hessian)
            return cls(shape, factorization, block_count=block_count)
        block_size = block_size or 1
        stored_order = layer.from_matrix(torch.arange(layer.weight_count, device=matrix.device).view(shape))
        if mask is None and not layer.scale_axis and not columns % block_size and block_count == 1:
            order = stored_order.flatten()[:columns]
            factorization = (
                None
                if hessian is None
                else HessianFactorization.from_hessian(hessian[:, order].index_select(2, order), block_size)
            )
            return cls(shape, factorization, stored_order.view(shape))

        flat_indices = stored_order.flatten() if mask is None else stored_order[mask]
        segment_length = block_size * max(
            min(_MAX_SEGMENT_LENGTH, len(flat_indices), _MAX_HESSIAN_ELEMENTS // len(flat_indices)) // block_size, 1
        )
        flat_indices = nn.functional.pad(
            flat_indices, (0, -len(flat_indices) % segment_length), value=layer.weight_count
        ).view(-1, 1, segment_length)
        if hessian is None:
            return cls(shape, None, flat_indices, mask)
        row, width = flat_indices // columns, hessian.shape[2]
        block, column = row // rows * block_count + flat_indices % columns // width, flat_indices % columns % width
        is_coupled = (row.mT == row) & (block.mT == block)
        segment_hessians = hessian[block.clamp(max=len(hessian) - 1), column.mT, column] * is_coupled
        padding = (flat_indices == layer.weight_count).expand_as(segment_hessians)
        segment_hessians[padding] = 0.0
        segment_hessians.diagonal(dim1=1, dim2=2)[padding[:, 0]] = 1e-6 * float(hessian.diagonal(dim1=1, dim2=2).mean())
        return cls(shape, HessianFactorization.from_hessian(segment_hessians, block_size), flat_indices, mask)

    @property
    def has_whole_rows(self) -> bool:
        return self.flat_indices is None or (self.mask is None and self.flat_indices.shape == self.shape)

    def gather_weights(self, matrix: Tensor) -> Tensor:
        if self.flat_indices is None:
            return ColumnBlocks(self.shape[2], self.block_count).split(matrix)
        return nn.functional.pad(matrix.flatten(), (0, 1))[self.flat_indices]

    def scatter_weights(self, values: Tensor) -> Tensor:
        """The inverse of `gather_weights`, with zeros for pruned weights."""
        if self.flat_indices is None:
            return ColumnBlocks(self.shape[2], self.block_count).merge(values)
        flat = values.new_zeros(torch.Size(self.shape).numel() + 1)
        flat[self.flat_indices] = values
        return flat[:-1].view(self.shape)

    def compute_row_variances(self) -> Tensor:
        """(groups, rows): the output variance caused by a unit error in each weight of a row."""
        assert self.factorization
        rows = self.shape[1] if self.has_whole_rows else 1
        return self.scatter_weights(
            self.factorization.diagonal[:, None, self.factorization.permutation.argsort()].expand(-1, rows, -1)
        ).sum(2)

    def solve(self, hessian: Tensor, right_side: Tensor) -> Tensor:
        """The x that is zero at pruned weights, and satisfies ``x @ hessian = right_side`` at all others."""

        def precondition(residual: Tensor) -> Tensor:
            assert self.factorization
            return self.scatter_weights(self.factorization.solve(self.gather_weights(residual)))

        direction = precondition(right_side)
        if self.has_whole_rows:
            return direction
        # Preconditioned conjugate gradients, since the segment Hessians ignore the coupling between segments.
        x = torch.zeros_like(right_side)
        residual_norm = (right_side * direction).sum()
        for _ in range(_CONJUGATE_GRADIENT_STEPS):
            curved_direction = direction @ hessian
            step_size = (residual_norm / (direction * curved_direction).sum()).nan_to_num(0.0, 0.0, 0.0)
            x, right_side = x + step_size * direction, right_side - step_size * curved_direction
            preconditioned = precondition(right_side)
            previous_norm = residual_norm
            residual_norm = (right_side * preconditioned).sum()
            direction = preconditioned + (residual_norm / previous_norm).nan_to_num(0.0, 0.0, 0.0) * direction
        return x
