"""A layer's predicted bits and loss as functions of the distortion.

The distortion is the loss allowed per weight: the level of reverse water-filling. At a fixed size, total loss is
minimal when every weight contributes equally, so this one number sets the scale of every channel of every layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onnxpress.compressor.calibration.factorization import HessianFactorization
from onnxpress.compressor.calibration.regression import LayerReconstruction
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.quantization.gptq import compute_entropy_bits, quantize_gptq
from onnxpress.compressor.quantization.tap_transform import TapTransform, limit_scales

INT8_QMAX = 127  # The largest symmetric int8 code.
WIDE_QMAX = INT8_QMAX * 2**8  # For a layer that runs in float.
# Wide codes pay for their less efficient packing, and for their decoder, once int8 codes lose this many times the
# distortion per weight and per layer.
_WIDE_LOSS_PER_WEIGHT, _WIDE_LOSS_PER_LAYER = 3.0, 8000.0
_TRIAL_ROWS, _TRIAL_TOKENS = 24, 256  # Rows sampled for the rate curve. An embedding's rows differ far more.
_MAX_TOKEN_SCALE = 2.0  # Relative to the row's RMS. With a larger scale, an unseen token would quantize to zero.
_TRIAL_SCALES = [2.0**power for power in (-6, -3, -1, 0, 1, 2, 3, 5)]  # Relative to the weights' RMS.


@dataclass(frozen=True)
class RateDistortionModel:
    """A layer's response to uniform quantization.

    Attributes:
        sensitivity: (groups, rows): the loss from quantizing a row with a scale of 1; zero if unmeasured.
        peaks: (groups, rows): each row's largest magnitude.
        nonzero_counts: (groups, rows): each row's count of unpruned weights.
        max_scales: (groups, rows): each row's largest allowed scale.
        rate_curve: Values of log(distortion), and the bits per weight at each.
        gradient_covariance: For an embedding, (1, columns, columns): used in place of an input Hessian.
        output_factorization: For a layer with two-sided compensation, that of its gradient covariance.
    """

    layer: Layer
    sensitivity: Tensor
    peaks: Tensor
    nonzero_counts: Tensor
    max_scales: Tensor
    rate_curve: tuple[np.ndarray, np.ndarray]
    gradient_covariance: Tensor | None = None
    output_factorization: HessianFactorization | None = None

    @classmethod
    def measure(
        cls,
        layer: Layer,
        reconstruction: LayerReconstruction,
        sensitivity: Tensor,
        allows_transform: bool = False,
        max_relative_scale: float = math.inf,
    ) -> RateDistortionModel:
        """Measure the rate curve by quantizing a sample of rows at each trial scale, without a prior.

        Args:
            max_relative_scale: The largest scale of a row, relative to its RMS. An embedding has its own.
        """
        matrix, layout = reconstruction.matrix, reconstruction.layout
        sensitivity = sensitivity.nan_to_num(0.0, posinf=0.0)
        if layer.scale_axis:  # A transposed convolution's groups share their scales.
            sensitivity = sensitivity.mean(0, keepdim=True).expand_as(sensitivity)
        nonzero_counts = layout.scatter_weights(layout.gather_weights(torch.ones_like(matrix))).sum(2).clamp(min=1)
        power = matrix.square().sum(2) / nonzero_counts
        peaks = matrix.abs().amax(2)
        is_embedding = layer.kind == "embedding"
        max_scales = ((_MAX_TOKEN_SCALE if is_embedding else max_relative_scale) * power.sqrt()).where(
            power > 0, math.inf
        )
        unit_distortion = float((sensitivity.double() * power).sum() / nonzero_counts.sum()) or 1.0
        trial_distortions = [unit_distortion * scale**2 for scale in _TRIAL_SCALES]

        ranking = (sensitivity * power).mean(0).argsort(stable=True)
        row_count = min(_TRIAL_TOKENS if is_embedding else _TRIAL_ROWS, len(ranking))
        rows = (
            ranking[((torch.arange(row_count) + 0.5) * len(ranking) / row_count).long()]
            if layout.has_whole_rows
            else slice(None)
        )
        scales = [
            _compute_scales(sensitivity, peaks, nonzero_counts, max_scales, distortion, INT8_QMAX)
            for distortion in trial_distortions
        ]
        values = torch.cat([layout.gather_weights(matrix[:, rows] / scale[:, rows, None]) for scale in scales], 1)
        codes = quantize_gptq(values, INT8_QMAX, layout.factorization)
        bits = np.array([compute_entropy_bits(layout.scatter_weights(part)) for part in codes.chunk(len(scales), 1)])
        if allows_transform:
            bits = np.minimum(bits, _measure_transform_bits(layer, reconstruction, scales, rows))
        return cls(
            layer,
            sensitivity.cpu(),
            peaks.cpu(),
            nonzero_counts.cpu(),
            max_scales.cpu(),
            (np.log(trial_distortions), np.minimum.accumulate(bits)),
        )

    def scale_sensitivity(self, factor: float) -> RateDistortionModel:
        log_distortions, bits = self.rate_curve
        return replace(
            self, sensitivity=factor * self.sensitivity, rate_curve=(log_distortions + math.log(factor), bits)
        )

    @cached_property
    def density(self) -> float:
        return float(self.nonzero_counts.sum()) / self.layer.weight_count

    @cached_property
    def _int8_row_losses(self) -> Tensor:
        return self.sensitivity.double() * (self.peaks / INT8_QMAX).square()

    @cached_property
    def _max_wide_distortion(self) -> float:
        return float(
            self._int8_row_losses.sum() / (_WIDE_LOSS_PER_WEIGHT * self.nonzero_counts.sum() + _WIDE_LOSS_PER_LAYER)
        )

    def limit_qmax(self, distortion: float, qmax: int) -> int:
        """`qmax`, or that of int8 if wider codes do not pay at `distortion`."""
        return qmax if distortion < self._max_wide_distortion else min(qmax, INT8_QMAX)

    def predict_bits(self, distortion: float, qmax: int) -> float:
        """The predicted bits per weight."""
        bits = float(np.interp(math.log(distortion), *self.rate_curve))
        extra_bits = math.log2(self.limit_qmax(distortion, qmax) / INT8_QMAX)
        if extra_bits <= 0:
            return max(min(bits, self.rate_curve[1][0] + extra_bits * self.density), 0.0)
        row_bits = (self._int8_row_losses / self.nonzero_counts / distortion).log2() / 2
        return bits + float(row_bits.clamp(0, extra_bits).mean()) * self.density

    def predict_nonzero_bits(self, distortion: float, qmax: int) -> float:
        """The predicted bits per nonzero weight, excluding the mask."""
        mask_bits = float(torch.special.entr(torch.tensor([self.density, 1 - self.density])).sum()) / math.log(2)
        return max(self.predict_bits(distortion, qmax) - mask_bits, 0.0) / self.density

    def predict_loss(self, distortion: float, qmax: int) -> float:
        return float((self.sensitivity * self.compute_scales(self.peaks, distortion, qmax).square()).sum())

    def compute_scales(self, peaks: Tensor, distortion: float, qmax: int) -> Tensor:
        """Each row's scale, for weights whose largest magnitudes are now `peaks`."""
        qmax = self.limit_qmax(distortion, qmax)
        return _compute_scales(self.sensitivity, peaks, self.nonzero_counts, self.max_scales, distortion, qmax)


def _measure_transform_bits(
    layer: Layer, reconstruction: LayerReconstruction, trial_scales: Sequence[Tensor], rows: Tensor | slice
) -> np.ndarray:
    """The bits per weight under a `TapTransform` at each trial's scales, plus the value of the loss that it adds."""
    reference = trial_scales[_TRIAL_SCALES.index(1.0)]
    transform = TapTransform.fit(reconstruction, reference, layer.tap_count, prior_strength=0.0)
    values = torch.cat([transform.coefficients[:, rows] * (reference / x)[:, rows, None] for x in trial_scales], 1)
    codes = quantize_gptq(values, INT8_QMAX, transform.factorization).chunk(len(trial_scales), 1)
    bits = [np.mean([compute_entropy_bits(tap) for tap in part.chunk(layer.tap_count, 2)]) for part in codes]
    return np.array(bits) + np.log2([limit_scales(reconstruction, x, INT8_QMAX // 2)[1] for x in trial_scales]) / 2


def _compute_scales(
    sensitivity: Tensor, peaks: Tensor, nonzero_counts: Tensor, max_scales: Tensor, distortion: float, qmax: int
) -> Tensor:
    """Each row's scale: the one that gives `distortion`, unless `qmax` requires a larger one."""
    peaks = torch.where(peaks > 0, peaks, peaks.max() if peaks.any() else 1.0)
    ideal = torch.where(sensitivity > 0, (distortion * nonzero_counts / sensitivity.double()).sqrt(), peaks / INT8_QMAX)
    return ideal.minimum(max_scales).clamp(peaks / qmax, 8 * peaks).float()
