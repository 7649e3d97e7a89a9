"""Scaled and shifted copies of a dataset, which stand for deployed inputs a little outside the calibration data."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxpress.runtime.data.dataset import Batch, Dataset
from onnxpress.runtime.data.labels import are_binary
from onnxpress.runtime.tensor_spec import DynamicAxes

Perturbation = Callable[[Sequence[np.ndarray], np.ndarray], tuple[np.ndarray, ...]]
"""Maps a batch's inputs and sample indices to other inputs."""

_GAIN = 2.0
_PIXEL_SHIFT = 0.1  # Of the pixel range. Other inputs are shifted by their own deviation.
_MAX_INSPECTED_COUNT, _MAX_INSPECTED_BYTES = 1024, 5e7
_MIN_IMAGE_SIDE = 128  # A model of smaller inputs can afford ranges for twice their amplitude.
_IQR_PER_DEVIATION = 1.35  # Of a normal variable. Unlike the standard deviation, it ignores outliers.
MIXING_INTERVAL = 8  # One sample in this many is perturbed, where perturbed samples join the calibration data.


@dataclass(frozen=True)
class _InputRange:
    """How one input is perturbed: scaled around `origin`, or moved by `shift`, and clipped to its bounds."""

    origin: np.ndarray
    shift: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    def scale(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return (self.origin + _GAIN * (x - self.origin)).clip(self.lower, self.upper).astype(x.dtype)

    def move(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        signs = np.where(np.bitwise_count(indices) % 2, -1, 1)  # Balanced over any evenly spaced indices.
        return (x + np.multiply.outer(signs, self.shift)).clip(self.lower, self.upper).astype(x.dtype)


def find_pixel_range(dataset: Dataset, known_range: np.ndarray | None) -> np.ndarray | None:
    """A black and a white input, if the data is 8-bit images, which no deployed input can exceed.

    Without a `known_range`, large images are recognized by their 256 levels per channel.
    """
    x, *others = _read_inspected_inputs(dataset)
    if known_range is not None:
        return known_range if ((x > known_range[0] - 1e-3) & (x < known_range[1] + 1e-3)).all() else None
    if others or x.dtype.kind != "f" or x.ndim != 4 or x.shape[1] > 4 or min(x.shape[2:]) < _MIN_IMAGE_SIDE:
        return None
    levels = [np.unique(channel) for channel in x.swapaxes(0, 1)]
    if any(len(values) != 256 for values in levels):
        return None
    return np.array(levels).T[[0, -1], :, None, None]


def create_perturbations(
    dataset: Dataset, pixel_range: np.ndarray | None, dynamic_axes: DynamicAxes = ()
) -> list[Perturbation]:
    """A scaling and a shift of the float inputs of `dataset`. There are none if it has only integers and masks."""
    if pixel_range is None:
        ranges = list(
            itertools.starmap(_measure_range, itertools.zip_longest(_read_inspected_inputs(dataset), dynamic_axes))
        )
    else:
        black, white = pixel_range
        ranges = [_InputRange(black, _PIXEL_SHIFT * (white - black), black, white)]

    def perturb(
        method: Callable[..., np.ndarray], inputs: Sequence[np.ndarray], indices: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        return tuple(method(limits, x, indices) if limits else x for limits, x in zip(ranges, inputs, strict=True))

    return [partial(perturb, method) for method in (_InputRange.scale, _InputRange.move)] if any(ranges) else []


def perturb_dataset(dataset: Dataset, perturbation: Perturbation) -> Dataset:
    """The perturbed inputs, without labels."""
    return replace(dataset, read=lambda indices: Batch(perturbation(dataset.read(indices).inputs, indices)))


def mix_perturbations(dataset: Dataset, perturbations: Sequence[Perturbation]) -> Dataset:
    """`dataset` without labels, in which the samples of `list_mixed_indices` take the `perturbations` in turn."""

    def read(indices: np.ndarray) -> Batch:
        inputs = tuple(x.copy() for x in dataset.read(indices).inputs)
        turns, remainders = np.divmod(indices, MIXING_INTERVAL)
        for turn, perturbation in enumerate(perturbations):
            rows = (remainders == MIXING_INTERVAL - 1) & (turns % len(perturbations) == turn)
            for x, perturbed in zip(inputs, perturbation([x[rows] for x in inputs], indices[rows]), strict=True):
                x[rows] = perturbed
        return Batch(inputs)

    return replace(dataset, read=read) if perturbations else dataset


def list_mixed_indices(dataset: Dataset) -> np.ndarray:
    return np.arange(MIXING_INTERVAL - 1, dataset.sample_count, MIXING_INTERVAL)


def _read_inspected_inputs(dataset: Dataset) -> tuple[np.ndarray, ...]:
    """The first samples, cropped to a common shape."""
    sample_bytes = sum(x.nbytes for x in dataset.read_head(1).inputs)
    head = dataset.select_first(int(min(_MAX_INSPECTED_COUNT, _MAX_INSPECTED_BYTES // sample_bytes + 1)))
    inputs = head.read_head(head.sample_count).inputs
    if head.shapes is None:
        return inputs
    return tuple(x[:, *map(slice, sizes.min(0))] for x, sizes in zip(inputs, head.shapes, strict=True))


def _measure_range(x: np.ndarray, dynamic_axes: Iterable[int] | None) -> _InputRange | None:
    """Each element has its own range, except along a dynamic axis."""
    if x.dtype.kind != "f" or not x.size or np.isinf(x).any() or are_binary(x):
        return None
    axes = tuple({0, *(dynamic_axes or ())})
    minimum, lower, upper, maximum = np.quantile(x, [0, 0.25, 0.75, 1], axes, keepdims=True)[:, 0]
    # Values far from zero, such as years, are scaled around their own nearest extreme.
    return _InputRange(np.clip(0, minimum, maximum).astype(x.dtype), (upper - lower) / _IQR_PER_DEVIATION)
