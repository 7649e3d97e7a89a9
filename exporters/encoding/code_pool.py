"""Packs the code arrays of many layers together, so that they share their tables and decoder nodes.

Each array is cut into chunks, and the chunks of all arrays are sorted into classes by their mean magnitude. Each class
is packed with a table that suits its distribution.

onnxruntime copies every input of a node that it folds, and frees the results only between stages. So streams, and the
groups of arrays that gather their chunks from one tensor, have a bounded size.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.exporters.encoding.entropy_decoder import add_truncation, add_unpacking
from onnxpress.exporters.encoding.entropy_encoder import compute_total_entropy, pack_codes
from onnxpress.exporters.encoding.folding_stages import FoldingJob, delay_jobs
from onnxpress.exporters.encoding.graph_builder import GraphBuilder

_CHUNK_LENGTH = 128
# A chunk's level is the logarithm of its mean magnitude. A class is a range of levels.
_LEVELS_PER_OCTAVE, _LEVEL_COUNT = 2, 31
_CLASS_BYTES = 1200  # The typical size of a stream's nodes.
_ARRAY_BYTES = 60  # The typical size of the nodes that take one array from the pool.
_PACKING_OVERHEAD = 1.06  # Relative to the entropy, tables included. A larger pool takes less.
_MAX_STREAM_CHUNKS = _MAX_GROUP_CHUNKS = 2**15
# A long stream is padded to a multiple of this many chunks. Most tuple lengths then divide it, which saves two copies.
_CHUNK_MULTIPLE, _MIN_PADDED_CHUNKS = 15, 2**12
_MEMORY_PER_PACKED_BYTE = 35  # Of a stream's intermediates, roughly.
_MIN_DELAYED_BYTES = 4096  # Of a constant. Smaller ones decode to little.
_MIN_TRANSPOSITION_GAIN = 0.002  # A smaller fraction of the bytes does not justify another copy at load time.


@dataclass(frozen=True)
class ChunkedCodes:
    """An array of one-byte codes, in the order in which it is stored.

    Attributes:
        axes: The permutation of the array's axes that gives that order.
        chunks: (chunks, chunk length), padded with zeros.
        levels: Each chunk's level.
        histograms: (levels, 256): the count of each byte value in the chunks of each level.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    chunks: np.ndarray
    levels: np.ndarray
    histograms: np.ndarray

    @classmethod
    def from_array(cls, codes: np.ndarray) -> ChunkedCodes:
        """By rows or by columns, whichever packs best. onnxruntime transposes fast only if one axis moves."""
        by_rows = cls._from_order(codes, tuple(range(codes.ndim)))
        end = max((axis + 1 for axis, size in enumerate(codes.shape) if size > 1), default=0)
        if end < 2 or len(codes) == 1:
            return by_rows
        by_columns = cls._from_order(codes, (*range(1, end), 0, *range(end, codes.ndim)))
        is_smaller = by_columns.estimated_bytes < (1 - _MIN_TRANSPOSITION_GAIN) * by_rows.estimated_bytes
        return by_columns if is_smaller else by_rows

    @classmethod
    def _from_order(cls, codes: np.ndarray, axes: tuple[int, ...]) -> ChunkedCodes:
        chunks = np.pad(codes.transpose(axes).ravel(), (0, -codes.size % _CHUNK_LENGTH)).reshape(-1, _CHUNK_LENGTH)
        sums = np.abs(chunks).view(np.uint8).sum(1, dtype=np.int32)
        levels = (_LEVELS_PER_OCTAVE * np.log2(sums + 1)).astype(np.uint8)
        histograms = np.zeros((_LEVEL_COUNT, 256), np.int64)
        for level in np.unique(levels):
            histograms[level] = np.bincount(chunks[levels == level].view(np.uint8).ravel(), minlength=256)
        return cls(codes.shape, axes, chunks, levels, histograms)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def estimated_bytes(self) -> int:
        """What the array adds to a large pool, whose classes are about an octave wide."""
        by_octave = np.add.reduceat(self.histograms, np.arange(0, _LEVEL_COUNT, _LEVELS_PER_OCTAVE))
        octaves = (self.levels // _LEVELS_PER_OCTAVE).astype(np.int64)
        transitions = np.bincount(octaves[:-1] * len(by_octave) + octaves[1:], minlength=len(by_octave) ** 2)
        entropy = _count_entropy_bytes(by_octave) + _count_entropy_bytes(transitions.reshape(len(by_octave), -1))
        return min(round(_PACKING_OVERHEAD * entropy), self.size) + _ARRAY_BYTES


@dataclass(frozen=True)
class _PooledArray:
    codes: ChunkedCodes
    placeholder: ir.Value
    consumer_bytes: int


class PoolingBuilder(GraphBuilder):
    """A builder whose pooled arrays are placeholders until `add_pools` is called."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: dict[str, list[_PooledArray]] = defaultdict(list)

    def add_to_pool(self, pool_name: str, codes: ChunkedCodes, consumer_bytes: int = 0) -> ir.Value:
        """The arrays of one `pool_name` must have one dtype, and should have distributions of one family.

        Args:
            consumer_bytes: The size of the tensors that will be folded from the result.
        """
        self._pools[pool_name].append(_PooledArray(codes, placeholder := ir.Value(name="xx"), consumer_bytes))
        return placeholder

    def add_pools(self, memory_cost_weight: float) -> None:
        """Pack the pooled arrays, and replace the placeholders. See `pack_codes` for `memory_cost_weight`."""
        writer = _PoolWriter(self, memory_cost_weight)
        for pool in self._pools.values():
            for array, value in zip(pool, writer.add_pool(pool), strict=True):
                array.placeholder.replace_all_uses_with(value)
        delay_jobs(self, writer.jobs)
        self._pools.clear()

    def count_bytes(self, name_length: int) -> int:
        """With an estimate for the arrays that are not packed yet."""
        pending = sum(array.codes.estimated_bytes for pool in self._pools.values() for array in pool)
        return super().count_bytes(name_length) + pending


class _PoolWriter:
    """Adds pools to a builder, and lists their `jobs` in dependency order."""

    def __init__(self, builder: GraphBuilder, memory_cost_weight: float) -> None:
        self._builder, self._memory_cost_weight = builder, memory_cost_weight
        self.jobs: list[FoldingJob] = []

    def add_pool(self, arrays: Sequence[_PooledArray]) -> list[ir.Value]:
        """Add the packed codes of `arrays`, and return each one's decoded value."""
        builder, codes = self._builder, [array.codes for array in arrays]
        class_of_level = _assign_classes(np.sum([x.histograms for x in codes], 0))
        if not class_of_level.any() and sum(len(x.chunks) for x in codes) <= _MAX_STREAM_CHUNKS:
            stream = self._add_stream(np.concatenate([x.chunks.ravel()[: x.size] for x in codes]))
            slices = zip(_add_slices(builder, stream, [x.size for x in codes]), codes, strict=True)
            return [_add_layout(builder, value, x.size, x) if len(x.shape) > 1 else value for value, x in slices]

        classes = class_of_level[np.concatenate([x.levels for x in codes])]
        class_sizes = np.bincount(classes)
        padding = np.where(class_sizes >= _MIN_PADDED_CHUNKS, -class_sizes % _CHUNK_MULTIPLE, 0)
        classes = np.concatenate([classes, np.arange(len(padding), dtype=np.uint8).repeat(padding)])
        chunks = np.concatenate(
            [*(x.chunks for x in codes), np.zeros_like(codes[0].chunks, shape=(padding.sum(), _CHUNK_LENGTH))]
        )
        groups = _group_arrays(arrays)
        group_sizes = [sum(len(array.codes.chunks) for array in group) for group in groups]
        group_sizes[-1] += int(padding.sum())
        group_classes = _add_slices(builder, self._add_stream(classes), group_sizes)
        group_pieces = self._add_pieces(chunks, classes, group_sizes)
        return [
            value
            for group, pieces, chunk_classes in zip(groups, group_pieces, group_classes, strict=True)
            for value in self._add_group(group, pieces, chunk_classes)
        ]

    def _add_stream(self, codes: np.ndarray) -> ir.Value:
        builder, first_index = self._builder, len(self._builder.initializers)
        decoded = add_unpacking(builder, pack_codes(codes, self._memory_cost_weight), codes.shape)
        sizes = {x: x.const_value.nbytes for x in builder.initializers[first_index:] if x.const_value}
        inputs = [x for x, size in sizes.items() if size >= _MIN_DELAYED_BYTES]
        self.jobs.append(FoldingJob(_MEMORY_PER_PACKED_BYTE * sum(sizes.values()) + 3 * codes.size, inputs))
        return decoded

    def _add_pieces(
        self, chunks: np.ndarray, classes: np.ndarray, group_sizes: Sequence[int]
    ) -> list[dict[ir.Value, int]]:
        """For each group, the slices of the streams that hold its chunks, by class, with their chunk counts."""
        group_of_chunk = np.arange(len(group_sizes)).repeat(group_sizes)
        group_pieces: list[dict[ir.Value, int]] = [{} for _ in group_sizes]
        for chunk_class in np.unique(classes):
            members = np.flatnonzero(classes == chunk_class)
            stream_count = math.ceil(len(members) / _MAX_STREAM_CHUNKS)
            stream_size = _CHUNK_MULTIPLE * math.ceil(len(members) / stream_count / _CHUNK_MULTIPLE)
            for indices in np.split(members, range(stream_size, len(members), stream_size)):
                groups, counts = np.unique_counts(group_of_chunk[indices])
                pieces = _add_slices(self._builder, self._add_stream(chunks[indices]), counts.tolist())
                for group, piece, count in zip(groups, pieces, counts, strict=True):
                    group_pieces[group][piece] = int(count)
        return group_pieces

    def _add_group(
        self, arrays: Sequence[_PooledArray], pieces: dict[ir.Value, int], classes: ir.Value
    ) -> list[ir.Value]:
        builder, chunk_count = self._builder, sum(pieces.values())
        chunks = builder.add_node("Concat", *pieces, axis=0)
        lengths = [len(array.codes.chunks) for array in arrays]
        lengths += filter(None, [chunk_count - sum(lengths)])  # The padding.
        positions = _add_slices(builder, _add_sorted_positions(builder, classes, chunk_count), lengths)
        cost = sum(4 * array.codes.size + array.consumer_bytes for array in arrays)
        self.jobs.append(FoldingJob(cost, [min(pieces, key=pieces.__getitem__)]))
        return [
            _add_layout(builder, builder.add_node("Gather", chunks, indices), array.codes.chunks.size, array.codes)
            for array, indices in zip(arrays, positions, strict=False)
        ]


def _group_arrays(arrays: Sequence[_PooledArray]) -> list[list[_PooledArray]]:
    """Runs of consecutive arrays within `_MAX_GROUP_CHUNKS`. A larger array is a group of its own."""
    groups: list[list[_PooledArray]] = []
    chunk_count = math.inf
    for array in arrays:
        if (chunk_count := chunk_count + len(array.codes.chunks)) > _MAX_GROUP_CHUNKS:
            groups.append([])
            chunk_count = len(array.codes.chunks)
        groups[-1].append(array)
    return groups


def _assign_classes(histograms: np.ndarray) -> np.ndarray:
    """Each level's class: the partition into ranges of minimum size in bytes, by dynamic programming."""
    totals = np.cumsum([np.zeros(256), *histograms], 0)
    costs, starts = [0.0], [0]
    for end in range(1, len(totals)):
        options = []
        for start in range(end):
            counts = totals[end] - totals[start]
            # Runs of one class make its index cost about half of its entropy.
            count = max(counts.sum(), 1) / _CHUNK_LENGTH
            index_bytes = count * math.log(totals[-1].sum() / _CHUNK_LENGTH / count, 256) / 2
            options.append(costs[start] + _count_entropy_bytes(counts[None]) + index_bytes + _CLASS_BYTES)
        starts.append(int(np.argmin(options)))
        costs.append(min(options))
    is_first_level, start = np.zeros(len(histograms), np.uint8), len(histograms)
    while start := starts[start]:
        is_first_level[start] = 1
    return is_first_level.cumsum(dtype=np.uint8)


def _count_entropy_bytes(histograms: np.ndarray) -> float:
    """The total entropy of symbols, if each row of `histograms` has a code of its own."""
    return sum(map(compute_total_entropy, histograms)) / 8


def _add_sorted_positions(builder: GraphBuilder, classes: ir.Value, count: int) -> ir.Value:
    """Each element's index after a stable sort, which TopK is."""
    keys = builder.add_cast(classes, ir.DataType.FLOAT)
    _, order = builder.add_multi_output_node("TopK", 2, keys, builder.add_int64([count]), largest=0)
    indices = builder.add_node("Range", builder.add_int64(0), builder.add_int64(count), builder.add_int64(1))
    return builder.add_node("ScatterElements", indices, order, indices)


def _add_slices(builder: GraphBuilder, values: ir.Value, lengths: Sequence[int]) -> Sequence[ir.Value]:
    if len(lengths) == 1:
        return [values]
    return builder.add_multi_output_node("Split", len(lengths), values, builder.add_varints(np.array(lengths)))


def _add_layout(builder: GraphBuilder, values: ir.Value, count: int, array: ChunkedCodes) -> ir.Value:
    """`array` in its own shape, from `count` values in its stored order."""
    values = add_truncation(builder, values, count, [array.shape[axis] for axis in array.axes])
    if list(array.axes) == sorted(array.axes):
        return values
    return builder.add_node("Transpose", values, perm=np.argsort(array.axes).tolist())
