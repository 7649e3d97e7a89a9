"""Ridge regression of one layer's weights, from sampled inputs to target outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from onnxpress.compressor.calibration.column_blocks import ColumnBlocks
from onnxpress.compressor.calibration.hessian import HessianAccumulator, RunningMean, add_damping, multiply_transposed
from onnxpress.compressor.calibration.weight_layout import WeightLayout
from onnxpress.compressor.graph.layers import Layer

# Of an input, relative to its squared mean. A constant input varies by float error, which huge weights would fit.
_MIN_RELATIVE_VARIANCE = 1e-6
_MIN_CHUNK_SIZE = 2048  # Patches per matrix product; with fewer, the product is memory-bound.
_MAX_CHUNK_ELEMENTS = 2**25  # A wide layer's chunk is complete at this size.


@dataclass(frozen=True)
class LayerReconstruction:
    """A layer's best float weights for its current inputs, and the layout in which to quantize them.

    Attributes:
        matrix: (groups, rows, columns).
        means: The mean patch and the mean target, if the layer has a bias to absorb them.
        output_variances: (groups, rows): the mean square of the targets, around that mean.
        hessian: The damped error metric that `layout` has factored.
    """

    matrix: Tensor
    layout: WeightLayout
    means: tuple[Tensor, Tensor] | None = None
    output_variances: Tensor | None = None
    hessian: Tensor | None = None

    @classmethod
    def from_weight(
        cls, layer: Layer, weight: Tensor, block_size: int | None = None, hessian: Tensor | None = None
    ) -> LayerReconstruction:
        """The unchanged `weight`, for a layer without observable inputs. `hessian` is an optional error metric."""
        matrix = layer.to_matrix(weight)
        layout = WeightLayout.from_layer(layer, matrix, hessian, layer.compute_mask(weight), block_size)
        return cls(matrix, layout, hessian=hessian)

    def compute_bias(self, matrix: Tensor) -> Tensor:
        """The bias with which `matrix` gives the mean target."""
        assert self.means is not None
        mean_patch, mean_target = self.means
        return (mean_target.double() - mean_patch.double() @ matrix.double().mT).float().flatten()


def reconstruct_layer(
    layer: Layer,
    weight: Tensor,
    pairs: Iterable[tuple[Tensor, Tensor]],
    updates_weights: bool,
    block_size: int | None = None,
    extra_damping: float = 0.0,
) -> LayerReconstruction:
    """Factor the Hessian of the (patches, targets) `pairs` and, if `updates_weights`, regress around `weight`.

    A wide layer's weights are never updated: each block of its Hessian would absorb the whole error.
    """
    matrix = layer.to_matrix(weight)
    blocks = ColumnBlocks.for_width(layer.column_count, layer.groups)
    updates_weights = updates_weights and blocks.count == 1
    has_bias = bool(layer.adjustable_bias)
    inputs = HessianAccumulator(has_bias)
    targets = RunningMean(has_bias)
    cross_products = matrix.new_zeros(matrix.shape if updates_weights else ())
    target_squares = matrix.new_zeros(len(matrix), 1, matrix.shape[1])
    for x, y in _merge_into_chunks(pairs):
        inputs.add(blocks.split(x))
        targets.center_and_add(y)
        target_squares += y.square().sum(1, keepdim=True)
        if updates_weights:
            cross_products += multiply_transposed(y, x)
    hessian = inputs.pop_hessian()
    if not hessian.isfinite().all():
        raise ValueError(f"the data gives NaN or infinite values at the input of {layer.name}")
    residual = None
    if updates_weights:
        cross_covariance = cross_products / inputs.sample_count - targets.offset.mT @ inputs.mean.offset
        residual = cross_covariance.baddbmm_(matrix, hessian, alpha=-1)
    variances = hessian.diagonal(dim1=1, dim2=2)
    variances.clamp_(min=_MIN_RELATIVE_VARIANCE * inputs.mean.value[:, 0].square())
    add_damping(hessian, inputs.choose_damping(extra_damping))
    layout = WeightLayout.from_layer(layer, matrix, hessian, layer.compute_mask(weight), block_size)
    if residual is not None:
        matrix = matrix + layout.solve(hessian, residual)
    output_variances = (target_squares / inputs.sample_count - targets.offset.square())[:, 0]
    means = (blocks.merge(inputs.mean.value), targets.value) if has_bias else None
    return LayerReconstruction(matrix, layout, means, output_variances, hessian)


def compute_means(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The `means` of a `LayerReconstruction`, from (patches, targets) `pairs`."""
    patches, targets = RunningMean(True), RunningMean(True)
    for x, y in _merge_into_chunks(pairs):
        patches.center_and_add(x)
        targets.center_and_add(y)
    return patches.value, targets.value


def _merge_into_chunks(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    pending: list[tuple[Tensor, Tensor]] = []

    def merge_pending() -> tuple[Tensor, Tensor]:
        patches, targets = zip(*pending, strict=True)
        pending.clear()
        return torch.cat(patches, 1), torch.cat(targets, 1)

    for pair in pairs:
        pending.append(pair)
        if sum(x.shape[1] for x, _ in pending) >= min(_MIN_CHUNK_SIZE, _MAX_CHUNK_ELEMENTS / pair[0][:, 0].numel()):
            yield merge_pending()
    if pending:
        yield merge_pending()
