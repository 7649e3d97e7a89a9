"""Finds the dynamic axes of a model's inputs, and the inputs that are a recurrent state."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from onnxpress.compressor.graph.equivalence import are_outputs_close, try_call
from onnxpress.compressor.graph.flat_model import FlatModel
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.tensor_spec import BATCH, DynamicAxes

_STATE_NAME = re.compile(r"state|hidden|cell|cache|memory|^[hc](_?\d*|_?in|x)$", re.IGNORECASE)
_MAX_BATCH_GUESSES = 8


def resolve_dynamic_axes(
    model: FlatModel, dataset: Dataset, example_inputs: Inputs, declared: Mapping[str, Mapping[int, str]]
) -> DynamicAxes:
    """The `declared` axes, the batch axis, and every axis whose size varies in `dataset`."""
    offset = int(dataset.is_per_call)
    if unknown := [name for name in declared if name not in model.input_names]:
        raise ValueError(f"--dynamic-axes names {unknown[0]}, but the inputs are {', '.join(model.input_names)}")
    axes: list[dict[int, str]] = []
    for input_name, x in zip(model.input_names, example_inputs, strict=True):
        rank = x.ndim - offset
        if invalid := [axis for axis in declared.get(input_name, {}) if not -rank <= axis < rank]:
            raise ValueError(f"--dynamic-axes names axis {invalid[0]} of {input_name}, which has {rank} axes")
        axes.append({axis % rank + offset: name for axis, name in declared.get(input_name, {}).items()})
    sizes = [
        np.insert(dataset.shapes[index] if dataset.shapes else np.array([x.shape[1:]], int), 0, 1, 1)
        for index, x in enumerate(example_inputs)
    ]
    if not dataset.is_per_call:
        axes = [named | {0: BATCH} for named in axes]
    elif not any(BATCH in named.values() for named in axes):
        guesses = itertools.islice(_generate_batch_guesses(sizes, axes), _MAX_BATCH_GUESSES)
        batch_axes = next((guess for guess in guesses if _is_batch(model, example_inputs, guess)), {})
        axes = [named | ({batch_axes[i]: BATCH} if i in batch_axes else {}) for i, named in enumerate(axes)]
    _name_varying_axes(axes, sizes, example_inputs)
    return tuple(dict(sorted(named.items())) for named in axes)


def _name_varying_axes(axes: Sequence[dict[int, str]], sizes: Sequence[np.ndarray], example_inputs: Inputs) -> None:
    """Add to `axes`. Those whose sizes are equal in every sample share a name, but for an image's two sides."""
    sizes_by_name: dict[str, np.ndarray] = {}
    for named, table in zip(axes, sizes, strict=True):
        for axis, name in named.items():
            if not np.array_equal(sizes_by_name.setdefault(name, table[:, axis]), table[:, axis]):
                raise ValueError(f"the axes that --dynamic-axes names {name} differ in size in the data")
    for named, table, x in zip(axes, sizes, example_inputs, strict=True):
        varying = [axis for axis in np.flatnonzero(np.ptp(table, 0)).tolist() if axis not in named]
        is_image = x.ndim >= 4 and x.is_floating_point()
        for axis in varying:
            side = {x.ndim - 2: "height", x.ndim - 1: "width"}.get(axis) if is_image else None
            equal = [name for name, column in sizes_by_name.items() if np.array_equal(column, table[:, axis])]
            equal = [name for name in equal if not (side and name in named.values())]
            stem = side or ("length" if x.is_floating_point() else "sequence")
            unused = (name for name in (stem, *(f"{stem}_{n}" for n in range(2, 99))) if name not in sizes_by_name)
            named[axis] = equal[0] if equal else next(unused)
            sizes_by_name[named[axis]] = table[:, axis]


def _generate_batch_guesses(sizes: Sequence[np.ndarray], axes: Sequence[Mapping[int, str]]) -> Iterator[dict[int, int]]:
    """Batch axes by input index. The first input's is its first or second axis, and the others' have the same sizes."""
    for first_axis in (axis for axis in range(1, min(3, sizes[0].shape[1])) if axis not in axes[0]):
        options = {
            index: [
                n for n in range(1, table.shape[1]) if n not in named and (table[:, n] == sizes[0][:, first_axis]).all()
            ]
            for index, (table, named) in enumerate(zip(sizes, axes, strict=True))
        }
        options = {index: matches for index, matches in options.items() if matches} | {0: [first_axis]}
        yield from (dict(zip(options, guess, strict=True)) for guess in itertools.product(*options.values()))


def _is_batch(model: FlatModel, inputs: Inputs, batch_axes: Mapping[int, int]) -> bool:
    """Whether appending other samples along those axes only appends to the outputs."""
    doubled = tuple(torch.cat([x, x.flip(-1)], batch_axes[i]) if i in batch_axes else x for i, x in enumerate(inputs))
    alone, together = try_call(model, inputs), try_call(model, doubled)
    if not (alone and together) or [y.ndim for y in alone] != [y.ndim for y in together]:
        return False
    return are_outputs_close([z[*map(slice, y.shape)] for y, z in zip(alone, together, strict=True)], alone, 1e-3)


def find_state_outputs(graph: ModelGraph) -> dict[int, int]:
    """For each input that is a recurrent state, the index of the output that gives its next value."""
    has_recurrence = any(layer.kind == "recurrent" for layer in find_layers(graph)[0])
    output_shapes = {index: graph.shapes.get(node) for index, node in enumerate(graph.outputs)}
    pairs = {}
    for index, (name, x) in reversed(list(enumerate(zip(graph.input_names, graph.example_inputs, strict=True)))):
        shape = x.shape[graph.is_per_call :]
        matches = [i for i, other in output_shapes.items() if other == shape and x.is_floating_point()]
        if matches and index and (has_recurrence or _STATE_NAME.search(name)):
            pairs[index] = next((i for i in matches if graph.output_names[i] == f"{name}_out"), matches[-1])
            del output_shapes[pairs[index]]
    return pairs
