"""Splits the user's data into calibration, distillation, validation and test sets."""

from dataclasses import dataclass

import numpy as np

from onnxpress.compressor.graph.layers import count_macs
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.runtime.data.dataset import Dataset

_MIN_SAMPLE_COUNT = 8  # Leaves two test samples, two validation samples and four for calibration.
# The calibration set is limited to one forward pass of this many MACs, within these sample counts.
_CALIBRATION_MACS, _MIN_CALIBRATION_LIMIT, _MAX_CALIBRATION_LIMIT = 2e12, 1024, 8192
_HELD_OUT_MACS, _MIN_HELD_OUT_COUNT, _MAX_HELD_OUT_COUNT = 1e11, 64, 1024
_MAX_DISTILLATION_BYTES = 1e9  # Distillation holds its inputs in memory.
_CALIBRATION_BUCKET_SIZE, _DISTILLATION_BUCKET_SIZE = 32, 64  # Samples of one shape per bucket: one batch each.


@dataclass(frozen=True)
class DataSplits:
    """`distillation` is a superset of `calibration`. `validation` selects between candidates; `test` only reports."""

    calibration: Dataset
    distillation: Dataset
    validation: Dataset
    test: Dataset


def count_held_out(graph: ModelGraph) -> int:
    """Enough samples to fit one gain, or to show whether fine-tuning helped. A small model affords more."""
    return int(np.clip(_HELD_OUT_MACS / max(count_macs(graph), 1.0), _MIN_HELD_OUT_COUNT, _MAX_HELD_OUT_COUNT))


def split_data(
    dataset: Dataset, graph: ModelGraph, seed: int, needs_validation: bool, needs_held_out: bool = False
) -> DataSplits:
    """Shuffle and split `dataset`. A model with more MACs gets smaller splits.

    Unless `needs_validation`, the validation split is empty or, if `needs_held_out`, of `count_held_out` samples.
    """
    generator = np.random.default_rng(seed)
    min_count = _MIN_SAMPLE_COUNT * (1 if graph.has_dynamic_batch else len(graph.example_inputs[0]))
    if dataset.sample_count < min_count:
        raise ValueError(
            f"the data has {dataset.sample_count} samples; give at least {min_count}, and better a few hundred"
        )
    calibration_limit = int(
        np.clip(_CALIBRATION_MACS / max(count_macs(graph), 1.0), _MIN_CALIBRATION_LIMIT, _MAX_CALIBRATION_LIMIT)
    )
    if dataset.is_per_call:  # Calls cannot be batched.
        calibration_limit = _MIN_CALIBRATION_LIMIT
    test_count = min(max(dataset.sample_count // 10, 2), calibration_limit // 2)
    validation_count = min(max(dataset.sample_count // 5, 2), calibration_limit // 2) * needs_validation
    validation_count = validation_count or min(test_count, count_held_out(graph)) * needs_held_out
    test, validation, remaining = np.split(
        generator.permutation(dataset.sample_count), [test_count, test_count + validation_count]
    )
    distillation_limit = max(int(_MAX_DISTILLATION_BYTES / sum(x[0].nbytes for x in graph.example_inputs)), min_count)

    def select_bucketed(indices: np.ndarray, bucket_size: int) -> Dataset:
        """Order samples in shuffled buckets of one shape, so batches need no padding and any prefix is typical."""
        subset = dataset.select(indices)
        if subset.lengths is None:
            return subset
        buckets = subset.split_by_shape(bucket_size)
        return subset.select(np.concatenate([buckets[i] for i in generator.permutation(len(buckets))]))

    calibration = select_bucketed(remaining[:calibration_limit], _CALIBRATION_BUCKET_SIZE)
    distillation = select_bucketed(remaining[:distillation_limit], _DISTILLATION_BUCKET_SIZE)
    return DataSplits(calibration, distillation, dataset.select(validation), dataset.select(test))
