"""Turn a PyTorch model into one small, fast `.onnx` file that stock onnxruntime opens.

Names load on first use, so importing this package imports neither torch nor onnxruntime.
"""

import importlib
from typing import TYPE_CHECKING, Any

from onnxpress.version import __version__ as __version__

if TYPE_CHECKING:
    from onnxpress.api.bench import bench
    from onnxpress.api.compress import compress, export
    from onnxpress.api.demo import demo
    from onnxpress.api.evaluate import evaluate
    from onnxpress.api.gates import gates
    from onnxpress.api.inspect import DirectoryInspection, Inspection, inspect
    from onnxpress.api.plot import plot
    from onnxpress.api.serve import Serving, serve
    from onnxpress.api.sweep import sweep
    from onnxpress.api.tickets import EarlyBird, Tickets
    from onnxpress.api.train import ticket, train
    from onnxpress.api.unpack import Unpacked, unpack
    from onnxpress.compressor.data.input_options import InputOptions
    from onnxpress.compressor.models.highway import Highway, HighwayConv2d
    from onnxpress.compressor.runs.loading import load
    from onnxpress.compressor.runs.record import Round
    from onnxpress.compressor.training.options import TrainOptions
    from onnxpress.compressor.training.trainer import Diverged
    from onnxpress.pipeline.config import GoalNotMet
    from onnxpress.pipeline.result import Result
    from onnxpress.results import Gates, Sweep, Training
    from onnxpress.runtime.benchmark.generation import GenerationTiming
    from onnxpress.runtime.benchmark.runner import Benchmark, Timing
    from onnxpress.runtime.metrics.confidence_intervals import Estimate
    from onnxpress.runtime.metrics.evaluation import Accuracy
    from onnxpress.runtime.validation import CheckFailed

__all__ = [
    "Accuracy",
    "Benchmark",
    "CheckFailed",
    "DirectoryInspection",
    "Diverged",
    "EarlyBird",
    "Estimate",
    "Gates",
    "GenerationTiming",
    "GoalNotMet",
    "Highway",
    "HighwayConv2d",
    "InputOptions",
    "Inspection",
    "Result",
    "Round",
    "Serving",
    "Sweep",
    "Tickets",
    "Timing",
    "TrainOptions",
    "Training",
    "Unpacked",
    "bench",
    "compress",
    "demo",
    "evaluate",
    "export",
    "gates",
    "inspect",
    "load",
    "plot",
    "serve",
    "sweep",
    "ticket",
    "train",
    "unpack",
]

_NAMES_BY_MODULE = {
    "onnxpress.compressor.models.highway": ("Highway", "HighwayConv2d"),
    "onnxpress.compressor.training.trainer": ("Diverged",),
    "onnxpress.runtime.validation": ("CheckFailed",),
    "onnxpress.api.bench": ("bench",),
    "onnxpress.runtime.benchmark.runner": ("Benchmark", "Timing"),
    "onnxpress.runtime.benchmark.generation": ("GenerationTiming",),
    "onnxpress.api.compress": ("compress", "export"),
    "onnxpress.api.demo": ("demo",),
    "onnxpress.api.evaluate": ("evaluate",),
    "onnxpress.api.gates": ("gates",),
    "onnxpress.api.inspect": ("DirectoryInspection", "Inspection", "inspect"),
    "onnxpress.api.tickets": ("EarlyBird", "Tickets"),
    "onnxpress.compressor.runs.loading": ("load",),
    "onnxpress.compressor.training.options": ("TrainOptions",),
    "onnxpress.api.plot": ("plot",),
    "onnxpress.results": ("Gates", "Sweep", "Training"),
    "onnxpress.pipeline.result": ("Result",),
    "onnxpress.compressor.runs.record": ("Round",),
    "onnxpress.api.serve": ("Serving", "serve"),
    "onnxpress.pipeline.config": ("GoalNotMet",),
    "onnxpress.compressor.data.input_options": ("InputOptions",),
    "onnxpress.api.sweep": ("sweep",),
    "onnxpress.api.train": ("ticket", "train"),
    "onnxpress.api.unpack": ("Unpacked", "unpack"),
    "onnxpress.runtime.metrics.evaluation": ("Accuracy",),
    "onnxpress.runtime.metrics.confidence_intervals": ("Estimate",),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module_name), name)
    raise AttributeError(f"module 'onnxpress' has no attribute {name!r}")
