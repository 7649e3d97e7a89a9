"""Selects each layer's quantizer from its `LayerConfig` and its expected bit rate."""

from collections.abc import Callable, Sequence

from onnxpress.compressor.quantization.bit_allocation import LOSS_PER_BIT
from onnxpress.compressor.quantization.config import LayerConfig
from onnxpress.compressor.quantization.encodings import CompressedWeights
from onnxpress.compressor.quantization.product_quantization import ProductQuantizer, choose_codebook_config
from onnxpress.compressor.quantization.quantizer import QuantizationProblem, WeightQuantizer
from onnxpress.compressor.quantization.rate_distortion import RateDistortionModel
from onnxpress.compressor.quantization.uniform import TransformQuantizer, UniformQuantizer


class CheapestQuantizer:
    """Runs every one of `quantizers` on the first call, and from then on only that with the least rate-distortion cost.

    All of them work on the reconstruction that the first one requires.
    """

    def __init__(self, quantizers: Sequence[WeightQuantizer], count_bytes: Callable[[CompressedWeights], int]) -> None:
        self.reconstruction_options = quantizers[0].reconstruction_options
        self._quantizers = list(quantizers)
        self._count_bytes = count_bytes

    def quantize(self, problem: QuantizationProblem, distortion: float) -> CompressedWeights:
        results = [quantizer.quantize(problem, distortion) for quantizer in self._quantizers]
        if len(results) == 1:
            return results[0]
        best = min(range(len(results)), key=lambda index: self._compute_cost(problem, results[index], distortion))
        self._quantizers = [self._quantizers[best]]
        return results[best]

    def _compute_cost(self, problem: QuantizationProblem, tensors: CompressedWeights, distortion: float) -> float:
        """The loss, plus the loss that the same bytes would save in other layers."""
        layout = problem.reconstruction.layout
        assert layout.factorization
        errors = problem.reconstruction.matrix - problem.dequantize_to_matrix(tensors[problem.layer.name])
        output_errors = layout.factorization.compute_quadratic_forms(layout.gather_weights(errors))
        mean_squares = (output_errors / layout.compute_row_variances()).cpu()
        # Sensitivity is the loss at a scale of 1, whose mean squared error is 1/12.
        loss = 12 * float((problem.rate_distortion.sensitivity * mean_squares).sum())
        return loss + 8 * self._count_bytes(tensors) * LOSS_PER_BIT * distortion


def select_quantizer(
    config: LayerConfig,
    rate_distortion: RateDistortionModel,
    nonzero_bits: float,
    count_bytes: Callable[[CompressedWeights], int],
    seed: int,
    beam_width: int = 1,
) -> WeightQuantizer:
    """The quantizer of a layer that can expect `nonzero_bits` per nonzero weight. `count_bytes` sizes its results."""
    uniform = UniformQuantizer(config.reconstructs_weights, beam_width)
    if config.allows_transform:
        return CheapestQuantizer([TransformQuantizer(config.reconstructs_weights, beam_width), uniform], count_bytes)
    if (options := config.codebook) is None:
        return uniform
    bits = None if options.is_fixed_rate else nonzero_bits
    codebook = choose_codebook_config(rate_distortion, bits, options.block, options.max_codewords, options.objective)
    return uniform if codebook is None else ProductQuantizer(codebook, seed)
