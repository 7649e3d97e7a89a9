"""What every step that measures statistics on calibration data receives."""

import math
from dataclasses import dataclass, replace

import torch

from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.progress import Progress, ignore_progress

_MIN_REDUCED_COUNT = 64  # A short time budget never reduces the calibration set below this.


@dataclass(frozen=True)
class CalibrationContext:
    """Calibration data, and how to use it.

    Attributes:
        dataset: Its batches hold the graph's inputs as tensors.
        sample_fraction: The fraction of the default sample and patch counts to use; below 1 under a time budget.
        max_sensitivity_count: A limit on the samples that sensitivity is measured on.
        augmentation_factor: How often each original sample is in `dataset`, counting its augmented copies.
    """

    dataset: Dataset
    seed: int = 0
    progress: Progress = ignore_progress
    sample_fraction: float = 1.0
    max_sensitivity_count: int | None = None
    augmentation_factor: int = 1

    def with_sample_fraction(self, fraction: float) -> CalibrationContext:
        sample_count = max(math.ceil(self.dataset.sample_count * fraction), _MIN_REDUCED_COUNT)
        return replace(self, dataset=self.dataset.select_first(sample_count), sample_fraction=fraction)

    def create_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)
