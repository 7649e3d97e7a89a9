"""The result of `compress` and `export`. Its fields are the `--json` keys."""

from dataclasses import dataclass
from pathlib import Path

from onnxpress.runtime.benchmark.memory import LoadCost
from onnxpress.runtime.metadata import LayerRecord
from onnxpress.runtime.metrics.evaluation import Accuracy


@dataclass(frozen=True)
class Baseline:
    """onnxruntime's own int8 of the same model. `form` says which of its recipes did best."""

    form: str
    bytes: int
    latency_ms: float
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Result:
    """A written file, compared with the same model's float32 export. Both are measured in onnxruntime.

    Attributes:
        latency_ms: The median latency of one sample on this machine's CPU, in the second fastest of 8 rounds.
        accuracy: On `eval_data` if given, otherwise on a test split of `data` that took no part in calibration or
            selection. None without either.
        notes: Assumptions that were made, and layers that were kept in float32.
        warning: What is lost, if that is more than 2 points or the outputs are far off. It is the first note too.
        load: The file's load time and peak memory, in a process of its own. `original_load` is float32's.
            None if no such process can run.
    """

    path: Path
    bytes: int
    original_bytes: int
    latency_ms: float
    original_latency_ms: float
    accuracy: Accuracy | None
    layers: tuple[LayerRecord, ...]
    notes: tuple[str, ...]
    seconds: float
    warning: str | None = None
    load: LoadCost | None = None
    original_load: LoadCost | None = None
    baseline: Baseline | None = None
