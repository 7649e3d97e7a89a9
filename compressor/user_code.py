"""Imports the user's models and datasets from `file.py:name` and `package.module:name` specs."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metrics.user_metric import MetricFunction


def import_object(spec: str, instance_type: Any = (), directory: Path | None = None) -> Any:
    """The object that `spec` names. A callable that is not an `instance_type` is a factory, and is called."""
    source, _, name = spec.rpartition(":")
    if not source or not name.replace(".", "_").isidentifier():
        raise ValueError(
            f"cannot tell what {spec} is; use file.py:name, package.module:name, timm:NAME, hf:NAME, zoo:NAME, "
            "an .onnx file or a RUN directory"
        )
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise FileNotFoundError(f"{source} does not exist")
    try:
        with _prepend_sys_path(Path(source).resolve().parent if is_file else directory or Path.cwd()):
            target: Any = _execute_file(Path(source)) if is_file else importlib.import_module(source)
            for part in name.split("."):
                target = getattr(target, part)
            return target() if callable(target) and not isinstance(target, instance_type) else target
    except Exception as error:  # The user's code can raise anything.
        raise ValueError(f"cannot load {spec}: {type(error).__name__}: {summarize_error(error)}") from error


def _execute_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_onnxpress_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _prepend_sys_path(directory: Path) -> Iterator[None]:
    """Let the user's file import its sibling modules, as it could when run as a script."""
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))


def load_metric(metric: MetricFunction | str | None) -> MetricFunction | None:
    """The function that a `file.py:name` spec names. Any other value is returned unchanged."""
    function = import_object(metric, Callable) if isinstance(metric, str) else metric
    if function is not None and not callable(function):
        raise ValueError(f"metric must be a function of outputs and labels; got a {type(function).__name__}")
    return function
