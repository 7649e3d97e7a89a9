"""Structural edits to a module, as plain data that a RUN directory stores and replays."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

ModuleEdit = Mapping[str, Any]
"""`module` names a submodule. `sizes` holds its changed integer attributes, and `shapes` its new tensor shapes."""


def diff_structure(before: nn.Module, after: nn.Module) -> list[ModuleEdit]:
    """The edits that resize `before` to the structure of `after`."""
    edits: list[ModuleEdit] = []
    for name, module in after.named_modules():
        old = before.get_submodule(name)
        sizes = {key: x for key, x in vars(module).items() if type(x) is int and x != vars(old).get(key)}
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        shapes = {key: list(x.shape) for key, x in tensors if x.shape != getattr(old, key).shape}
        if sizes or shapes:
            edits.append({"module": name, "sizes": sizes, "shapes": shapes})
    return edits


def apply_edits(model: nn.Module, edits: Iterable[ModuleEdit]) -> None:
    """Resize `model` in place. Resized tensors are zero until weights are loaded."""
    for edit in edits:
        try:
            module = model.get_submodule(edit["module"])
            for key, size in edit["sizes"].items():
                if type(getattr(module, key)) is not int:
                    raise AttributeError(f"{key} is not a size")
                setattr(module, key, int(size))
            for key, shape in edit["shapes"].items():
                tensor = getattr(module, key)
                if any(new > old for new, old in zip(shape, tensor.shape, strict=True)):
                    raise ValueError(f"{key} is {tuple(tensor.shape)}, which cannot shrink to {tuple(shape)}")
                tensor.data = torch.zeros(shape, dtype=tensor.dtype)
        except (AttributeError, ValueError) as error:
            raise ValueError(f"the model no longer has the {edit['module']} that the run resized: {error}") from error
