"""The one dataset type that every data source becomes: indexed samples, read a batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxpress.runtime.data.labels import StringLabels, are_binary
from onnxpress.runtime.data.preprocessing import Preprocessing, list_layouts
from onnxpress.runtime.tensor_spec import TensorSpec

LABEL_KEYS = ("y", "label", "labels", "target", "targets", "class")
_MAX_INSPECTED_SAMPLES, _MAX_INSPECTED_BYTES = 4096, 2e8
_IGNORED_LABEL = -100  # As in PyTorch's losses.
_MAX_BATCH_LENGTH = 4096  # Keeps a batch of long texts about as large as one of short texts.


class Batch(NamedTuple):
    """NumPy arrays as they are read from a source, or torch tensors for calibration and training."""

    inputs: tuple[Any, ...]
    labels: Any = None


@dataclass(frozen=True)
class Dataset:
    """`read` maps an array of sample indices below `sample_count` to a batch.

    Attributes:
        input_names: One per input, for matching them to a model's arguments; None where the data has no name.
        shapes: If samples differ in shape: for each input, (samples, axes) sizes. `read` pads a batch to its largest.
        string_labels: Labels that have not been mapped to class indices yet.
        columns: For a numeric table, the names of the input's columns.
        notes: The files and columns that were left out, for the report.
        is_per_call: Each sample is the inputs of one whole call, with any batch axis that they have.
    """

    sample_count: int
    read: Callable[[np.ndarray], Batch]
    input_names: tuple[str | None, ...] = ()
    shapes: tuple[np.ndarray, ...] | None = None
    string_labels: StringLabels | None = None
    columns: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    is_per_call: bool = False

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """If samples differ in shape, the element count of each one's largest input. For text, its token count."""
        return None if self.shapes is None else np.max([sizes.prod(1) for sizes in self.shapes], 0)

    @cached_property
    def shape_ids(self) -> np.ndarray:
        """Equal for samples that can share a batch without padding."""
        if self.shapes is None:
            return np.zeros(self.sample_count, int)
        return np.unique(np.concatenate(self.shapes, 1), axis=0, return_inverse=True)[1]

    def select(self, indices: np.ndarray) -> Dataset:
        shapes = self.shapes and tuple(sizes[indices] for sizes in self.shapes)
        return Dataset(
            len(indices), lambda rows: self.read(indices[rows]), self.input_names, shapes, is_per_call=self.is_per_call
        )

    def select_first(self, count: int) -> Dataset:
        return self.select(np.arange(min(count, self.sample_count)))

    def select_last(self, count: int) -> Dataset:
        return self.select(np.arange(max(self.sample_count - count, 0), self.sample_count))

    def with_labels(self, labels: np.ndarray) -> Dataset:
        return replace(self, read=lambda indices: Batch(self.read(indices).inputs, labels[indices]), string_labels=None)

    def encode_labels(self, classes: Sequence[str] | None) -> Dataset:
        """Map the string labels to indices into `classes`, if there are both."""
        if self.string_labels and classes:
            return self.with_labels(self.string_labels.to_class_indices(classes))
        return self

    def read_typical_batch(self) -> Batch:
        """Two samples; if they differ in shape, of the median length."""
        if self.lengths is None:
            return self.read_head(2)
        return self.read(np.argsort(self.lengths, kind="stable")[[self.sample_count // 2] * 2])

    def match_labels(self, batch: Batch) -> Batch:
        """A call's outputs have no axis for the call, so its labels lose theirs."""
        has_extra_axis = self.is_per_call and batch.labels is not None and batch.labels.ndim > 1
        return Batch(batch.inputs, batch.labels[0]) if has_extra_axis else batch

    def read_head(self, count: int) -> Batch:
        return self.read(np.arange(min(count, self.sample_count)))

    def read_spread(self) -> Batch:
        """As many evenly spaced samples as are cheap to inspect."""
        sample_bytes = sum(x.nbytes for x in self.read_head(1).inputs)
        count = int(min(self.sample_count, _MAX_INSPECTED_SAMPLES, _MAX_INSPECTED_BYTES // sample_bytes + 1))
        return self.read(np.linspace(0, self.sample_count - 1, count).astype(int))

    def has_binary_labels(self) -> bool:
        """Whether there are two string labels, or evenly spaced samples all have labels of zero and one."""
        if self.string_labels:
            return len(self.string_labels.distinct) == 2
        labels = self.read_spread().labels
        return labels is not None and are_binary(labels)

    def split_by_shape(self, max_batch_size: int) -> list[np.ndarray]:
        """All sample indices, in batches of one shape each, so that none is padded."""
        order = np.argsort(self.shape_ids, kind="stable")
        batches = []
        for group in np.split(order, np.flatnonzero(np.diff(self.shape_ids[order])) + 1) if len(order) else ():
            limit = max_batch_size if self.lengths is None else _MAX_BATCH_LENGTH // max(self.lengths[group[0]], 1)
            batches += split_indices(group, int(np.clip(limit, 1, max_batch_size)))
        return batches


def split_indices(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Consecutive batches of `indices`. The last may be smaller."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def concatenate_padded(arrays: Sequence[np.ndarray], padding: float = 0) -> np.ndarray:
    """Concatenate along the first axis, with the others padded at their ends to the largest size."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    shape = np.max([array.shape for array in arrays], 0)
    widths = ([(0, 0), *((0, n) for n in (shape - array.shape)[1:])] for array in arrays)
    return np.concatenate([np.pad(x, width, constant_values=padding) for x, width in zip(arrays, widths, strict=True)])


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    inputs = tuple(map(concatenate_padded, zip(*(batch.inputs for batch in batches), strict=True)))
    labels = [batch.labels for batch in batches if batch.labels is not None]
    if labels and labels[0].dtype.kind in "bu":
        labels = [y.astype(np.int64) for y in labels]
    return Batch(inputs, concatenate_padded(labels, _IGNORED_LABEL) if labels else None)


def tabulate_shapes(sample_shapes: Sequence[Sequence[tuple[int, ...]]]) -> tuple[np.ndarray, ...] | None:
    """`Dataset.shapes`, from each sample's shape of each input."""
    distinct = dict.fromkeys(map(tuple, sample_shapes))
    if len({tuple(map(len, shapes)) for shapes in distinct}) > 1:
        first, *_, last = sorted(distinct, key=lambda shapes: tuple(map(len, shapes)))
        raise ValueError(f"the data's samples differ in their numbers of inputs or axes, as {first} and {last} do")
    return tuple(np.array(shapes, int) for shapes in zip(*sample_shapes, strict=True)) if len(distinct) > 1 else None


def make_batch_dataset(names: tuple[str | None, ...], batches: Sequence[Batch]) -> Dataset:
    """A dataset of the rows of in-memory batches, which may differ in shape."""
    if len({batch.labels is None for batch in batches}) > 1:
        raise ValueError("only some of the data's samples have labels")
    parts = [make_array_dataset(names, batch) for batch in batches]
    locations = [(part, np.array([row])) for part in parts for row in range(part.sample_count)]
    shapes = tabulate_shapes([[x.shape[1:] for x in batch.inputs] for batch in batches for _ in batch.inputs[0]])
    if shapes is None:
        return make_array_dataset(names, concatenate_batches(batches))

    def read(indices: np.ndarray) -> Batch:
        return concatenate_batches([part.read(row) for part, row in (locations[index] for index in indices)])

    return Dataset(len(locations), read, names, shapes)


def split_labels(arrays: Mapping[str, np.ndarray], inputs: Sequence[str]) -> tuple[tuple[str | None, ...], Batch]:
    """Separate named arrays into inputs and labels, for a model whose arguments are named `inputs`.

    A single input array may have any name.
    """
    label_keys = [key for key in arrays if key.lower() in LABEL_KEYS and key not in inputs]
    if len(label_keys) > 1:
        raise ValueError(f"the data may have its labels under {' or '.join(label_keys)}; rename or remove one")
    label_key = next(iter(label_keys), None)
    keys = [key for name in inputs for key in sorted(arrays, key=split_path) if name in (key, key.partition(".")[0])]
    names: tuple[str | None, ...] = tuple(keys)
    if not keys:
        keys = [key for key in arrays if key != label_key]
        names = (None,) if len(keys) == 1 else tuple(keys)
    if not keys:
        raise ValueError(f"the data holds no inputs, only: {', '.join(arrays) or 'nothing'}")
    return names, Batch(tuple(arrays[key] for key in keys), None if label_key is None else arrays[label_key])


def split_path(name: str) -> list[tuple[int, str]]:
    """An input's name, such as `features.0`, as sortable (list index or -1, key) parts."""
    return [(int(part) if part.isdecimal() else -1, part) for part in name.split(".")]


def make_array_dataset(names: tuple[str | None, ...], data: Batch) -> Dataset:
    """A dataset over the first axis of in-memory arrays."""
    arrays = [*data.inputs, *([] if data.labels is None else [data.labels])]
    if len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ValueError(
            f"each array of the data needs one row per sample, but their shapes are {shapes}; "
            "if a batch axis is not the first, name it with --dynamic-axes, as in state:1=batch"
        )
    if not len(arrays[0]):
        raise ValueError("the data holds no samples")
    for array in arrays:
        if array.dtype.kind not in "biuf":
            raise ValueError(f"the data must hold numbers, but one array has type {array.dtype}")

    _check_finite_labels(data.labels)

    def read(indices: np.ndarray) -> Batch:
        return Batch(tuple(x[indices] for x in data.inputs), None if data.labels is None else data.labels[indices])

    return Dataset(len(arrays[0]), read, names)


def convert_to_input_specs(
    dataset: Dataset, specs: Sequence[TensorSpec], preprocessing: Preprocessing | None
) -> Dataset:
    """Reorder, cast and reshape the dataset's inputs to match `specs`.

    A single uint8 array is normalized by `preprocessing` if the model takes floats. Other values are unchanged.
    Channels-last images are transposed if only that layout matches.
    """
    expected_names = [spec.name for spec in specs]
    if len(dataset.input_names) != len(specs) or not set(dataset.input_names) <= {None, *expected_names}:
        actual_names = ", ".join(name or "an unnamed array" for name in dataset.input_names)
        raise ValueError(f"the data holds {actual_names}, but the model takes {', '.join(expected_names)}")
    order = [
        dataset.input_names.index(name) if name in dataset.input_names else i for i, name in enumerate(expected_names)
    ]

    def convert(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
        if preprocessing and len(specs) == 1 and array.dtype == np.uint8 and spec.dtype.startswith("float"):
            array = preprocessing.normalize(array)
        if (
            array.ndim == 4
            and not spec.accepts_sample_shape(array.shape[1:])
            and spec.accepts_sample_shape(list_layouts(array.shape[1:])[0])
        ):
            array = array.transpose(0, 3, 1, 2)
        if not spec.accepts_sample_shape(array.shape[1:]) or (
            array.dtype.kind == "f" and not spec.dtype.startswith("float")
        ):
            raise ValueError(f"the data's samples are {array.dtype}{list(array.shape[1:])}, but the model takes {spec}")
        array = np.asarray(array, spec.dtype, order="C")
        # Beside other inputs, negative infinity is an additive attention mask.
        if not (np.isfinite(array) | (np.isneginf(array) if len(specs) > 1 else False)).all():
            raise ValueError(f"the data for {spec.name} holds NaN or infinite values")
        return array

    def read(indices: np.ndarray) -> Batch:
        batch = dataset.read(indices)
        _check_finite_labels(batch.labels)
        return Batch(tuple(convert(batch.inputs[i], spec) for i, spec in zip(order, specs, strict=True)), batch.labels)

    shapes = dataset.shapes and tuple(dataset.shapes[i] for i in order)
    if shapes and len(shapes) == 1 and read(np.array([0])).inputs[0].shape[1:] != tuple(shapes[0][0]):
        shapes = tabulate_shapes([[list_layouts(tuple(shape))[len(shape) == 2]] for shape in shapes[0].tolist()])
    return replace(dataset, input_names=tuple(expected_names), read=read, shapes=shapes)


def _check_finite_labels(labels: np.ndarray | None) -> None:
    if labels is not None and not np.isfinite(labels).all():
        raise ValueError("the data's labels hold NaN or infinite values")
