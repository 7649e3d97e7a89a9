"""Splits a dataset into the batches that a graph runs fastest on."""

from collections.abc import Iterator

import numpy as np

from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, count_length
from onnxpress.runtime.data.dataset import Dataset, split_indices

_MAX_BATCH_ELEMENTS = 4e6  # Of the largest activation, which then stays near the CPU cache.


def split_batches(dataset: Dataset, graph: ModelGraph, max_batch_size: int = 256) -> list[np.ndarray]:
    """The sample indices of each batch, in order. Only consecutive samples of one shape share one."""
    indices = np.arange(dataset.sample_count)
    if not graph.has_dynamic_batch:
        batch_size = len(graph.example_inputs[0])
        return [batch for batch in split_indices(indices, batch_size) if len(batch) == batch_size]
    largest_activation = max(map(graph.count_elements, graph.shapes), default=1.0)
    batches = []
    for group in filter(len, np.split(indices, np.flatnonzero(np.diff(dataset.shape_ids)) + 1)):
        length_ratio = (
            1.0 if dataset.lengths is None else dataset.lengths[group[0]] / count_length(graph.example_inputs)
        )
        batch_size = int(_MAX_BATCH_ELEMENTS / max(largest_activation * length_ratio, 1.0))
        batches += split_indices(group, graph.limit_batch_size(max(1, min(max_batch_size, batch_size))))
    return batches


def has_uniform_batches(dataset: Dataset, graph: ModelGraph) -> bool:
    """Whether any samples can share a batch, and each has one row of every output."""
    has_rows = all(axes[:1] == ("batch",) and "data" not in axes for axes in graph.output_axes)
    return has_rows and not (dataset.shapes or dataset.is_per_call)


def iterate_inputs(dataset: Dataset, graph: ModelGraph) -> Iterator[Inputs]:
    """The inputs of each of `split_batches`."""
    return (dataset.read(indices).inputs for indices in split_batches(dataset, graph))
