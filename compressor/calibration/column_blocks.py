"""The block-diagonal structure of a wide layer's Hessian, whose dense form would be quadratic in the fan-in."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

MAX_DENSE_WIDTH = 6144  # A dense Hessian of this width takes 150 MB, and its factorization a few seconds.
_MAX_BLOCK_WIDTH, _MIN_BLOCK_WIDTH = 1024, 16
_MAX_BLOCKED_ELEMENTS = 2**25  # Blocks narrow as the fan-in grows, so that together they have at most this many.


@dataclass(frozen=True)
class ColumnBlocks:
    """`column_count` columns in `count` consecutive blocks of equal width, each with a Hessian of its own."""

    column_count: int
    count: int = 1

    @classmethod
    def for_width(cls, column_count: int, group_count: int = 1) -> ColumnBlocks:
        """Each of a grouped convolution's `group_count` groups has a Hessian of its own."""
        if group_count * column_count**2 <= MAX_DENSE_WIDTH**2 or column_count <= _MIN_BLOCK_WIDTH:
            return cls(column_count)
        max_width = min(max(_MAX_BLOCKED_ELEMENTS // (group_count * column_count), _MIN_BLOCK_WIDTH), _MAX_BLOCK_WIDTH)
        return cls(column_count, math.ceil(column_count / max_width))

    @property
    def width(self) -> int:
        return math.ceil(self.column_count / self.count)

    def split(self, matrix: Tensor) -> Tensor:
        """(groups, rows, columns) as (groups * count, rows, width), padded with zeros."""
        if self.count == 1:
            return matrix
        padded = nn.functional.pad(matrix, (0, self.count * self.width - self.column_count))
        return padded.unflatten(2, (self.count, self.width)).transpose(1, 2).flatten(0, 1)

    def merge(self, blocks: Tensor) -> Tensor:
        """The inverse of `split`."""
        if self.count == 1:
            return blocks
        return blocks.unflatten(0, (-1, self.count)).transpose(1, 2).flatten(2)[:, :, : self.column_count]
