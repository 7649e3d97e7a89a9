"""Settles the order of a model's classes where the labels allow several, as the directories `0` to `11` do."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.messages import format_names

_MAX_SAMPLE_COUNT = 64
_MIN_RATIO, _MIN_LEAD = 3, 6  # The matches that one order must have, against the other's.


def infer_classes(
    dataset: Dataset, class_count: int, predict: Callable[[Sequence[np.ndarray]], int], is_trained: bool = False
) -> tuple[str, ...] | None:
    """The class names by index, or None if the string labels of `dataset` do not determine them.

    Args:
        predict: The model's class index for a batch of one sample.
        is_trained: The model is about to be trained, so any order will do if it has learned none.
    """
    labels = dataset.string_labels
    assert labels
    orders = labels.list_class_orders(class_count)
    if len(orders) < 2:
        return next(iter(orders), None)
    class_indices = np.array([labels.to_class_indices(order) for order in orders])
    differing = np.flatnonzero(class_indices[0] != class_indices[1])
    samples = differing[:: math.ceil(len(differing) / _MAX_SAMPLE_COUNT) or 1]
    predictions = [predict(dataset.read(np.array([index])).inputs) for index in samples]
    match_counts = (class_indices[:, samples] == predictions).sum(1)
    if match_counts.max() >= max(_MIN_RATIO * match_counts.min() + _MIN_LEAD, len(samples) / 3):
        return orders[match_counts.argmax()]
    if is_trained or not len(samples):
        return orders[0]
    choices = " or ".join(f"({format_names(order, 12)})" for order in orders)
    raise ValueError(
        f"{labels}, and the model's classes may be in the order {choices}; list them in a file and give --classes"
    )
