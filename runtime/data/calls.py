"""Converts between datasets whose samples are rows of a batch and those whose samples are whole calls.

Calls suit any signature: a state with its batch on another axis, a scalar, a list of images. Rows are faster, since
they can be batched.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnxpress.runtime.data.dataset import Batch, Dataset, make_array_dataset, make_batch_dataset

ArrayFunction = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


def make_sliced_dataset(names: tuple[str | None, ...], data: Batch, batch_axes: Sequence[int | None]) -> Dataset:
    """A dataset over in-memory arrays, along their declared `batch_axes`.

    Any other array is sliced along its first axis if that has the sample count, and is otherwise part of every call.
    """
    declared = {x.shape[axis] for x, axis in zip(data.inputs, batch_axes, strict=True) if axis is not None}
    if len(declared) > 1:
        raise ValueError(f"the batch axes of the data's arrays differ in size: {sorted(declared)}")
    if not declared and all(x.ndim for x in data.inputs):
        return make_array_dataset(names, data)
    count = next(iter(declared), None) or next((len(x) for x in data.inputs if x.ndim), 1)
    axes = [
        0 if axis is None and x.shape[:1] == (count,) else axis for x, axis in zip(data.inputs, batch_axes, strict=True)
    ]
    if set(axes) == {0}:
        return make_array_dataset(names, data)
    calls = tuple(
        np.broadcast_to(x, (count, *x.shape)) if axis is None else np.expand_dims(np.moveaxis(x, axis, 0), axis + 1)
        for x, axis in zip(data.inputs, axes, strict=True)
    )
    labels = None if data.labels is None else data.labels[:, None]
    return replace(make_array_dataset(names, Batch(calls, labels)), is_per_call=True)


def convert_to_calls(dataset: Dataset) -> Dataset:
    """Each row as a call with a batch of one."""
    if dataset.is_per_call:
        return dataset

    def read(indices: np.ndarray) -> Batch:
        inputs, labels = dataset.read(indices)
        return Batch(tuple(x[:, None] for x in inputs), None if labels is None else labels[:, None])

    shapes = dataset.shapes and tuple(np.insert(sizes, 0, 1, 1) for sizes in dataset.shapes)
    return replace(dataset, read=read, shapes=shapes, is_per_call=True)


def convert_to_rows(calls: Dataset) -> Dataset:
    """The rows of every call."""
    batches = []
    for index in range(calls.sample_count):
        inputs, labels = calls.read(np.array([index]))
        batches.append(Batch(tuple(x[0] for x in inputs), None if labels is None else np.atleast_1d(labels[0])))
    return replace(make_batch_dataset(calls.input_names, batches), notes=calls.notes)


def has_independent_rows(calls: Dataset, run: ArrayFunction) -> bool:
    """Whether the first axis of every input and output is a batch. `run` raises `ValueError` if it rejects inputs."""
    inputs = [x[0, ...] for x in calls.read_typical_batch().inputs]
    if len({x.shape[:1] for x in inputs}) > 1 or not inputs[0].ndim:
        return False
    if calls.shapes and any((sizes[:, 0] != calls.shapes[0][:, 0]).any() for sizes in calls.shapes):
        return False
    try:
        alone = run([x[:1] for x in inputs])
        together = run([np.concatenate([x[:1], np.flip(x[-1:])]) for x in inputs])
    except ValueError:
        return False
    return len(alone) == len(together) and all(
        y.shape[:1] == (1,) and z.shape == (2, *y.shape[1:]) and np.allclose(y, z[:1], 0, 1e-3 * np.abs(y * 1.0).max())
        for y, z in zip(alone, together, strict=True)
    )
