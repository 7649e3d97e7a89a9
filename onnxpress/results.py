"""The result types of `sweep`, `train`, `ticket` and `gates`. Their fields are the `--json` keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpress.compressor.runs.record import Round
from onnxpress.pipeline.result import Result

if TYPE_CHECKING:
    from torch import nn

    from onnxpress.compressor.pruning.gate_analysis import GateLayer


@dataclass(frozen=True)
class Sweep:
    """One file for each size, smallest first.

    Attributes:
        refused: The reason for each size at which no usable file exists.
        picture: The plot of size against accuracy.
    """

    results: tuple[Result, ...]
    refused: dict[str, str]
    picture: Path


@dataclass(frozen=True)
class Training:
    """A finished run.

    Attributes:
        final: The round that represents the run as a MODEL. `model` is that round's module, in eval mode.
        samples: The number of samples that the rounds were evaluated on.
    """

    path: Path
    rounds: tuple[Round, ...]
    final: Round
    samples: int
    notes: tuple[str, ...]
    seconds: float
    model: nn.Module = field(repr=False)


@dataclass(frozen=True)
class Gates:
    """The plot of a model's gates, and its data. `loss` is the value of `measure` with no layer closed."""

    path: Path
    samples: int
    measure: str
    loss: float
    layers: tuple[GateLayer, ...]
