"""Imports the optional libraries that only some models need."""

import importlib
import importlib.util
from types import ModuleType


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def import_extra(name: str, extra: str | None = None) -> ModuleType:
    if not is_installed(name):
        raise ModuleNotFoundError(
            f"this model needs {name}; in onnxpress's directory: pip install '.[{extra or name}]'"
        )
    return importlib.import_module(name)
