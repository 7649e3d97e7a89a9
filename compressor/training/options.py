"""The options of `train` and `ticket`, validated before any work starts."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxpress.runtime.validation import check_between, check_choice

Optimizer = Literal["adam", "sgd"]
Schedule = Literal["cosine", "step", "constant"]
Augment = Literal["none", "shift", "shift-flip"]
Precision = Literal["auto", "float32", "bfloat16"]
TicketMethod = Literal["imp", "one-shot", "early-bird"]
Scope = Literal["global", "layer"]
Control = Literal["reinit", "random-mask", "twin"]


@dataclass(frozen=True)
class TrainOptions:
    """Training hyperparameters. A field left as None takes a `zoo:` model's default, or else the general one.

    Attributes:
        milestones: The fractions of the schedule at which the `step` schedule divides the learning rate by ten.
        warmup: A span such as `500it`, `2ep` or `5%`.
        weight_decay: For matrices and kernels only.
        augment: For images: random shifts, or shifts and horizontal flips.
        precision: `auto` uses bfloat16 autocast where the hardware supports it and the layers are large enough.
        curve_points: The number of points at which the learning curve is measured.
    """

    optimizer: Optimizer | None = None
    lr: float | None = None
    batch_size: int | None = None
    schedule: Schedule | None = None
    milestones: Sequence[float] | None = None
    warmup: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    augment: Augment | None = None
    precision: Precision | None = None
    curve_points: int | None = None

    def __post_init__(self) -> None:
        for name, choices in {
            "optimizer": Optimizer,
            "schedule": Schedule,
            "augment": Augment,
            "precision": Precision,
        }.items():
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        for name in ("lr", "batch_size", "curve_points"):
            check_between(name, getattr(self, name), 0, math.inf)
        check_between("momentum", self.momentum or None, 0, 1)
        check_between("weight_decay", self.weight_decay or None, 0, math.inf)
        for fraction in self.milestones or ():
            check_between("a milestone", fraction, 0, 1)
        parse_step_count("warmup", self.warmup or "0", 1, 1)


def parse_step_count(name: str, span: str | int, total_steps: int, steps_per_epoch: int) -> int:
    """Convert a span such as `500`, `500it`, `2ep` or `5%` to a step count. `name` is for the error message."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(it|ep|%|)", str(span).strip().lower())
    if not match:
        raise ValueError(f"{name} is a span such as 0, 500it, 2ep or 5%; got {span!r}")
    return round(float(match[1]) * {"ep": steps_per_epoch, "%": total_steps / 100}.get(match[2], 1))
