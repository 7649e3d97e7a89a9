"""The goals and options of `compress`, validated before any work starts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from onnxpress.exporters.targets.target import TARGETS, TargetName
from onnxpress.runtime.validation import check_between, check_choice

Method = Literal["auto", "grid", "pq", "palette", "int8"]
Objective = Literal["feedback", "outputs", "weights"]
Activations = Literal["auto", "int8", "float"]

MAX_BLOCK_SIZE, MAX_CODEWORDS = 32, 4096  # Beyond these, k-means is too slow and a codebook outweighs its layer.


class GoalNotMet(ValueError):
    """No file can meet the goal. The message gives the nearest result."""


@dataclass(frozen=True)
class CompressionConfig:
    """The options that determine a compressed file. The field names are stored in its metadata."""

    size: int | None = None
    method: Method = "auto"
    activations: Activations = "auto"
    target: TargetName = "cpu"
    seed: int = 0
    speedup: float | None = None
    block: int | str | None = None
    codewords: int | None = None
    objective: Objective | None = None
    distil: float | None = None
    max_drop: float | None = None
    time: float | None = None
    metric: str | None = None
    exclude: tuple[str, ...] | None = None
    float_activations: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, Method)
        check_choice("activations", self.activations, Activations)
        check_choice("target", self.target, TargetName)
        check_choice("objective", self.objective or "feedback", Objective)
        check_between("speedup", self.speedup, 0, math.inf)
        check_between("max_drop", self.max_drop, 0, math.inf if self.metric else 100)
        check_between("time", self.time, 0, math.inf)
        check_between("distil", self.distil or None, 0, math.inf)
        check_between("codewords", self.codewords, 1, MAX_CODEWORDS + 1)
        target = TARGETS[self.target]
        if (self.activations == "int8" and not target.int8_qmax) or (self.speedup and not target.runs_on_cpu):
            conflict = "--speedup is measured on the CPU" if self.speedup else "int8 kernels run on the CPU"
            raise ValueError(f"{conflict}, so that does not go with --target {self.target}")
        if self.max_drop and self.is_fixed_rate:
            raise ValueError("these codebook settings fix the rate, so --max-drop has nothing to choose")
        if self.block not in (None, "small", "large", *range(1, MAX_BLOCK_SIZE + 1)):
            raise ValueError(f"block is small, large, or a number from 1 to {MAX_BLOCK_SIZE}; got {self.block!r}")
        for name in ("block", "codewords", "objective"):
            if getattr(self, name) and self.method not in ("pq", *["palette"] * (name != "block")):
                raise ValueError(f"--{name} goes with --method pq" + " or palette" * (name != "block"))

    def check_data(self, has_data: bool) -> None:
        """Reject the options that require calibration data, unless `has_data`."""
        options = {
            "--activations int8": self.activations == "int8",
            "--speedup": self.speedup,
            "--distil": self.distil,
            "--max-drop": self.max_drop,
            "--time": self.time,
        }
        if not has_data and (in_use := [option for option, value in options.items() if value]):
            raise ValueError(f"{in_use[0]} needs --data")

    @property
    def needs_validation_data(self) -> bool:
        """Whether the search selects between candidate files, on a validation split."""
        return not self.is_fixed_rate and (self.size is None or self.method == "int8" or self.max_drop is not None)

    @property
    def distils(self) -> bool:
        return bool(self.distil or self.time or self.speedup)

    @property
    def layerwise_epochs(self) -> float:
        """The part of `distil` that is spent between layers, as Stock et al. do. The rest follows the last layer."""
        return self.distil / 2 if self.distil and self.method in ("pq", "palette") else 0.0

    @property
    def is_near_lossless(self) -> bool:
        """Whether no goal replaces the near-lossless bounds."""
        return self.needs_validation_data and self.max_drop is None

    @property
    def is_fixed_rate(self) -> bool:
        """Whether the codebook options determine the size, so that there is nothing to search for."""
        has_fixed_size = self.codewords is not None or isinstance(self.block, str)
        return self.objective in ("outputs", "weights") or (has_fixed_size and self.size is None)


def to_patterns(patterns: str | Iterable[str]) -> tuple[str, ...] | None:
    """The value of `exclude` or `float_activations`, from one pattern or several."""
    return ((patterns,) if isinstance(patterns, str) else tuple(patterns)) or None


def get_metric_name(metric: object) -> str | None:
    """The name that a file records for the user's metric: never a path."""
    if isinstance(metric, str):
        return metric.rpartition(":")[2]
    return None if metric is None else getattr(metric, "__name__", "metric")
