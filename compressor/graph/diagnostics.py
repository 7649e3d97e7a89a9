"""Explains a failure to trace or export a model: where in its code, and what to try."""

import functools
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from torch import fx

from onnxpress.runtime.messages import summarize_error

SOURCE_META_KEY = "source"
"""In a node's `meta`: the `file:line` of the model's code that it comes from."""
_LIBRARY_NAMES = {"torch", "onnxscript", "onnx_ir", "sympy", "contextlib.py"}
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_DATA_DEPENDENT_ADVICE = (
    "a Python branch, loop or size depends on tensor values. Use torch.where or torch.cond, pass the value with "
    "--constant, or wrap the model so that it ends before that line"
)
_GENERAL_ADVICE = "replace that operation, or wrap the model so that it ends before it"


class ExportError(ValueError):
    """The model cannot be traced or exported with its current dynamic axes."""


@functools.lru_cache
def find_source_line(stack_trace: str) -> str | None:
    """`file:line` of the innermost frame that is the model's own code."""
    own_root = str(Path(__file__).parents[2])
    frames = [
        f"{file}:{line}"
        for file, line in _FRAME.findall(stack_trace)
        if not (file.startswith(("<", own_root)) or _LIBRARY_NAMES.intersection(Path(file).parts))
    ]
    return frames[-1] if frames else None


def explain_failure(step: str, error: BaseException, nodes: Iterable[fx.Node] = ()) -> ExportError:
    """The error to raise. A failure that names an operator is located by the first of `nodes` that calls it."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    messages = " ".join(map(str, causes))
    named = (node for node in nodes if str(node.target).rpartition(".")[0] in re.findall(r"\w+\.\w+", messages))
    line = next((node.meta.get(SOURCE_META_KEY) for node in named), None)
    line = line or find_source_line("".join(traceback.format_tb(causes[-1].__traceback__)))
    advice = _DATA_DEPENDENT_ADVICE if re.search("data.dependent", messages, re.IGNORECASE) else _GENERAL_ADVICE
    location = f" at {line}" if line else ""
    return ExportError(f"{step} the model{location}: {summarize_error(causes[-1])[:300].rstrip('. ')}; {advice}")
