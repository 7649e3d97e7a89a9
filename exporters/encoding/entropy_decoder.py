"""Decoders for packed codes, in standard ONNX operators that onnxruntime constant-folds at load time.

Every shape is static, since a node of unknown shape is not folded. Only indices are wider than a byte, since every
intermediate tensor stays in memory until loading ends.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.exporters.encoding.entropy_encoder import ExtraBits, PackedCodes, RepeatedCode, SparseCodes, TupleCodes
from onnxpress.exporters.encoding.graph_builder import GraphBuilder

_INT32 = ir.DataType.INT32
_MIN_LOOKUP_BYTES = 2**14  # From this stream length, a table of the windows of every pair of bytes is faster.


def add_unpacking(builder: GraphBuilder, packed: PackedCodes, shape: Sequence[int]) -> ir.Value:
    """Add the nodes that decode `packed`, in `shape` and in the codes' own dtype."""
    if isinstance(packed, np.ndarray):
        return builder.add_constant(packed.reshape(shape))
    if isinstance(packed, RepeatedCode):
        return builder.add_node("Expand", builder.add_constant(packed.alphabet), builder.add_int64(shape))
    if isinstance(packed, SparseCodes):
        gaps, values = (add_unpacking(builder, x, [packed.value_count]) for x in (packed.gaps, packed.values))
        return add_scatter(builder, gaps, values, packed.dtype, shape)
    tuple_count = math.ceil(packed.count / packed.length)
    rows = builder.add_cast(add_unpacking(builder, packed.prefix_symbols, [tuple_count]), _INT32)
    if packed.extra_bits:
        rows = _add_row_indices(builder, rows, packed.extra_bits)
    return add_truncation(
        builder, builder.add_node("Gather", _add_table(builder, packed), rows), tuple_count * packed.length, shape
    )


def add_scatter(
    builder: GraphBuilder, gaps: ir.Value, values: ir.Value, dtype: np.dtype, shape: Sequence[int]
) -> ir.Value:
    """Zeros of `shape`, but for `values` at the flat indices that are `gaps` apart."""
    zeros = builder.add_node("Expand", builder.add_constant(0, dtype), builder.add_int64([math.prod(shape)]))
    indices = builder.add_node("CumSum", builder.add_cast(gaps, _INT32), builder.add_int64(0))
    scattered = builder.add_node("ScatterElements", zeros, indices, values)
    return builder.add_node("Reshape", scattered, builder.add_int64(shape))


def add_truncation(builder: GraphBuilder, values: ir.Value, count: int, shape: Sequence[int]) -> ir.Value:
    """Reshape the leading elements of `values`, which has `count`, to `shape`."""
    if count > math.prod(shape):
        flat = builder.add_node("Reshape", values, builder.add_int64([-1]))
        values = builder.add_node("Slice", flat, builder.add_int64([0]), builder.add_int64([math.prod(shape)]))
    return builder.add_node("Reshape", values, builder.add_int64(shape))


def _add_table(builder: GraphBuilder, packed: TupleCodes) -> ir.Value:
    """The (rows, length) table of codes, from the digits of each row's key."""
    base = len(packed.alphabet)
    if packed.keys is None:
        keys = builder.add_node(
            "Range", builder.add_int64(0), builder.add_int64(base**packed.length), builder.add_int64(1)
        )
        keys = builder.add_node("Reshape", keys, builder.add_int64([-1, 1]))
    else:
        differences = np.diff(packed.keys.astype(np.int64), prepend=0)
        keys = builder.add_node("CumSum", builder.add_varints(differences[:, None]), builder.add_int64(0))
    powers = builder.add_int64([base**exponent for exponent in reversed(range(packed.length))])
    digits = builder.add_node("Mod", builder.add_node("Div", keys, powers), builder.add_int64(base))
    return builder.add_node("Gather", builder.add_constant(packed.alphabet), digits)


def _add_row_indices(builder: GraphBuilder, prefix_symbols: ir.Value, extra_bits: ExtraBits) -> ir.Value:
    """Each tuple's table row: the first row of its prefix symbol, plus its extra bits."""

    def look_up(table: ir.Value, index: ir.Value) -> ir.Value:
        return builder.add_node("GatherElements", table, index)

    def add_exclusive_sum(lengths: ir.Value) -> ir.Value:
        return builder.add_node("CumSum", lengths, builder.add_int64(0), exclusive=1)

    widths = builder.add_cast(builder.add_constant(extra_bits.widths), _INT32)
    sizes = 1 << np.arange(0, 9, extra_bits.unit)
    first_rows = add_exclusive_sum(look_up(builder.add_constant(sizes, np.int32), widths))
    masks = look_up(builder.add_constant(sizes - 1, np.uint8), widths)
    windows = look_up(_add_bit_windows(builder, extra_bits), add_exclusive_sum(look_up(widths, prefix_symbols)))
    offsets = builder.add_node("BitwiseAnd", windows, look_up(masks, prefix_symbols))
    return builder.add_node("Add", look_up(first_rows, prefix_symbols), builder.add_cast(offsets, _INT32))


def _add_bit_windows(builder: GraphBuilder, extra_bits: ExtraBits) -> ir.Value:
    """The eight bits that start at each unit of the stream."""
    is_looked_up = len(extra_bits.stream) >= _MIN_LOOKUP_BYTES
    stream = builder.add_constant(extra_bits.stream if is_looked_up else extra_bits.stream[:, None])
    low = builder.add_node("Slice", stream, builder.add_int64([0]), builder.add_int64([-1]))
    high = builder.add_node("Slice", stream, builder.add_int64([1]), builder.add_int64([len(extra_bits.stream)]))
    if is_looked_up:
        shifted = builder.add_node("Mul", builder.add_cast(high, _INT32), builder.add_constant(256, np.int32))
        pairs = builder.add_node("Add", shifted, builder.add_cast(low, _INT32))
        windows = builder.add_node("Gather", builder.add_shared(_add_window_table, extra_bits.unit), pairs)
    else:
        windows = _add_shifts(builder, low, high, extra_bits.unit)
    return builder.add_node("Reshape", windows, builder.add_int64([-1]))


def _add_window_table(builder: GraphBuilder, unit: int) -> ir.Value:
    """(65536, 8 / unit): the windows of the two bytes ``256 * high + low``."""
    values = builder.add_node("Range", builder.add_int64(0), builder.add_int64(256), builder.add_int64(1))
    values = builder.add_cast(values, ir.DataType.UINT8)
    low, high = (builder.add_node("Reshape", values, builder.add_int64(x)) for x in ([-1, 1], [-1, 1, 1]))
    return builder.add_node("Reshape", _add_shifts(builder, low, high, unit), builder.add_int64([2**16, -1]))


def _add_shifts(builder: GraphBuilder, low: ir.Value, high: ir.Value, unit: int) -> ir.Value:
    """Along the last axis, the windows that start at each unit of the byte `low` and continue in `high`."""

    def shift(value: ir.Value, bits: np.ndarray | int, direction: str) -> ir.Value:
        return builder.add_node("BitShift", value, builder.add_constant(bits, np.uint8), direction=direction)

    bit_offsets = np.arange(0, 8, unit)
    # Two shifts to the left, because a shift by all eight bits is undefined on some processors.
    return builder.add_node(
        "BitwiseOr", shift(low, bit_offsets, "RIGHT"), shift(shift(high, 1, "LEFT"), 7 - bit_offsets, "LEFT")
    )
