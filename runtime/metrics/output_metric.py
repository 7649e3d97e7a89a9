"""The interface that each kind of model output implements: how it is compared, bounded and differentiated.

The *loss* of an output is its error in units of the near-lossless tolerance: it grows as the square of the error, and
is at most 1 for a near-lossless file.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_percentage, estimate_rate

Tensor = Any  # A torch tensor. Only its methods are used, because this package never imports torch.
Measurements = dict[str, np.ndarray]
"""One value per sample, by statistic key."""
Estimates = Mapping[str, Estimate]

# The tolerance of class scores, in nats, and so the distillation loss of a near-lossless output of any kind.
MAX_KL = 0.01


@dataclass(frozen=True)
class Statistic:
    """How a statistic is displayed.

    Attributes:
        headline: A format string, for a statistic that can summarize an output alone.
        is_extreme: Whether it describes the worst samples or class. Summary tables omit it.
    """

    label: str
    format_spec: str
    headline: str = ""
    is_extreme: bool = False


class OutputMetric(ABC):
    """The metric of one output. An instance may accumulate state, so each use creates its own.

    Attributes:
        statistics: Every statistic that it reports, by JSON key. `docs/accuracy.md` defines them.
        identifying_key: The statistic that only this metric reports, in every comparison with a reference.
        has_fixed_shape: Whether an output must have its reference's shape.
        has_heavy_tails: Whether the first-order loss of a few samples far exceeds their real one, which saturates.
        is_per_token: Whether the output is (batch, tokens, ...), and each token counts as a sample.
    """

    statistics: ClassVar[Mapping[str, Statistic]]
    identifying_key: ClassVar[str]
    is_classification: ClassVar[bool] = False
    has_fixed_shape: ClassVar[bool] = True
    has_heavy_tails: ClassVar[bool] = False

    def __init__(self, is_per_token: bool = False) -> None:
        self.is_per_token = is_per_token

    def to_rows[Array: Any](self, output: Array) -> Array:
        """`output` with one row per sample. All other methods take this form."""
        return output.reshape(output.shape[0] * output.shape[1], -1) if self.is_per_token else output

    def compare_to_labels(self, output: np.ndarray, labels: np.ndarray) -> Measurements:
        """Empty if `labels` do not apply to this output."""
        return {}

    @abstractmethod
    def compare_to_reference(self, output: np.ndarray, reference: np.ndarray) -> Measurements: ...

    def estimate(self, key: str, values: np.ndarray) -> Estimate:
        """Reduce the per-sample `values` of the statistic `key`. By default, a percentage."""
        return estimate_percentage(values) if values.dtype == bool else estimate_rate(values)

    def estimate_extremes(self, measurements: Measurements) -> dict[str, Estimate]:
        """The statistics of the worst samples and classes, after a comparison with a reference."""
        return {}

    @classmethod
    @abstractmethod
    def compute_mean_loss(cls, estimates: Estimates) -> float:
        """The loss over all samples, which `scale_probe` predicts."""

    @classmethod
    def compute_loss(cls, estimates: Estimates) -> float:
        """The largest of the mean loss and the losses of the extremes."""
        return cls.compute_mean_loss(estimates)

    @classmethod
    def compute_drop_loss(cls, estimates: Estimates, max_drop: float) -> float:
        """The loss where the tolerance is an accuracy drop of `max_drop` points, if that applies to this metric."""
        return cls.compute_loss(estimates)

    def observe_probe_data(self, output: np.ndarray, softens_scores: bool) -> None:
        """Collect what `scale_probe` needs from one batch of the float model's output. By default, nothing."""
        return

    @abstractmethod
    def scale_probe(self, signs: np.ndarray, output: np.ndarray) -> np.ndarray:
        """From random `signs`, a direction v per sample such that the mean of (v . e)^2 is a small error e's loss."""

    @abstractmethod
    def compute_distillation_loss(self, output: Tensor, reference: Tensor, temperature: float) -> Tensor | None:
        """A differentiable loss for errors of any size, scaled by `MAX_KL`. None if the output has no gradient."""
