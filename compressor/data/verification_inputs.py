"""Selects the batches on which a file is compared with its model: typical shapes, extreme ones, and beyond."""

from collections.abc import Sequence

import numpy as np
import torch

from onnxpress.compressor.graph.equivalence import TorchFunction, runs_without_nan
from onnxpress.compressor.graph.layers import count_macs
from onnxpress.compressor.graph.model_graph import ModelGraph, get_axis_sizes, resize_inputs
from onnxpress.compressor.graph.size_limits import UNLIMITED, fit_size
from onnxpress.runtime.data.dataset import Dataset

_BATCH_SIZES = (1, 2, 5, 12)  # Several, since a traced graph may work at one size only.
_LARGE_BATCH_SIZE, _MAX_LARGE_BATCH_MACS = 67, 2e10  # Past the usual chunk sizes, where that is cheap.
_MAX_BATCH_MACS = 2.2e11  # A heavier batch is left out, unless it has at most two samples.
_MAX_EXTENDED_SIZE = 512  # An axis is tiled up to this size, beyond which a forward pass gets costly.


def select_verification_batches(
    dataset: Dataset, graph: ModelGraph, models: Sequence[TorchFunction]
) -> list[list[np.ndarray]]:
    """Input batches within the graph's size limits. A size that the data lacks is used only if `models` accept it."""
    macs = count_macs(graph)
    sizes = [size for size in _BATCH_SIZES if size <= 2 or size * macs <= _MAX_BATCH_MACS]
    sizes += [_LARGE_BATCH_SIZE] * (_LARGE_BATCH_SIZE * macs <= _MAX_LARGE_BATCH_MACS)
    is_costly = bool(dataset.shapes) and _LARGE_BATCH_SIZE not in sizes and graph.example_inputs[0].is_floating_point()
    order = np.arange(1) if dataset.lengths is None else dataset.lengths.argsort(kind="stable")
    # A batch is padded to its largest sample.
    samples = (order if is_costly else np.arange(dataset.sample_count))[: max(_BATCH_SIZES)]
    batches = [dataset.read(np.resize(samples, n)).inputs for n in dict.fromkeys(map(graph.limit_batch_size, sizes))]
    if graph.is_per_call:
        batches += [dataset.read(np.array([index])).inputs for index in samples[1 : len(sizes)]]

    size = graph.limit_batch_size(1 if is_costly else 2)
    smallest, largest = (dataset.read(np.full(size, order[index])).inputs for index in (0, -1))
    batches += [smallest, largest] if dataset.shapes else []
    for name in graph.example_sizes if graph.is_per_call else graph.sample_axes:
        base = smallest if is_costly else largest
        low, high = (get_axis_sizes(inputs, graph.dynamic_axes)[name] for inputs in (smallest, base))
        supported = graph.size_limits.get(name, range(1, UNLIMITED))
        longer = min(2 * high + 1, max(_MAX_EXTENDED_SIZE, high + supported.step))
        for size in dict.fromkeys(fit_size(size, supported) for size in (low // 2, high - 1, longer)):
            inputs = resize_inputs(tuple(map(torch.tensor, base)), graph.dynamic_axes, {name: size})
            if all(runs_without_nan(model, inputs) for model in models):
                batches.append(tuple(x.numpy() for x in inputs))
    return [list(batch) for batch in batches]
