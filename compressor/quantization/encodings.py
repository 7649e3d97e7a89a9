"""`CompressedWeight`, the one type between quantizers and exporters, and its encodings."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

SCALE_CODES_PER_OCTAVE = 8  # Scales 9% apart; one byte then spans 32 octaves.
_FINE_CODES_PER_OCTAVE = 32  # For scales that are fitted to the codes, whose rounding is then an error.


@dataclass(frozen=True)
class Scales:
    """One scale per channel, stored in one byte: ``min_scale * 2 ** (log_scale_codes / codes_per_octave)``."""

    min_scale: float
    log_scale_codes: Tensor  # uint8, (channels,)
    axis: int
    codes_per_octave: int = SCALE_CODES_PER_OCTAVE

    @classmethod
    def from_lower_bounds(cls, lower_bounds: Tensor, axis: int) -> Scales:
        """The smallest representable scales that are at least `lower_bounds`."""
        min_scale = torch.maximum(lower_bounds.min(), lower_bounds.max() * 2.0 ** (-255 / SCALE_CODES_PER_OCTAVE))
        codes = (torch.log2(lower_bounds / min_scale) * SCALE_CODES_PER_OCTAVE).ceil().clamp(0, 255)
        return cls(float(min_scale), codes.to("cpu", torch.uint8), axis)

    def decode(self) -> Tensor:
        """The scales as float32, one per channel."""
        return self.min_scale * torch.exp2(self.log_scale_codes.float() / self.codes_per_octave)

    @property
    def supports_channel_gains(self) -> bool:
        """Whether fine codes span these scales with an octave to spare. Rounding to coarser ones undoes any gain."""
        return (int(self.log_scale_codes.max()) / self.codes_per_octave + 1) * _FINE_CODES_PER_OCTAVE <= 255

    def multiply(self, gains: Tensor | float) -> Scales:
        """The nearest scales to these times `gains`: one number, or one per channel."""
        if not isinstance(gains, Tensor) or gains.numel() == 1:
            return replace(self, min_scale=self.min_scale * float(gains))
        octaves = self.log_scale_codes.float() / self.codes_per_octave + gains.flatten().cpu().log2()
        offset, resolution = float(octaves.min()), _FINE_CODES_PER_OCTAVE
        while (octaves.max() - offset) * resolution > 255:
            resolution //= 2
        codes = ((octaves - offset) * resolution).round().to(torch.uint8)
        return Scales(self.min_scale * 2**offset, codes, self.axis, resolution)


class Encoding(Protocol):
    """A storage format for a tensor's values. `exporters/encoding/weight_decoders.py` has a decoder for each."""

    @property
    def form(self) -> str:
        """Its name in a file's metadata, which is part of the stored format."""

    def decode(self) -> Tensor:
        """The values before scaling, in their stored dtype."""


@runtime_checkable
class TunableEncoding(Encoding, Protocol):
    """An encoding whose values are linear in continuous parameters, which can be fine-tuned with the codes frozen."""

    @property
    def parameters(self) -> Tensor: ...

    def expand(self, parameters: Tensor) -> Tensor:
        """The values for these float `parameters`, on their device, without any rounding."""

    def with_parameters(self, parameters: Tensor) -> tuple[Encoding, float]:
        """The nearest storable encoding, whose values keep their range, and the factor that they need."""


@dataclass(frozen=True)
class FloatEncoding:
    """Unquantized values, in their own floating-point dtype."""

    values: Tensor

    @property
    def form(self) -> str:
        return "exact"

    def decode(self) -> Tensor:
        return self.values

    @property
    def parameters(self) -> Tensor:
        return self.values

    def expand(self, parameters: Tensor) -> Tensor:
        return parameters

    def with_parameters(self, parameters: Tensor) -> tuple[Encoding, float]:
        return FloatEncoding(parameters.to(self.values.dtype)), 1.0


@dataclass(frozen=True)
class UniformEncoding:
    """Symmetric uniform quantization: one integer code per weight."""

    codes: Tensor  # int8

    @property
    def form(self) -> str:
        return "grid"

    def decode(self) -> Tensor:
        return self.codes


@dataclass(frozen=True)
class WideEncoding:
    """Uniform quantization to more than 8 bits, for a sensitive layer that runs in float."""

    codes: Tensor  # int16

    @property
    def form(self) -> str:
        return "grid"

    def decode(self) -> Tensor:
        return self.codes.float()


@dataclass(frozen=True)
class CodebookEncoding:
    """Product quantization: one centroid index per block of consecutive values. The last block may be padded."""

    centroids: Tensor  # int8 or float16, (codeword_count, block_size)
    indices: Tensor  # int32, (blocks,)
    shape: tuple[int, ...]

    @property
    def form(self) -> str:
        return "codebook {}x{}".format(*self.centroids.shape)

    def decode(self) -> Tensor:
        return self.expand(self.centroids)

    @property
    def parameters(self) -> Tensor:
        return self.centroids

    def expand(self, parameters: Tensor) -> Tensor:
        blocks = parameters.index_select(0, self.indices.to(parameters.device))
        return blocks.flatten()[: math.prod(self.shape)].view(self.shape)

    def with_parameters(self, parameters: Tensor) -> tuple[Encoding, float]:
        centroids, unit = _fit_range(parameters, self.centroids)
        return replace(self, centroids=centroids), unit


@dataclass(frozen=True)
class TransformEncoding:
    """Transform coding of a convolution's kernels: ``round(codes @ basis / divisor)``.

    The divisor is odd, so no quotient is a tie, and every CPU rounds to the same integers.
    """

    codes: Tensor  # int8, (shape[0], shape[1], taps)
    basis: Tensor  # int8, (taps, taps)
    divisor: int
    shape: tuple[int, ...]

    @classmethod
    def from_codes(cls, codes: Tensor, basis: Tensor, qmax: int, shape: tuple[int, ...]) -> TransformEncoding:
        """With the smallest divisor that keeps the decoded values within `qmax`."""
        peak = float((codes.float() @ basis.float()).abs().max())
        return cls(codes, basis, (int(peak / (qmax + 0.5)) + 1) | 1, shape)

    @property
    def form(self) -> str:
        return "transform"

    def decode(self) -> Tensor:
        return self.expand(self.basis.float()).round().char()

    @property
    def parameters(self) -> Tensor:
        return self.basis

    def expand(self, parameters: Tensor) -> Tensor:
        return (self.codes.to(parameters) @ parameters / self.divisor).view(self.shape)

    def with_parameters(self, parameters: Tensor) -> tuple[Encoding, float]:
        basis, unit = _fit_range(parameters, self.basis)
        encoding = TransformEncoding.from_codes(self.codes, basis, int(self.decode().abs().max()), self.shape)
        return encoding, unit * encoding.divisor / self.divisor


@dataclass(frozen=True)
class CompressedWeight:
    """Encoded values, times optional per-channel scales. Its tensors are on the CPU.

    Attributes:
        mask: True at the nonzero weights, in the weight's shape. `encoding` then holds only those, flattened.
    """

    encoding: Encoding
    scales: Scales | None = None
    mask: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.encoding.decode() if self.mask is None else self.mask).shape)

    @property
    def form(self) -> str:
        return self.encoding.form if self.mask is None else f"sparse {self.encoding.form}"

    def dequantize(self) -> Tensor:
        """The float32 tensor that a file's decoder rebuilds."""
        return self.expand(self.encoding.decode().float())

    def expand(self, values: Tensor, gains: Tensor | float = 1.0) -> Tensor:
        """The tensor for these `values` of the encoding, on their device, with the scales multiplied by `gains`."""
        if self.mask is not None:
            values = values.new_zeros(self.mask.shape).masked_scatter(self.mask.to(values.device), values)
        if self.scales is None:
            return values
        return values * _broadcast_along(self.scales.decode().to(values.device) * gains, self.scales.axis, values.ndim)


CompressedWeights = dict[str, CompressedWeight]
"""Compressed weights and biases, by their parameters' qualified names."""


def dequantize_weights(tensors: CompressedWeights) -> dict[str, Tensor]:
    return {name: weight.dequantize() for name, weight in tensors.items()}


def _fit_range(values: Tensor, stored: Tensor) -> tuple[Tensor, float]:
    """`values` in the dtype and within the range of `stored`, and their unit."""
    unit = max(float(values.abs().max()) / (float(stored.abs().max()) or 1.0), 1.0)
    return (values / unit if stored.is_floating_point() else (values / unit).round()).to(stored.dtype), unit


def _broadcast_along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """View `vector` so that it broadcasts along `axis` of a tensor with `ndim` axes."""
    return vector.view([-1 if i == axis else 1 for i in range(ndim)])
