"""The input Hessian of a layer, ``X.T @ X / n``, accumulated over sampled patches."""

import math

import torch
from torch import Tensor

from onnxpress.compressor.calibration.column_blocks import ColumnBlocks
from onnxpress.compressor.graph.layers import Layer

_COLUMN_BLOCK_SIZE = 512  # The Hessian is symmetric, so only its lower blocks of this size are computed.
_BASE_DAMPING = 0.01  # GPTQ's.
_SHRINKAGE = 0.5  # Extra damping at one patch per column; it falls as the patches grow.
_MIN_SAMPLED_COLUMNS = 1024  # A narrower layer gets as many patches, since they are cheap.


class RunningMean:
    """The mean of (groups, n, columns) samples.

    Sums are taken around the first batch's mean, since a large offset would cancel catastrophically in a Hessian.

    Args:
        is_centered: If false, the mean is taken to be zero.
    """

    def __init__(self, is_centered: bool) -> None:
        self._is_centered = is_centered
        self._origin: Tensor | float = 0.0
        self._sum: Tensor | float = 0.0
        self.total_weight = 0.0

    def center_and_add(self, x: Tensor, weights: Tensor | None = None) -> None:
        """Subtract the origin from `x` in place, and add it to the mean with optional (n,) sample `weights`."""
        if not self.total_weight:
            self._origin = x.mean(1, keepdim=True) if self._is_centered else torch.zeros_like(x[:, :1])
            self._sum = torch.zeros_like(self._origin)
        if self._is_centered:
            x.sub_(self._origin)
            self._sum += x.sum(1, keepdim=True) if weights is None else weights[None] @ x
        self.total_weight += x.shape[1] if weights is None else float(weights.sum())

    @property
    def offset(self) -> Tensor:
        """(groups, 1, columns): the mean, relative to the origin."""
        assert isinstance(self._sum, Tensor)
        return self._sum / self.total_weight

    @property
    def value(self) -> Tensor:
        return self._origin + self.offset


class HessianAccumulator:
    """Accumulates the second moment of (groups, n, columns) samples; if `is_centered`, their covariance."""

    def __init__(self, is_centered: bool) -> None:
        self.mean = RunningMean(is_centered)
        self.sample_count = 0
        self._products = torch.empty(0)

    def add(self, x: Tensor, weights: Tensor | None = None) -> None:
        """Add samples, with optional (n,) `weights`. `x` is centered in place."""
        group_count, sample_count, column_count = x.shape
        if not self.sample_count:
            self._products = x.new_zeros(group_count, column_count, column_count)
        self.sample_count += sample_count
        self.mean.center_and_add(x, weights)
        x = x if weights is None else x * weights.sqrt()[:, None]
        for start in range(0, column_count, _COLUMN_BLOCK_SIZE):
            end = start + _COLUMN_BLOCK_SIZE
            self._products[:, start:end, :end] += multiply_transposed(x[:, :, start:end], x[:, :, :end])

    def pop_hessian(self) -> Tensor:
        """The (groups, columns, columns) result. It reuses the accumulator's memory, so call this once."""
        hessian, offset = self._products, self.mean.offset
        hessian.tril_().add_(hessian.tril(-1).mT).div_(self.mean.total_weight)
        return hessian.baddbmm_(offset.mT, offset, alpha=-1)

    def choose_damping(self, extra_damping: float = 0.0) -> float:
        """The relative damping. Fewer samples per column need more, or poorly observed directions would be trusted."""
        return _BASE_DAMPING + extra_damping + _SHRINKAGE * self._products.shape[2] / self.sample_count


def add_damping(hessian: Tensor, fraction: float) -> Tensor:
    """Add `fraction` of the mean of each diagonal entry and the median entry to the diagonal, in place."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    median = diagonal.median(1, keepdim=True).values.clamp(min=1e-6 * float(diagonal.mean()) or 1.0)
    diagonal += (diagonal + median) / 2 * fraction
    return hessian


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """``left.mT @ right``, in bfloat16 where the CPU supports it. Sums stay in float32, so a Hessian stays positive."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        return (left[0].T @ right[0])[None] if len(left) == 1 else left.mT @ right
    finally:
        backend.fp32_precision = previous_precision


def sample_patches(layer: Layer, x: Tensor, y: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Up to `count` random patches of the layer's input `x`, with `y` at the same output positions."""
    position_count = y.numel() // y.shape[layer.channel_axis]
    position_indices = torch.randperm(position_count, generator=generator)[:count].sort().values.to(x.device)
    return layer.extract_patches(x, y.shape, position_indices), layer.gather_outputs(y, position_indices)


def count_patches_per_batch(layer: Layer, patches_per_column: float, batch_count: int) -> int:
    """The patches to sample from each batch, for about `patches_per_column` per Hessian column in total."""
    column_count = ColumnBlocks.for_width(layer.column_count, layer.groups).width
    return math.ceil(max(patches_per_column, 2) * max(column_count, _MIN_SAMPLED_COLUMNS) / batch_count)
