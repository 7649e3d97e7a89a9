"""Measures the sensitivity of the model's outputs to quantizing one layer.

Quantization errors are correlated across positions: before a global pool they add up instead of averaging out. So each
layer gets noise shaped like its real quantization error, and one backward pass projects that noise onto the output,
sample by sample.
"""

import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.column_blocks import MAX_DENSE_WIDTH
from onnxpress.compressor.calibration.hessian import add_damping
from onnxpress.compressor.calibration.regression import LayerReconstruction
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph, Values, get_arguments

_GRADIENT_DAMPING = 0.7  # Gradients describe small errors only. Large errors matter in other directions too.
_HEAD_DAMPING = 0.05  # A tied head's output is linear in its weights.


class WeightObserver:
    """Accumulates the loss that each row of a layer causes when it is quantized with a scale of 1."""

    def __init__(
        self,
        graph: ModelGraph,
        layer: Layer,
        reconstruction: LayerReconstruction,
        generator: torch.Generator,
        is_two_sided: bool,
    ) -> None:
        self.layer, self._graph = layer, graph
        noise = (torch.rand(reconstruction.matrix.shape, generator=generator) - 0.5).to(reconstruction.matrix.device)
        noise = reconstruction.layout.gather_weights(noise)
        factorization = reconstruction.layout.factorization
        noise = reconstruction.layout.scatter_weights(factorization.propagate_errors(noise) if factorization else noise)
        self._noise_weight = graph.move_to_device(layer.from_matrix(noise))
        self._noise_bias = -(reconstruction.means[0] @ noise.mT).flatten() if reconstruction.means else None
        self._total = noise.new_zeros(noise.shape[:2])
        self._split_totals = noise.new_zeros(2, *noise.shape[:2])
        is_dense_table = layer.kind == "embedding" and not layer.is_pruned and layer.column_count <= MAX_DENSE_WIDTH
        self._collects_covariance = is_two_sided or is_dense_table
        self._covariance = noise.new_zeros(())
        self._head_hessian, self._head_row_totals = noise.new_zeros(()), noise.new_zeros(())

    def observe_call(self, call: fx.Node, operands: Values, gradient: Tensor, split_index: int) -> None:
        arguments = get_arguments(call)
        if self._collects_covariance and self.layer.kind == "embedding" and "input" in arguments:
            squares, inputs = gradient.flatten(0, -2).square(), operands[arguments["input"]].flatten(0, -2)
            self._head_hessian = ((inputs * squares.sum(1, keepdim=True)).T @ inputs).add_(self._head_hessian)
            self._head_row_totals = squares.sum(0).add_(self._head_row_totals)
        elif self._collects_covariance:
            rows = self.layer.flatten_positions(gradient)
            self._covariance = (rows.T @ rows).add_(self._covariance)
        noisy_operands = {**operands, arguments["weight"]: self._noise_weight}
        if arguments.get("bias") is not None:
            noisy_operands[arguments["bias"]] = self._noise_bias
        change = self._graph.evaluate_node(call, noisy_operands).mul_(gradient).movedim(self.layer.channel_axis, -1)
        change = change.reshape(len(change) if change.ndim > 1 else 1, -1, change.shape[-1])
        if not self.layer.has_input_hessian:  # Rows are tokens that the data may lack, or differ between calls.
            self._total += change.sum(1).square().sum() / self._total.numel()
            return
        self._total += change.sum(1).square().sum(0).view_as(self._total)
        self._split_totals[split_index] += change.square_().sum((0, 1)).view_as(self._total)

    def observe_weight_gradient(self, gradient: Tensor) -> None:
        """Use the gradient of the weight itself. A table's rows get their mean, since the data may not read all."""
        row_totals = gradient.square().flatten(1).sum(1) / 12
        self._total += row_totals.mean() if self.layer.kind == "table" else row_totals

    def pop_gradient_covariance(self) -> Tensor | None:
        """Return and release the damped (1, channels, channels) covariance of the output gradients, if collected.

        For an embedding that is tied to an output head, the Hessian of that head is added.
        """
        parts = [(self._covariance, _GRADIENT_DAMPING), (self._head_hessian, _HEAD_DAMPING)]
        self._covariance = self._head_hessian = self._covariance.new_zeros(())
        parts = [(matrix, damping) for matrix, damping in parts if matrix.any() and matrix.isfinite().all()]
        peak = max((float(matrix.max()) for matrix, _ in parts), default=0.0)
        return torch.stack([add_damping(x[None] / peak, damping) for x, damping in parts]).sum(0) if parts else None

    def mix_head_weights(self, token_weights: Tensor) -> Tensor:
        """An embedding's `token_weights`, mixed with those of a tied head, which also cover tokens never seen."""
        head_weights = self._head_row_totals.sqrt()  # The root hedges against another corpus.
        return (token_weights + head_weights / head_weights.sum()) / 2 if head_weights.sum() > 0 else token_weights

    def compute_sensitivity(self) -> Tensor:
        """The sensitivity per row, shrunk toward the mean by the split-half reliability of the row differences."""
        if not self.layer.has_input_hessian:
            return self._total
        median = self._split_totals.mean(0).median()
        if self._total.numel() < 4 or not median > 0:
            return self._total.mean().expand_as(self._total)
        log_totals = (self._split_totals / median + 0.05).log().flatten(1)
        correlation = torch.corrcoef(log_totals)[0, 1].nan_to_num(0.0).clamp(0, 1)
        relative = (self._split_totals.mean(0) / median + 0.05) ** (2 * correlation / (1 + correlation))
        return relative * (self._total / relative).mean()
