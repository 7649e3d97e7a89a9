"""The entropy coder for integer arrays. `docs/file-format.md` specifies its forms; `entropy_decoder` decodes them.

Consecutive codes are grouped into tuples, and a table lists the tuples that occur. A tuple's row in the table is stored
as a prefix symbol and extra bits, whose count the symbol determines: frequent tuples get few. Prefix symbols take one
byte each, or are packed recursively. With no extra bits and a table of all possible tuples, this is plain bit packing.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxpress.compressor.root_finding import bisect_log_scale

_MAX_EXTRA_BITS = 8  # The decoder reads the stream through an 8-bit window.
# The prefix alphabet sizes to try. Below 256, the prefix symbols are packed recursively.
_PREFIX_COUNTS = (256, 64, 32, 16, 6)
# The entropies per tuple to try, which determine the tuple lengths.
_TUPLE_BITS = (2.5, 4, 5, 6, 7, 8, 9, 10, 11, 12.5)
_ENCODED_OPTION_COUNT = (
    3  # The cost of nested prefix symbols is only estimated, so several options are encoded in full.
)
# The measured sizes of the decoder's own nodes.
_TABLE_NODE_BYTES, _EXTRA_BITS_NODE_BYTES, _SPARSE_NODE_BYTES = 270, 480, 130
TYPICAL_DECODER_BYTES = 1200  # Including its constants and a small table.
_MAX_SPARSE_DENSITY = 0.25  # Denser codes are never smaller as gaps and values.
# onnxruntime keeps every intermediate tensor until loading ends. One such byte per code counts as this fraction of the
# codes' size in the file.
_MEMORY_COST_PER_BYTE = 0.012


@dataclass(frozen=True)
class ExtraBits:
    """Each tuple's offset among the table rows of its prefix symbol.

    Attributes:
        unit: Widths are multiples of this many bits.
        widths: For each prefix symbol, its width in units. A symbol covers the next ``2 ** bits`` table rows.
        stream: The concatenated offsets, least significant bit first.
    """

    unit: int
    widths: np.ndarray
    stream: np.ndarray


@dataclass(frozen=True)
class TupleCodes:
    """`count` codes, as rows of a table of tuples of `length` codes.

    Attributes:
        alphabet: The distinct codes, in the array's dtype.
        keys: Each row as an integer whose `length` digits index the alphabet. None if row i has the key i.
    """

    count: int
    length: int
    alphabet: np.ndarray
    keys: np.ndarray | None
    prefix_symbols: PackedCodes
    extra_bits: ExtraBits | None = None


@dataclass(frozen=True)
class RepeatedCode:
    """`count` copies of one code."""

    count: int
    alphabet: np.ndarray


@dataclass(frozen=True)
class SparseCodes:
    """`count` codes, which are zero but for `value_count` values. Each gap is the distance from the previous value."""

    count: int
    dtype: np.dtype
    value_count: int
    gaps: PackedCodes
    values: PackedCodes


PackedCodes = np.ndarray | TupleCodes | RepeatedCode | SparseCodes


@dataclass(frozen=True)
class _PackingOption:
    """One way to pack an array. Costs are file bytes plus the weighted memory that decoding takes."""

    own_cost: float
    prefix_cost: float  # An estimate, if the prefix symbols are packed recursively.
    length: int
    unit: int = 0
    widths: np.ndarray | None = None  # None for plain bit packing.
    is_nested: bool = False


def pack_codes(codes: np.ndarray, memory_cost_weight: float = 1.0) -> PackedCodes:
    """The cheapest packing of int8, uint8 or int32 `codes`, by size including the decoder, and by load-time memory.

    Args:
        memory_cost_weight: The weight of that memory: below 1 in a small model, or if a code covers several weights.
    """
    flat = codes.ravel()
    cost, packed = _find_cheapest_packing(flat, None, memory_cost_weight)
    if not 0 < np.count_nonzero(flat) < _MAX_SPARSE_DENSITY * flat.size:
        return packed
    indices = np.flatnonzero(flat)
    # Zeros are stored as values too wherever a gap would not fit in a byte.
    filler_counts = np.maximum(np.diff(indices, prepend=0) - 1, 0) // 255
    gaps = np.full(len(indices) + filler_counts.sum(), 255, np.uint8)
    gaps[np.cumsum(filler_counts + 1) - 1] = np.diff(indices, prepend=0) - 255 * filler_counts
    (gap_cost, packed_gaps), (value_cost, values) = (
        _find_cheapest_packing(x, None, memory_cost_weight * len(gaps) / flat.size)
        for x in (gaps, flat[gaps.cumsum(dtype=np.int64)])
    )
    is_cheaper = gap_cost + value_cost + _SPARSE_NODE_BYTES < cost
    return SparseCodes(flat.size, flat.dtype, len(gaps), packed_gaps, values) if is_cheaper else packed


def _find_cheapest_packing(
    flat: np.ndarray, memory_cost: float | None, memory_cost_weight: float, option_count: int = _ENCODED_OPTION_COUNT
) -> tuple[float, PackedCodes]:
    if flat.nbytes <= 32:
        return flat.nbytes, flat
    alphabet, digits, counts = _build_alphabet(flat)
    if len(alphabet) == 1:
        return 32, RepeatedCode(flat.size, alphabet)
    bits_per_code = compute_total_entropy(counts) / flat.size
    memory_cost = memory_cost_weight * _MEMORY_COST_PER_BYTE * bits_per_code / 8 if memory_cost is None else memory_cost
    best_of_length: dict[int, _PackingOption] = {}
    for option in sorted(
        _generate_options(digits, counts, memory_cost), key=lambda option: option.own_cost + option.prefix_cost
    ):
        best_of_length.setdefault(option.length, option)

    packings: list[tuple[float, PackedCodes]] = [(flat.nbytes, flat)]
    for option in list(best_of_length.values())[:option_count]:
        packed = _encode_tuples(digits, alphabet, option)
        prefix_cost = option.prefix_cost
        if option.is_nested:
            prefix_cost, prefix_symbols = _find_cheapest_packing(
                np.asarray(packed.prefix_symbols), memory_cost, 0.0, max(option_count - 1, 1)
            )
            packed = replace(packed, prefix_symbols=prefix_symbols)
        packings.append((option.own_cost + prefix_cost + alphabet.nbytes, packed))
    return min(packings, key=lambda packing: packing[0])


def _encode_tuples(digits: np.ndarray, alphabet: np.ndarray, option: _PackingOption) -> TupleCodes:
    keys = _compute_tuple_keys(digits, len(alphabet), option.length)
    if option.widths is None:
        return TupleCodes(len(digits), option.length, alphabet, None, keys.astype(np.uint8))
    distinct, counts = np.unique(keys, return_counts=True)
    bits = option.widths * option.unit
    order = _order_table(counts, bits)
    row_of_key = np.empty(len(order), np.int32)
    row_of_key[order] = np.arange(len(order))
    rows = row_of_key[np.searchsorted(distinct, keys)]
    prefix_symbols = np.repeat(np.arange(len(bits), dtype=np.uint8), 1 << bits)[rows]
    first_rows = np.cumsum(1 << bits) - (1 << bits)
    stream = _write_bit_stream(rows - first_rows[prefix_symbols], bits[prefix_symbols])
    extra_bits = ExtraBits(option.unit, option.widths.astype(np.uint8), stream)
    return TupleCodes(len(digits), option.length, alphabet, distinct[order], prefix_symbols, extra_bits)


def compute_total_entropy(counts: np.ndarray) -> float:
    """The total entropy, in bits, of symbols with these `counts`."""
    counts = counts[counts > 0]
    return float(-(counts * np.log2(counts / counts.sum())).sum())


def _build_alphabet(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct codes, each code's index among them, and their counts."""
    if flat.itemsize > 1:
        return np.unique(flat, return_inverse=True, return_counts=True)
    counts = np.bincount(flat.view(np.uint8), minlength=256)
    present = np.flatnonzero(counts)
    present = present[np.argsort(-counts[present], kind="stable")]  # Small digits for common codes keep keys close.
    digit = np.zeros(256, np.uint8)
    digit[present] = np.arange(len(present))
    return present.astype(np.uint8).view(flat.dtype), digit[flat.view(np.uint8)], counts[present]


def _compute_tuple_keys(digits: np.ndarray, base: int, length: int) -> np.ndarray:
    rows = np.pad(digits, (0, -len(digits) % length)).reshape(-1, length)
    keys: np.ndarray = rows[:, 0].astype(np.int32 if base**length < 2**31 else np.int64)
    for column in rows.T[1:]:
        keys *= base
        keys += column
    return keys


def _generate_options(digits: np.ndarray, counts: np.ndarray, memory_cost: float) -> Iterator[_PackingOption]:
    base = len(counts)
    bits_per_code = compute_total_entropy(counts) / len(digits)
    if base <= 256:
        yield _PackingOption(
            _TABLE_NODE_BYTES,
            len(digits) / _count_digits_per_byte(base) * (1 + 4 * memory_cost),
            _count_digits_per_byte(base),
        )
    if len(digits) * math.log2(base) / 8 < _EXTRA_BITS_NODE_BYTES:
        return
    max_length = min(32, int(62 / math.log2(base)))
    for length in sorted({min(max(round(bits / bits_per_code), 1), max_length) for bits in _TUPLE_BITS}):
        distinct, tuple_counts = np.unique(_compute_tuple_keys(digits, base, length), return_counts=True)
        descending_counts = np.sort(tuple_counts)[::-1]
        covered = np.concatenate([[0], np.cumsum(descending_counts)])
        tuple_count = int(descending_counts.sum())
        slice_bytes = 2 * len(digits) if len(digits) % length else 0
        # Recursion must terminate: there must be fewer prefix symbols than codes, or a smaller alphabet.
        prefix_limits = [
            max_prefixes
            for max_prefixes in _PREFIX_COUNTS
            if length > 1 or max_prefixes == 256 or 2 * max_prefixes <= base
        ]
        for max_prefixes, unit in itertools.product(prefix_limits, (1, 2)):
            widths = _choose_widths(descending_counts, max_prefixes, unit)
            if widths is None:
                continue
            bits, is_nested = widths * unit, max_prefixes < 256
            prefix_frequencies = np.diff(covered[np.minimum(np.cumsum(1 << bits), len(descending_counts))], prepend=0)
            extra_bytes = float(prefix_frequencies @ bits) / 8
            table_bytes = _count_varint_bytes(np.diff(distinct[_order_table(tuple_counts, bits)])) + len(bits)
            memory_bytes = (
                (27 + 3 * is_nested) * tuple_count + (3 + 32 / unit) * extra_bytes + 17 * length * len(distinct)
            )
            own_cost = (
                extra_bytes
                + table_bytes
                + _TABLE_NODE_BYTES
                + _EXTRA_BITS_NODE_BYTES
                + memory_cost * (memory_bytes + slice_bytes)
            )
            yield _PackingOption(
                own_cost,
                _estimate_prefix_cost(prefix_frequencies, memory_cost) if is_nested else tuple_count,
                length,
                unit,
                widths,
                is_nested,
            )


def _count_digits_per_byte(base: int) -> int:
    return max(length for length in range(1, 9) if base**length <= 256)


def _estimate_prefix_cost(counts: np.ndarray, memory_cost: float) -> float:
    """The approximate cost of packing prefix symbols with these `counts`."""
    bit_packed = counts.sum() / _count_digits_per_byte(len(counts)) * (1 + 4 * memory_cost)
    return _TABLE_NODE_BYTES + min(
        bit_packed, 1.035 * compute_total_entropy(counts) / 8 * (1 + 30 * memory_cost) + _EXTRA_BITS_NODE_BYTES
    )


def _choose_widths(descending_counts: np.ndarray, max_prefixes: int, unit: int) -> np.ndarray | None:
    """Extra-bit widths, in units, of at most `max_prefixes` symbols that cover the tuples at minimum bit cost.

    At a given price per symbol, each tuple takes the width that minimizes its bits plus its part of that price. The
    price is bisected for the lowest at which the symbols suffice.
    """
    max_width = _MAX_EXTRA_BITS // unit
    if len(descending_counts) > max_prefixes << _MAX_EXTRA_BITS:
        return None
    negated_counts = -descending_counts
    thresholds = (1 - 2.0**-unit) / unit / 2.0 ** (unit * np.arange(max_width))

    def count_prefixes(prefix_price: float) -> list[int]:
        prefix_counts, covered = [], 0
        for width, end in enumerate(np.searchsorted(negated_counts, -prefix_price * thresholds).tolist()):
            size = 1 << width * unit
            prefix_counts.append(
                max(math.ceil((end - covered) / size - (0.5 if end < len(descending_counts) else 0)), 0)
            )
            covered += prefix_counts[-1] * size
        return [*prefix_counts, max(math.ceil((len(descending_counts) - covered) / (1 << _MAX_EXTRA_BITS)), 0)]

    def is_enough(prefix_price: float) -> bool:
        return sum(count_prefixes(prefix_price)) <= max_prefixes

    price = bisect_log_scale(is_enough, 0.5, 2048.0 * float(descending_counts[0]), step_count=14)
    return np.repeat(np.arange(max_width + 1), count_prefixes(price))


def _order_table(counts: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """The table's rows as indices into the sorted keys: by width and then by key, so that key deltas are small."""
    width_of_key = np.empty(len(counts), np.uint8)
    width_of_key[np.argsort(-counts, kind="stable")] = np.repeat(bits, 1 << bits)[: len(counts)]
    return np.argsort(width_of_key, kind="stable")


def _count_varint_bytes(values: np.ndarray) -> int:
    """The protobuf size of `values`: one byte per seven bits, and ten bytes for a negative value."""
    return int(np.where(values < 0, 10, np.log2(np.maximum(values, 1)) // 7 + 1).sum())


def _write_bit_stream(values: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Concatenate `values` of up to 8 bits, with two bytes of padding for the decoder's last window."""
    ends = np.cumsum(bits)
    starts = ends - bits
    # The values occupy disjoint bits, so a sum is a bitwise OR.
    words = np.bincount(starts >> 3, values << (starts & 7), minlength=ends[-1] // 8 + 2).astype(np.uint16)
    return (words | np.roll(words >> 8, 1)).astype(np.uint8)
