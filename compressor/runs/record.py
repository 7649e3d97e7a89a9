"""The RUN directory that `train` and `ticket` write. `docs/runs.md` specifies the format.

The field names of `Round` and `RunRecord` are the keys of `run.json`.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from onnxpress.runtime.file_output import write_atomically
from onnxpress.runtime.metrics.confidence_intervals import Estimate

if TYPE_CHECKING:
    from torch import Tensor

RUN_FORMAT = 1
RECORD_FILE_NAME = "run.json"
CONTROL_KINDS = ("reinit", "random-mask", "twin")
_ROUND_NAME = re.compile(r"round-\d+(-[a-z-]+)?")


@dataclass(frozen=True)
class Round:
    """One training within a run, evaluated in PyTorch on held-out samples.

    Attributes:
        name: Its subdirectory in the run, which is a MODEL too.
        kind: `dense`, `ticket`, `search` or `early-bird`, or a control: `reinit`, `random-mask` or `twin`.
        remaining: The fraction of the prunable weights that it keeps.
        accuracy: In percent, for a classifier.
        drop: The accuracy drop in points from the run's dense model, on the same samples.
        curve: Points of (step, mean training loss since the previous point, held-out loss, held-out accuracy).
    """

    name: str
    kind: str
    remaining: float
    first_step: int
    last_step: int
    seconds: float
    loss: float
    accuracy: Estimate | None
    drop: Estimate | None
    curve: tuple[tuple[int, float, float, float | None], ...]


@dataclass
class RunRecord:
    """The content of `run.json`. A round is complete once it is listed here.

    Attributes:
        model: `spec`, and under `folder` the directory that it is imported from. `spec` is None for a Python module.
        subject: The model's inputs, preprocessing, classes and output kind.
        settings: Everything that determines the result. A run resumes only if these are equal.
        edits: For each round, the structural edits from the spec's model to that round's.
    """

    path: Path
    version: str
    model: dict[str, Any]
    subject: dict[str, Any]
    settings: dict[str, Any]
    rounds: list[Round] = field(default_factory=list)
    edits: dict[str, list[Any]] = field(default_factory=dict)
    finished: bool = False

    @classmethod
    def open(cls, path: Path) -> RunRecord:
        if not (path / RECORD_FILE_NAME).is_file():
            raise ValueError(f"{path} is not a RUN directory: it has no {RECORD_FILE_NAME}")
        try:
            record = json.loads((path / RECORD_FILE_NAME).read_text(encoding="utf-8"))
            if (stored_format := record.pop("format")) <= RUN_FORMAT:
                run = cls(path, **record | {"rounds": list(map(_parse_round, record["rounds"]))})
                if not all(_ROUND_NAME.fullmatch(round_.name) and round_.name in run.edits for round_ in run.rounds):
                    raise ValueError("a round has a bad name")
                return run
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path / RECORD_FILE_NAME} is damaged: {error!r}") from error
        raise ValueError(f"{path} has format {stored_format}, which needs a newer onnxpress")

    def save(self) -> None:
        record = {"format": RUN_FORMAT} | {key: value for key, value in asdict(self).items() if key != "path"}
        write_atomically(json.dumps(record, indent=1).encode(), self.path / RECORD_FILE_NAME)

    def get_round(self, name: str) -> Round | None:
        return next((round_ for round_ in self.rounds if round_.name == name), None)

    @property
    def final_round(self) -> Round | None:
        """The round that represents the run: the latest that is not a control."""
        return next((round_ for round_ in reversed(self.rounds) if round_.kind not in CONTROL_KINDS), None)

    def get_tensor_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def write_tensors(self, name: str, tensors: Mapping[str, Tensor], **notes: Any) -> None:
        from safetensors.torch import save  # Reading the record alone, as `plot` does, needs no torch.

        self.get_tensor_path(name).parent.mkdir(exist_ok=True)
        contiguous = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        write_atomically(save(contiguous, {"notes": json.dumps(notes)}), self.get_tensor_path(name))

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors in one of the run's files, and the notes that were written with them."""
        try:
            with safetensors.safe_open(self.get_tensor_path(name), "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                return tensors, json.loads(file.metadata()["notes"])
        except (safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
            raise ValueError(f"the run's file {self.get_tensor_path(name)} is missing or damaged: {error}") from error


def find_round(path: Path) -> tuple[RunRecord, Round]:
    """The run and the round that `path` refers to: a RUN directory, or one of its round directories."""
    path = path.resolve()
    is_round_directory = not (path / RECORD_FILE_NAME).exists() and (path.parent / RECORD_FILE_NAME).exists()
    run = RunRecord.open(path.parent if is_round_directory else path)
    round_ = run.get_round(path.name) if is_round_directory else run.final_round
    if round_ is None:
        raise ValueError(f"{path} has no finished training yet; give its command again to resume it")
    return run, round_


def _parse_round(row: dict[str, Any]) -> Round:
    row |= {key: row[key] and Estimate(**row[key]) for key in ("accuracy", "drop")}
    row["curve"] = tuple(map(tuple, row["curve"]))
    return Round(**row)
