"""The `WeightQuantizer` protocol, and the scale and bias handling that all quantizers share."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from onnxpress.compressor.calibration.column_blocks import ColumnBlocks
from onnxpress.compressor.calibration.regression import LayerReconstruction
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.quantization.encodings import CompressedWeight, CompressedWeights, FloatEncoding, Scales
from onnxpress.compressor.quantization.rate_distortion import RateDistortionModel

# int8 kernels hold a bias as an int32 multiple of (input scale * weight scale). This keeps that code in range.
_MAX_BIAS_CODE = 2.0**22
_MAX_GAIN = 2.0
_MAX_FLOAT16_BIAS_ERROR = 0.02  # Relative to the noise variance that quantizing the weights adds anyway.


class ReconstructionOptions(NamedTuple):
    """The arguments of `reconstruct_layer` that a quantizer requires."""

    updates_weights: bool
    block_size: int | None = None
    extra_damping: float = 0.0


@dataclass(frozen=True)
class QuantizationProblem:
    """One reconstructed layer, to be quantized to codes within `qmax`."""

    rate_distortion: RateDistortionModel
    reconstruction: LayerReconstruction
    qmax: int

    @property
    def layer(self) -> Layer:
        return self.rate_distortion.layer

    def choose_scales(self, distortion: float) -> Tensor:
        """(groups, rows): the scales at which uniform quantization has `distortion`."""
        matrix = self.reconstruction.matrix
        return self.rate_distortion.compute_scales(matrix.abs().amax(2).cpu(), distortion, self.qmax).to(matrix.device)

    def encode_scales(self, scales: Tensor, max_refinement: int = 1) -> tuple[Scales, Tensor]:
        """Round `scales` up to storable values at which the int32 bias cannot overflow.

        Args:
            max_refinement: The largest factor by which the caller may still reduce the scales.

        Returns:
            The stored scales, and their values as (groups, rows), or (1, rows) if the groups share them.
        """
        reconstruction, axis = self.reconstruction, self.layer.scale_axis
        factorization = reconstruction.layout.factorization
        if reconstruction.means and factorization:
            input_rms = (factorization.diagonal.mean() + reconstruction.means[0].square().mean()).sqrt()
            bias = reconstruction.compute_bias(reconstruction.matrix)
            scales = scales.clamp(min=bias.abs().view_as(scales) / (input_rms * _MAX_BIAS_CODE) * max_refinement)
        stored = Scales.from_lower_bounds(scales.amax(0) if axis else scales.flatten(), axis)
        return stored, stored.decode().to(scales.device).view(-1, scales.shape[1])

    def dequantize_to_matrix(self, weight: CompressedWeight) -> Tensor:
        return self.layer.to_matrix(weight.dequantize().to(self.reconstruction.matrix.device))

    def restore_gain(self, weight: CompressedWeight) -> CompressedWeight:
        """Rescale `weight` so that its output error is uncorrelated with the signal.

        A prior, or a codebook, shrinks the outputs. That has the least squared error, but costs more loss than noise.
        """
        matrix, hessian = self.reconstruction.matrix, self.reconstruction.hessian
        if hessian is None or weight.scales is None:
            return weight
        blocks = ColumnBlocks(matrix.shape[2], len(hessian) // len(matrix))
        scales = weight.scales.decode().to(matrix.device).view(-1, matrix.shape[1], 1)  # They equalize the rows' loss.
        projected = blocks.merge(blocks.split(matrix) @ hessian) / scales.double().square()
        gain = (projected * matrix).sum() / (projected * self.dequantize_to_matrix(weight)).sum()
        return replace(weight, scales=weight.scales.multiply(gain.nan_to_num(1.0).clamp(1 / _MAX_GAIN, _MAX_GAIN)))

    def attach_bias(self, weight: CompressedWeight, scales: Tensor) -> CompressedWeights:
        """`weight` by name, with the bias that corrects its mean error. The bias is float16 where that is harmless."""
        layer, reconstruction = self.layer, self.reconstruction
        if not (layer.bias and reconstruction.means):
            return {layer.name: weight}
        bias = reconstruction.compute_bias(self.dequantize_to_matrix(weight)).cpu()
        noise = (scales.square() / 12 * reconstruction.layout.compute_row_variances()).flatten().cpu()
        float16_error = ((bias.half().float() - bias).square() / noise.where(noise > 0, noise.mean())).mean()
        stored_bias = bias.half() if float16_error < _MAX_FLOAT16_BIAS_ERROR else bias
        return {layer.name: weight, layer.bias: CompressedWeight(FloatEncoding(stored_bias))}


class WeightQuantizer(Protocol):
    """Encodes one layer. It may be called several times on one problem, at different distortions."""

    @property
    def reconstruction_options(self) -> ReconstructionOptions: ...

    def quantize(self, problem: QuantizationProblem, distortion: float) -> CompressedWeights:
        """The layer's weight and, if it has an adjustable one, its bias."""
