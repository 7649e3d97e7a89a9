"""The ONNX subgraphs that decode a `CompressedWeight` at load time, for float or int8 arithmetic."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxpress.compressor.quantization.encodings import (
    CodebookEncoding,
    CompressedWeight,
    Encoding,
    FloatEncoding,
    Scales,
    TransformEncoding,
    UniformEncoding,
    WideEncoding,
)
from onnxpress.compressor.quantization.rate_distortion import INT8_QMAX
from onnxpress.compressor.quantization.tap_transform import TRANSFORM_QMAX
from onnxpress.exporters.encoding.code_pool import ChunkedCodes, PoolingBuilder
from onnxpress.exporters.encoding.entropy_decoder import add_scatter, add_truncation, add_unpacking
from onnxpress.exporters.encoding.entropy_encoder import PackedCodes, pack_codes
from onnxpress.exporters.encoding.graph_builder import GraphBuilder

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
# The cost of the decoders' load-time memory is 1 at this weight count, and grows with this power up to the maximum.
_LARGE_MODEL_WEIGHTS, _MEMORY_COST_POWER, _MAX_MEMORY_COST_WEIGHT = 2.25e7, 6, 2.0
_MIN_PACKED_WIDE_COUNT = 2048  # Fewer wide codes are smaller as plain int16.
# The bytes per weight that are folded after unpacking, for an inverse transform, a float32 result and a new layout.
_TRANSFORM_BYTES, _FLOAT32_BYTES, _RELAYOUT_BYTES = 5, 8, 2
_LOW_PLANE_BASES = (16, 256)  # Its digits fill whole bytes, and leave the high plane few enough codes to pack well.

AddPacked = Callable[[str, Tensor, Callable[[Tensor], np.ndarray], Sequence[int]], ir.Value]
"""Given a label, a tensor, its conversion to integer codes and their shape: packs them, and adds their decoder."""


def _add_float_values(builder: GraphBuilder, encoding: FloatEncoding, add_packed: AddPacked) -> ir.Value:
    return builder.add_constant(encoding.values.numpy())


def _add_uniform_codes(builder: GraphBuilder, encoding: UniformEncoding, add_packed: AddPacked) -> ir.Value:
    return add_packed("codes", encoding.codes, Tensor.numpy, encoding.codes.shape)


def _add_wide_codes(builder: GraphBuilder, encoding: WideEncoding, add_packed: AddPacked) -> ir.Value:
    """Two int8 planes, each packed on its own: ``high * base + low``."""
    codes = encoding.codes
    if codes.numel() < _MIN_PACKED_WIDE_COUNT:
        return builder.add_cast(builder.add_constant(codes.numpy()), _FLOAT)
    base = next(x for x in _LOW_PLANE_BASES if codes.abs().max() <= INT8_QMAX * x)

    def add_plane(index: int) -> ir.Value:
        def extract_plane(source: Tensor) -> np.ndarray:
            high, low = np.divmod(source.int().numpy() + base // 2, base)
            return (high, low - base // 2)[index].astype(np.int8)

        return builder.add_cast(add_packed(f"plane {index}", codes, extract_plane, codes.shape), _FLOAT)

    return builder.add_node(
        "Add", builder.add_node("Mul", add_plane(0), builder.add_constant(base, np.float32)), add_plane(1)
    )


def _add_codebook_lookup(builder: GraphBuilder, encoding: CodebookEncoding, add_packed: AddPacked) -> ir.Value:
    indices = builder.add_cast(
        add_packed("indices", encoding.indices, _to_narrowest_dtype, encoding.indices.shape), _INT32
    )
    blocks = builder.add_node("Gather", builder.add_constant(encoding.centroids.numpy()), indices)
    return add_truncation(builder, blocks, len(encoding.indices) * encoding.centroids.shape[1], encoding.shape)


def _add_inverse_transform(builder: GraphBuilder, encoding: TransformEncoding, add_packed: AddPacked) -> ir.Value:
    """The codes are the filters of a convolution over the basis. onnxruntime 1.19 has no QLinearMatMul at opset 21.

    x86 is five times as fast on a uint8 input, so the basis and the kernels have a zero point.
    """
    codes = add_packed("codes", encoding.codes, Tensor.numpy, encoding.codes.shape)
    filters = builder.add_node("Reshape", codes, builder.add_int64([-1, len(encoding.basis), 1]))
    one, sign_bit = builder.add_constant(1, np.float32), builder.add_constant(128, np.uint8)
    basis = builder.add_constant(encoding.basis[None].numpy() + TRANSFORM_QMAX, np.uint8)
    operands = (
        basis,
        one,
        builder.add_constant(TRANSFORM_QMAX, np.uint8),
        filters,
        one,
        builder.add_constant(0, np.int8),
    )
    kernels = builder.add_node("QLinearConv", *operands, builder.add_constant(encoding.divisor, np.float32), sign_bit)
    kernels = builder.add_cast(builder.add_node("BitwiseXor", kernels, sign_bit), ir.DataType.INT8)
    return builder.add_node("Reshape", kernels, builder.add_int64(encoding.shape))


# For each encoding, the function that adds the ONNX equivalent of its `decode`.
DECODERS: dict[type[Encoding], Callable[[GraphBuilder, Any, AddPacked], ir.Value]] = {
    FloatEncoding: _add_float_values,
    UniformEncoding: _add_uniform_codes,
    WideEncoding: _add_wide_codes,
    CodebookEncoding: _add_codebook_lookup,
    TransformEncoding: _add_inverse_transform,
}


class WeightDecoderBuilder:
    """Builds the decoders of a model with `weight_count` weights. A weight that is sized, then written, is cut once.

    Args:
        shared_names: The weights that several graphs hold. They are pooled apart, so their bytes are equal in each.
    """

    def __init__(self, weight_count: int, shared_names: Collection[str] = ()) -> None:
        self._shared_names = shared_names
        relative_count = weight_count / _LARGE_MODEL_WEIGHTS
        self._memory_cost_weight = min(relative_count**_MEMORY_COST_POWER, _MAX_MEMORY_COST_WEIGHT)
        self._packing_cache: dict[tuple[str, str], tuple[Tensor, ChunkedCodes | PackedCodes]] = {}

    def add_pools(self, builder: PoolingBuilder) -> None:
        """Complete the decoders that were added to `builder`."""
        builder.add_pools(self._memory_cost_weight)

    def add_float_weight(
        self, builder: PoolingBuilder, name: str, weight: CompressedWeight, is_folded: bool = True
    ) -> ir.Value:
        """The float32 tensor. Cast and Mul fold at load time, whereas DequantizeLinear would run on every call.

        Args:
            is_folded: False if the caller will read only the codes and scales that it is computed from.
        """
        values = self._add_unscaled(builder, name, weight, _FLOAT32_BYTES if is_folded else _RELAYOUT_BYTES)
        if weight.encoding.decode().dtype != torch.float32:
            values = builder.add_cast(values, _FLOAT)
        if weight.scales is None:
            return values
        trailing_axis_count = len(weight.shape) - weight.scales.axis - 1
        return builder.add_node(
            "Mul", values, self._add_scales(builder, name, weight.scales, [-1] + [1] * trailing_axis_count)
        )

    def add_int8_weight(
        self, builder: PoolingBuilder, name: str, weight: CompressedWeight, is_transposed: bool
    ) -> tuple[ir.Value, ir.Value]:
        """The tensor as a DequantizeLinear that onnxruntime fuses into an int8 kernel, and its per-channel scales."""
        assert weight.scales is not None
        codes = self._add_unscaled(builder, name, weight)
        axis = weight.scales.axis
        if is_transposed:  # Nothing after DequantizeLinear is folded.
            codes = builder.add_node("Transpose", codes, perm=[1, 0])
            axis = 1 - axis
        scales = self._add_scales(builder, name, weight.scales, [-1])
        channel_count = len(weight.scales.log_scale_codes)
        zero_points = builder.add_node("Expand", builder.add_constant(0, np.int8), builder.add_int64([channel_count]))
        return builder.add_node("DequantizeLinear", codes, scales, zero_points, axis=axis), scales

    def _get_pool_name(self, name: str, part: str) -> str:
        return f"shared {part}" if name in self._shared_names else part

    def _add_scales(self, builder: PoolingBuilder, name: str, scales: Scales, shape: Sequence[int]) -> ir.Value:
        codes = ChunkedCodes.from_array(scales.log_scale_codes.numpy().reshape(shape))
        exponents = builder.add_cast(builder.add_to_pool(self._get_pool_name(name, "scales"), codes), _FLOAT)
        ratios = builder.add_node(
            "Pow", builder.add_constant(2 ** (1 / scales.codes_per_octave), np.float32), exponents
        )
        return builder.add_node("Mul", ratios, builder.add_constant(scales.min_scale, np.float32))

    def _add_unscaled(
        self, builder: PoolingBuilder, name: str, weight: CompressedWeight, bytes_per_weight: int = 0
    ) -> ir.Value:
        """The weight before scaling, in its stored dtype. The caller folds `bytes_per_weight` more from it."""
        bytes_per_weight += _TRANSFORM_BYTES * isinstance(weight.encoding, TransformEncoding)

        def add_packed(
            part: str, source: Tensor, to_codes: Callable[[Tensor], np.ndarray], shape: Sequence[int]
        ) -> ir.Value:
            key = name, part
            if key not in self._packing_cache or self._packing_cache[key][0] is not source:
                memory_cost_weight = self._memory_cost_weight * math.prod(shape) / math.prod(weight.shape)
                codes = to_codes(source).reshape(shape)
                is_pooled = codes.itemsize == 1 and part != "indices"  # Indices have no magnitude to be sorted by.
                packed = ChunkedCodes.from_array(codes) if is_pooled else pack_codes(codes, memory_cost_weight)
                self._packing_cache[key] = source, packed
            if isinstance(packed := self._packing_cache[key][1], ChunkedCodes):
                return builder.add_to_pool(
                    self._get_pool_name(name, part), packed, bytes_per_weight * math.prod(weight.shape)
                )
            return add_unpacking(builder, packed, shape)

        values = DECODERS[type(weight.encoding)](builder, weight.encoding, add_packed)
        if weight.mask is None:
            return values
        # The mask is stored as the gap from each nonzero weight to the next.
        gaps = add_packed("mask", weight.mask, _compute_mask_gaps, [int(weight.mask.sum())])
        return add_scatter(builder, gaps, values, weight.encoding.decode().numpy().dtype, weight.shape)


def add_int32_bias(builder: GraphBuilder, bias: ir.Value, input_scale: float, weight_scales: ir.Value) -> ir.Value:
    """A float bias as the int32 DequantizeLinear that int8 kernels require."""
    scales = builder.add_node("Mul", weight_scales, builder.add_constant(input_scale, np.float32))
    codes = builder.add_cast(builder.add_node("Round", builder.add_node("Div", bias, scales)), _INT32)
    return builder.add_node("DequantizeLinear", codes, scales, axis=0)


def _compute_mask_gaps(mask: Tensor) -> np.ndarray:
    return _to_narrowest_dtype(mask.flatten().nonzero()[:, 0].diff(prepend=torch.zeros(1, dtype=torch.int64)))


def _to_narrowest_dtype(values: Tensor) -> np.ndarray:
    return values.numpy().astype(np.uint8 if values.max() < 256 else np.int32)
