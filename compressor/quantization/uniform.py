"""Symmetric uniform quantization with per-channel scales and GPTQ error compensation."""

from dataclasses import dataclass

from onnxpress.compressor.quantization.encodings import (
    CompressedWeight,
    CompressedWeights,
    TransformEncoding,
    UniformEncoding,
    WideEncoding,
)
from onnxpress.compressor.quantization.gptq import quantize_gptq, quantize_two_sided
from onnxpress.compressor.quantization.quantizer import QuantizationProblem, ReconstructionOptions
from onnxpress.compressor.quantization.rate_distortion import INT8_QMAX
from onnxpress.compressor.quantization.tap_transform import TRANSFORM_QMAX, TapTransform, limit_scales

_PRIOR_STRENGTH = 0.5  # Shrinkage costs more loss than its squared error suggests.


@dataclass(frozen=True)
class UniformQuantizer:
    reconstructs_weights: bool = True
    beam_width: int = 1

    @property
    def reconstruction_options(self) -> ReconstructionOptions:
        return ReconstructionOptions(self.reconstructs_weights)

    def quantize(self, problem: QuantizationProblem, distortion: float) -> CompressedWeights:
        stored_scales, scales = problem.encode_scales(problem.choose_scales(distortion))
        matrix, layout = problem.reconstruction.matrix, problem.reconstruction.layout
        qmax = problem.rate_distortion.limit_qmax(distortion, problem.qmax)
        if output_factorization := problem.rate_distortion.output_factorization:
            codes = quantize_two_sided(
                matrix, scales, qmax, layout.factorization, output_factorization, self.beam_width
            )
        else:
            values = layout.gather_weights(matrix / scales[:, :, None])
            codes = layout.scatter_weights(quantize_gptq(values, qmax, layout.factorization, self.beam_width))
        codes = problem.layer.from_matrix(codes).cpu()
        encoding = WideEncoding(codes.short()) if codes.abs().max() > INT8_QMAX else UniformEncoding(codes.char())
        return problem.attach_bias(problem.restore_gain(CompressedWeight(encoding, stored_scales)), scales)


@dataclass(frozen=True)
class TransformQuantizer(UniformQuantizer):
    """For a dense convolution with a Hessian: quantizes the coefficients of its `TapTransform`."""

    def quantize(self, problem: QuantizationProblem, distortion: float) -> CompressedWeights:
        layer, qmax = problem.layer, min(problem.qmax, INT8_QMAX)
        scales, _ = limit_scales(problem.reconstruction, problem.choose_scales(distortion), qmax)
        stored_scales, scales = problem.encode_scales(scales, max_refinement=qmax)
        transform = TapTransform.fit(problem.reconstruction, scales, layer.tap_count, _PRIOR_STRENGTH)
        codes = quantize_gptq(transform.coefficients, TRANSFORM_QMAX, transform.factorization, self.beam_width)
        codes = layer.from_matrix(codes)
        encoding = TransformEncoding.from_codes(codes.flatten(2).char().cpu(), transform.basis.cpu(), qmax, layer.shape)
        weight = CompressedWeight(encoding, stored_scales.multiply(encoding.divisor / transform.unit))
        return problem.attach_bias(problem.restore_gain(weight), scales)
