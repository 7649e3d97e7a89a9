"""Product quantization (Stock et al., "And the Bit Goes Down", 2020), with optional GPTQ error compensation."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onnxpress.compressor.calibration.weight_layout import WeightLayout
from onnxpress.compressor.quantization.encodings import (
    SCALE_CODES_PER_OCTAVE,
    CodebookEncoding,
    CompressedWeight,
    CompressedWeights,
    Scales,
)
from onnxpress.compressor.quantization.kmeans import assign_nearest, assign_with_compensation, run_kmeans
from onnxpress.compressor.quantization.quantizer import QuantizationProblem, ReconstructionOptions
from onnxpress.compressor.quantization.rate_distortion import INT8_QMAX, RateDistortionModel

# Uniform quantization has a squared error of scale^2 / 12, which falls fourfold per bit: this is its slope.
_RATE_PENALTY = math.log(2) / 6
# The highest rate in bits per weight for each block size. Above the last, uniform quantization is better.
_MAX_BITS_BY_BLOCK_SIZE = {8: 0.6, 4: 1.85, 2: 4.5}
_EXTRA_INDEX_BITS = 3  # A codebook starts this many bits larger than its rate, to cover rare blocks.
_BYTE_INDEX_BITS = 7.5  # Up to this rate per block, 256 codewords suffice.
_MAX_INDEX_BITS = 11  # This bounds the k-means time.
_FIXED_RATE_RMS = 64  # At a fixed rate, rows are scaled to this RMS, which makes the rate penalty negligible.
_MIN_BLOCKS_PER_CODEWORD = 4  # As in the paper.
_SAMPLES_PER_CODEWORD, _MIN_SAMPLE_COUNT = 24, 2**14  # k-means runs on a sample of the blocks.
_KMEANS_STEPS, _REFINEMENT_STEPS = 10, 6  # Lloyd iterations before and after error compensation.
_PLAIN_KMEANS_STEPS = 100  # The paper's. Without compensation, the result depends on convergence alone.
_CODEWORD_COUNT, _CLASSIFIER_CODEWORD_COUNT = 256, 2048  # The paper's.


@dataclass(frozen=True)
class CodebookConfig:
    """How one layer's codebook is trained.

    Attributes:
        objective: `weights` is plain k-means. `outputs` weighs a block's error by the input Hessian, as the paper does.
            `feedback` adds GPTQ error compensation and a rate penalty.
        is_fixed_rate: Use all `max_codewords`, whatever the distortion.
    """

    block_size: int
    max_codewords: int
    objective: str
    is_fixed_rate: bool

    @property
    def damping(self) -> float:
        """Extra Hessian damping, at the expected relative error: a small codebook cannot follow large compensation."""
        return (
            self.max_codewords ** (-2 / self.block_size) if self.is_fixed_rate and self.objective == "feedback" else 0.0
        )


@dataclass(frozen=True)
class ProductQuantizer:
    config: CodebookConfig
    seed: int

    @property
    def reconstruction_options(self) -> ReconstructionOptions:
        return ReconstructionOptions(self.config.objective == "feedback", self.config.block_size, self.config.damping)

    def quantize(self, problem: QuantizationProblem, distortion: float) -> CompressedWeights:
        problem = replace(problem, qmax=min(problem.qmax, INT8_QMAX))
        matrix, layout = problem.reconstruction.matrix, problem.reconstruction.layout
        scales = problem.choose_scales(distortion)
        if self.config.is_fixed_rate:
            rms = matrix.square().mean(2).sqrt()
            scales = (rms / _FIXED_RATE_RMS).where(rms > 0, scales)
        # The centroids' unit multiplies the scales, and can be as small as 1 / qmax.
        stored_scales, scales = problem.encode_scales(scales, max_refinement=problem.qmax)
        values = layout.gather_weights(matrix / scales[:, :, None])
        generator = torch.Generator().manual_seed(self.seed)
        centroids, indices, unit = train_codebook(values, layout, self.config, problem.qmax, generator)
        mask = None if layout.mask is None else layout.mask.cpu()
        encoding = make_codebook_encoding(
            centroids, indices, problem.layer.shape if mask is None else (int(mask.sum()),)
        )
        weight = CompressedWeight(encoding, replace(stored_scales, min_scale=stored_scales.min_scale * unit), mask)
        if not self.reconstruction_options.updates_weights:
            weight = _restore_output_variances(problem, weight)
        else:
            weight = problem.restore_gain(weight)
        return problem.attach_bias(weight, scales)


def _restore_output_variances(problem: QuantizationProblem, weight: CompressedWeight) -> CompressedWeight:
    """Rescale each channel to its target variance, as recomputing BatchNorm statistics would.

    Centroids are means, and so smaller than their blocks. Without reconstruction, the signal would decay with depth.
    """
    layout, target_variances = problem.reconstruction.layout, problem.reconstruction.output_variances
    if not (layout.factorization and weight.scales and target_variances is not None and layout.has_whole_rows):
        return weight
    variances = layout.factorization.compute_quadratic_forms(
        layout.gather_weights(problem.dequantize_to_matrix(weight))
    )
    gains = (target_variances / variances).sqrt().nan_to_num(1.0).clamp(0.25, 4.0).flatten().cpu()
    half_code = 2 ** (0.5 / SCALE_CODES_PER_OCTAVE)  # Stored scales are rounded up.
    scales = Scales.from_lower_bounds(weight.scales.decode() * gains / half_code, problem.layer.scale_axis)
    return replace(weight, scales=scales)


def choose_codebook_config(
    rate_distortion: RateDistortionModel,
    bits: float | None,
    block: int | str | None,
    codewords: int | None,
    objective: str,
) -> CodebookConfig | None:
    """The layer's codebook configuration, or None if uniform quantization suits it better.

    Args:
        bits: The expected bits per nonzero weight. None for a fixed rate, which follows from the other arguments.
        block: A block size, the paper's `small` or `large`, or None to choose one.
    """
    layer, is_block_size_free, is_paper_block = rate_distortion.layer, block is None, isinstance(block, str)
    kernel_size, columns = layer.tap_count, math.prod(layer.shape[1:])
    if isinstance(block, str) or (block is None and bits is None):
        # The paper does not quantize the first convolution.
        if kernel_size > 1 and layer.shape[1] * layer.groups <= 4:
            return None
        block = (kernel_size if kernel_size > 1 else 4) * (2 if block == "large" and layer.kind != "linear" else 1)
    elif block is None:
        matching = (
            d
            for d, max_bits in _MAX_BITS_BY_BLOCK_SIZE.items()
            if (bits or 0) <= max_bits and (layer.is_pruned or not columns % d)
        )
        if (block := next(matching, None)) is None:
            return None
    max_affordable = max(int(layer.weight_count * rate_distortion.density / (_MIN_BLOCKS_PER_CODEWORD * block)), 4)
    if bits is None:
        default_count = _CLASSIFIER_CODEWORD_COUNT if is_paper_block and layer.kind == "linear" else _CODEWORD_COUNT
        return CodebookConfig(block, codewords or min(default_count, max_affordable), objective, True)
    fits_one_byte = block * bits <= _BYTE_INDEX_BITS or block == 1
    codeword_count = round(2 ** min(max(block * bits + _EXTRA_INDEX_BITS, 6), 8 if fits_one_byte else _MAX_INDEX_BITS))
    # The centroids would cost more than they save.
    if is_block_size_free and codeword_count * _MIN_BLOCKS_PER_CODEWORD > max_affordable:
        return None
    return CodebookConfig(block, min(codewords or codeword_count, max_affordable), objective, False)


def train_codebook(
    values: Tensor, layout: WeightLayout, config: CodebookConfig, qmax: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, float]:
    """Cluster `values`, which are in `layout` order and in units of the uniform quantizer's scale.

    Returns:
        The centroids, the indices in the order of `values`, and the centroids' unit. Centroids are int8 for a layer on
            int8 kernels, whose `qmax` is below `INT8_QMAX`, and float16 otherwise.
    """
    d, factorization = config.block_size, layout.factorization
    groups, rows, columns = values.shape
    metrics = torch.eye(d, device=values.device).expand(groups, columns // d, d, d)
    if factorization and config.objective == "outputs":
        metrics = factorization.compute_diagonal_blocks(d).mean((0, 1)).expand_as(metrics)
    elif factorization and config.objective == "feedback":
        factorization = replace(factorization, diagonal=factorization.diagonal / factorization.diagonal.mean())
        metrics = factorization.compute_block_metrics(d)[:, factorization.permutation.argsort()[::d] // d]
    is_int8 = qmax < INT8_QMAX
    rate_penalty, step_count = (
        (_RATE_PENALTY, _KMEANS_STEPS) if config.objective == "feedback" else (0.0, _PLAIN_KMEANS_STEPS)
    )

    def refine(targets: Tensor, centroids: Tensor | None, step_count: int) -> tuple[Tensor, Tensor]:
        blocks = targets.reshape(-1, d)
        sampled, counts = _sample_blocks(
            blocks, max(_SAMPLES_PER_CODEWORD * config.max_codewords, _MIN_SAMPLE_COUNT), generator
        )
        if centroids is None:
            centroids = blocks[sampled[torch.randperm(len(sampled), generator=generator)[: config.max_codewords]]]
        sampled_metrics = metrics[sampled // (rows * columns // d), sampled % (columns // d)]
        return run_kmeans(
            blocks[sampled], sampled_metrics, counts, centroids, step_count, rate_penalty, 8 * d * (1 if is_int8 else 2)
        )

    centroids, penalties = refine(values, None, step_count)
    if factorization and config.objective == "feedback":  # Compensation widens the distribution of the blocks.
        centroids, penalties = refine(
            assign_with_compensation(values, centroids, penalties, factorization)[1], centroids, _REFINEMENT_STEPS
        )

    unit = (float(centroids.abs().max()) or 1.0) / qmax
    stored = (centroids / unit).round().to(torch.int8) if is_int8 else (centroids / unit).half()
    if factorization and config.objective == "feedback":
        indices, _ = assign_with_compensation(values, stored.float() * unit, penalties, factorization)
    else:
        indices = assign_nearest(values.reshape(1, -1, d), metrics[:1, 0], stored.float() * unit, penalties)
    return stored.cpu(), indices.flatten().cpu(), unit


def make_codebook_encoding(centroids: Tensor, indices: Tensor, shape: tuple[int, ...]) -> CodebookEncoding:
    """The encoding of values of `shape`, without padding blocks and unused centroids."""
    used, indices = indices[: math.ceil(math.prod(shape) / centroids.shape[1])].unique(return_inverse=True)
    return CodebookEncoding(centroids[used], indices.int(), shape)


def _sample_blocks(blocks: Tensor, sample_count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """About `sample_count` block indices and their importance weights. Large blocks are favoured: they cost most."""
    energy = blocks.square().sum(1)
    importance = (energy / energy.mean().clamp(min=1e-30)).square_().add_(1)
    probabilities = importance.mul_(sample_count / importance.clamp(max=len(blocks) / sample_count).sum()).clamp_(max=1)
    sampled = (torch.rand(len(blocks), generator=generator).to(blocks.device) < probabilities).nonzero()[:, 0]
    return sampled, 1 / probabilities[sampled]
