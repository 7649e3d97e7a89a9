"""Datasets from Python objects: tensors, PyTorch datasets and data loaders; and datasets of tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils._pytree import tree_map_only

from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.runtime.data.dataset import (
    Batch,
    Dataset,
    concatenate_batches,
    make_batch_dataset,
    split_labels,
    tabulate_shapes,
)
from onnxpress.runtime.messages import summarize_error

_PROBED_ITEM_COUNT = 64  # If these have one shape, all items are taken to.
MAX_STREAMED_BYTES = 4 * 10**9  # A stream is buffered in memory, and may be endless.
NamedBatch = tuple[tuple[str | None, ...], Batch]


def open_object(
    data: Any,
    input_names: Sequence[str],
    required_count: int,
    slice_arrays: Callable[[tuple[str | None, ...], Batch], Dataset],
) -> Dataset:
    """Open `data` for a model with arguments `input_names`. In a tuple, labels follow `required_count` inputs."""

    def split_batch(batch: Any) -> NamedBatch:
        if isinstance(batch, Mapping):
            arrays = {name: x for key, value in batch.items() for name, x in _flatten_arrays(value, str(key))}
            return split_labels(arrays, input_names)
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
        if isinstance(parts[0], Mapping) and (len(parts) <= 2 or parts[0].keys() & {*input_names}):
            (names, inputs), rest = split_batch(parts[0]), parts[1:]
        elif (
            isinstance(parts[0], tuple | list)
            and len(parts) <= 2
            and len(parts[0]) <= (len(parameter_names) or math.inf)
        ):
            (names, inputs), rest = split_positional(parts[0]), parts[1:]
        else:
            count = min(required_count, len(parameter_names) or required_count)
            (names, inputs), rest = split_positional(parts[:count]), parts[count:]
        return names, Batch(inputs.inputs, _to_numpy(rest[0]) if rest and _is_array(rest[0]) else inputs.labels)

    def split_positional(parts: Sequence[Any]) -> NamedBatch:
        if all(map(_is_array, parts)):
            return (None,) * len(parts), Batch(tuple(map(_to_numpy, parts)))
        arrays = dict(
            x for name, part in zip(parameter_names, parts, strict=False) for x in _flatten_arrays(part, name)
        )
        if not arrays:
            raise ValueError(f"the data's inputs must be tensors, not {', '.join(type(x).__name__ for x in parts)}")
        return tuple(arrays), Batch(tuple(arrays.values()))

    parameter_names = list(dict.fromkeys(name.partition(".")[0] for name in input_names))
    if _is_array(data) or isinstance(data, Mapping | tuple):
        return slice_arrays(*split_batch(data))
    if isinstance(data, torch_data.DataLoader):
        covers_dataset = type(data.sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
        if covers_dataset and data.batch_size:
            return _open_indexed(data.dataset, data.collate_fn, split_batch)
        return _read_stream(map(split_batch, data))
    if not isinstance(data, torch_data.IterableDataset) and hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return _open_indexed(data, torch_data.default_collate, split_batch)
    if isinstance(data, torch_data.IterableDataset):
        return _read_stream(split_batch(torch_data.default_collate([item])) for item in data)
    if isinstance(data, Iterable):
        return _read_stream(map(split_batch, data))
    raise ValueError(f"cannot use a {type(data).__name__} as data; give tensors, a Dataset or a DataLoader")


def find_constants(data: Any, parameter_names: Sequence[str], required_count: int) -> dict[str, object]:
    """The arguments in a dict or tuple of data that are plain Python values."""
    if isinstance(data, tuple):
        data = dict(zip(parameter_names[:required_count], data, strict=False))
    arguments = data.items() if isinstance(data, Mapping) else ()
    return {name: x for name, x in arguments if name in parameter_names and isinstance(x, int | float | str | None)}


def make_tensor_dataset(inputs: Sequence[Tensor], labels: Tensor | tuple[Tensor, ...] | None = None) -> Dataset:
    """A dataset over the first axis of in-memory tensors, whose batches are tensors on the same device."""

    def read(indices: np.ndarray) -> Batch:
        rows = torch.from_numpy(indices)

        def select_rows(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, rows.to(tensor.device))

        return Batch(tuple(map(select_rows, inputs)), tree_map_only(Tensor, select_rows, labels))

    return Dataset(len(inputs[0]), read)


def convert_inputs_to_tensors(dataset: Dataset) -> Dataset:
    """The dataset with tensors as inputs and no labels, as calibration and distillation read it."""
    return replace(dataset, read=lambda indices: Batch(tuple(map(torch.tensor, dataset.read(indices).inputs))))


def _open_indexed(dataset: Any, collate: Callable[[list[Any]], Any], split: Callable[[Any], NamedBatch]) -> Dataset:
    """Fetch items on demand, so that `dataset` may have any size."""
    if not (count := len(dataset)):
        raise ValueError("the data holds no samples")

    def read(indices: Iterable[int]) -> NamedBatch:
        try:
            return split(collate([dataset[int(index)] for index in indices]))
        except Exception as error:  # The user's code can raise anything.
            raise ValueError(f"cannot read a batch from the dataset: {summarize_error(error)}") from error

    def read_shapes(indices: Iterable[int]) -> tuple[np.ndarray, ...] | None:
        return tabulate_shapes([[x.shape[1:] for x in read([index])[1].inputs] for index in indices])

    def read_padded(indices: np.ndarray) -> Batch:
        is_default = collate is torch_data.default_collate
        return concatenate_batches([read([index])[1] for index in indices]) if is_default else read(indices)[1]

    names = read([0])[0]
    with fork_seeded_rng(0):
        probed = np.random.default_rng(0).permutation(count)[:_PROBED_ITEM_COUNT]
        shapes = read_shapes(probed) and read_shapes(range(count))
    return Dataset(count, read_padded if shapes else lambda indices: read(indices)[1], names, shapes)


def _read_stream(batches: Iterable[NamedBatch]) -> Dataset:
    """Read a sequential source once, into memory."""
    buffered, byte_count = [], 0
    for named_batch in batches:
        buffered.append(named_batch)
        byte_count += sum(array.nbytes for array in named_batch[1].inputs)
        if byte_count > MAX_STREAMED_BYTES:
            raise ValueError(f"the data streams more than {MAX_STREAMED_BYTES:,} bytes; give a Dataset or a part of it")
    if not buffered:
        raise ValueError("the data holds no samples")
    return make_batch_dataset(buffered[0][0], [batch for _, batch in buffered])


def _flatten_arrays(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each array in nested lists and dicts, named by its dotted path."""
    if _is_array(value):
        yield name, _to_numpy(value)
    elif isinstance(value, Mapping | tuple | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_arrays(child, f"{name}.{key}")


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _to_numpy(value: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
