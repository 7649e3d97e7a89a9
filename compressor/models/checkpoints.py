"""Loads checkpoints into a model, without unpickling arbitrary objects."""

import argparse
import contextlib
import copy
import pickle
import re
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from onnxpress.runtime.messages import format_names, summarize_error

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
_AVERAGED_KEY = re.compile(r"(^|[._-])(ema|swa|averaged?)($|[._-])", re.IGNORECASE)
# Training scripts store their options and metrics beside the weights. Building these runs no code of the file's.
_PLAIN_TYPES: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    type(Path()),
    np.dtype,
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def load_weights(model: nn.Module, source: str | Path) -> tuple[str, ...]:
    """Load a checkpoint into `model`, in place, and return notes on it. Every name and shape must match.

    Args:
        source: A path, or `path:key` for one of several state dicts in the file.
    """
    path, key = Path(source), None
    if not path.exists() and Path((parts := str(source).rpartition(":"))[0]).is_file():
        path, key = Path(parts[0]), parts[2]
    state_dicts = _find_state_dicts(_read_checkpoint(path))
    if not state_dicts:
        raise ValueError(f"{path} holds no state dict, either alone or under a key")
    chosen = key or next((name for name in state_dicts if len(state_dicts) == 1 or _is_usual_key(name)), None)
    if chosen not in state_dicts:
        names = [name for name in state_dicts if name]
        choices = f"name one of {format_names(names)}, as in {path.name}:{names[0]}" if names else "it has only one"
        raise ValueError(f"cannot tell which state dict of {path} to use; {choices}")
    stored = _strip_wrapper_prefixes(state_dicts[chosen], model.state_dict())
    if problems := _list_mismatches(model, stored):
        pretrained = next((module for module in model.modules() if is_transformers_model(module)), None)
        holds_all = pretrained is not None and len(pretrained.state_dict()) == len(model.state_dict())
        if not (pretrained and holds_all and (renamed := _rename_with_transformers(pretrained, stored))):
            raise ValueError(f"the weights in {path} do not match the model: {'; '.join(problems)}")
        model, stored = pretrained, renamed
    model.load_state_dict(stored, strict=False)
    others = [name for name in state_dicts if not key and name != chosen and _AVERAGED_KEY.search(name)]
    return tuple(f"{chosen} was loaded; for the averaged weights, give --weights {path.name}:{name}" for name in others)


def is_transformers_model(model: object) -> bool:
    return any(model_class.__name__ == "PreTrainedModel" for model_class in type(model).__mro__)


def _rename_with_transformers(model: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict that transformers builds from `stored`, whose keys it may rename. Empty unless it fits."""
    with contextlib.suppress(RuntimeError, ValueError):
        loaded, info = type(model).from_pretrained(
            None, config=copy.deepcopy(model.config), state_dict=dict(stored), output_loading_info=True
        )
        if not any(info.values()):
            return loaded.state_dict()
    return {}


def _list_mismatches(model: nn.Module, stored: Mapping[str, Tensor]) -> list[str]:
    model_state = model.state_dict(keep_vars=True)
    # safetensors keeps one name of a tied weight, and old checkpoints lack BatchNorm's counter.
    loaded_ids = {id(model_state[name]) for name in stored if name in model_state}
    missing = [
        name
        for name in model_state
        if id(model_state[name]) not in loaded_ids and not name.endswith("num_batches_tracked")
    ]
    unexpected = [name for name in stored if name not in model_state]
    mismatched = [
        f"{name} is {tuple(stored[name].shape)} in the file and {tuple(model_state[name].shape)} in the model"
        for name in stored
        if name in model_state
        and not nn.parameter.is_lazy(model_state[name])
        and stored[name].shape != model_state[name].shape
    ]
    return [
        f"{prefix}{names[0]}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
        for prefix, names in (("", mismatched), ("the file lacks ", missing), ("the model has no ", unexpected))
        if names
    ]


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"the weights file {path} does not exist")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_PLAIN_TYPES):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is not a plain checkpoint, and loading it could run code. "
            "If you trust it, load it yourself and save it with torch.save(model.state_dict(), ...)"
        ) from error
    except Exception as error:  # Each reader raises its own errors on a corrupt file.
        raise ValueError(f"cannot read the weights in {path}: {summarize_error(error)}") from error


def _find_state_dicts(content: Any, key: str = "", depth: int = 3) -> dict[str, dict[str, Tensor]]:
    """Each mapping of names to tensors in `content`, by its dotted key. Those under the usual keys come first."""
    if not (isinstance(content, Mapping) and content and depth):
        return {}
    if all(isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()):
        return {key: dict(content)}
    names = dict.fromkeys([*_STATE_DICT_KEYS, *(name for name in content if isinstance(name, str))])
    nested = (_find_state_dicts(content.get(name), f"{key}.{name}".lstrip("."), depth - 1) for name in names)
    return {name: state for found in nested for name, state in found.items()}


def _is_usual_key(key: str) -> bool:
    return set(key.split(".")) <= set(_STATE_DICT_KEYS)


def _strip_wrapper_prefixes(stored: dict[str, Tensor], model_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Strip as many wrapper prefixes as maximizes the number of keys that match `model_state`."""
    variants = [stored]
    while prefix := next((p for p in _WRAPPER_PREFIXES if all(name.startswith(p) for name in variants[-1])), None):
        variants.append({name.removeprefix(prefix): tensor for name, tensor in variants[-1].items()})
    return max(variants, key=lambda variant: len(variant.keys() & model_state.keys()))
