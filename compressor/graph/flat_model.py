"""A private copy of the user's model that takes and returns flat tuples of tensors."""

import annotationlib
import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.runtime.messages import format_names, summarize_error


@dataclass(frozen=True)
class CallOptions:
    """How a model is called, beyond its inputs.

    Attributes:
        constants: Keyword arguments that are not tensors.
        outputs: The names of the outputs to keep, or none for all.
        is_per_call: Every input gets a leading axis of size 1, so that a whole call is one sample.
    """

    constants: Mapping[str, object] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    is_per_call: bool = False


class FlatModel(nn.Module):
    """A private float32 copy of a model, in eval mode, that takes and returns flat tuples of tensors.

    Args:
        model: The caller's model, which is not modified.
        keyword_names: One per input. Named inputs are passed by keyword, or as one dict to a `forward` with one
            parameter; inputs named None are passed by position. A dotted name is a path into lists and dicts.
        keeps_dtypes: Do not convert to float32.
    """

    def __init__(
        self,
        model: nn.Module,
        keyword_names: Sequence[str | None],
        keeps_dtypes: bool = False,
        options: CallOptions | None = None,
    ) -> None:
        super().__init__()
        self.model = copy_model(model).eval().cpu().requires_grad_(False)
        self.notes = [
            f"{str(dtype).removeprefix('torch.')} weights were converted to float32"
            for dtype in dict.fromkeys(p.dtype for p in model.parameters() if p.is_floating_point())
            if dtype != torch.float32 and not keeps_dtypes
        ]
        self.model = self.model if keeps_dtypes else self.model.float()
        self.options = options or CallOptions()
        self.input_names, self.calling_convention = _bind_inputs(self.model, keyword_names, self.options.constants)
        self._create_fresh_model = partial(_copy_sharing_parameters, _copy_sharing_parameters(self.model))

    def reset(self) -> None:
        """Undo what calls have changed. BigBird, for one, switches its attention for good after a short text."""
        self.model = self._create_fresh_model()

    def run_fresh(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The outputs that the caller's own module gives on its first call."""
        self.reset()
        return self(*inputs)

    def call(self, model: nn.Module, inputs: Inputs) -> Any:
        """Call `model`, which has this model's signature, on `inputs`."""
        constants = self.options.constants
        if self.calling_convention == "position":
            return model(*inputs, **constants)
        named = _nest_values(dict(zip(self.input_names, inputs, strict=True)))
        return model(**named, **constants) if self.calling_convention == "keyword" else model(named, **constants)

    def compute_named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        result = self.call(self.model, tuple(x.squeeze(0) for x in inputs) if self.options.is_per_call else inputs)
        outputs = {f"{name}_out" if name in self.input_names else name: y for name, y in flatten_outputs(result)}
        if unknown := [name for name in self.options.outputs if name not in outputs]:
            raise UnknownOutput(f"--outputs names {unknown[0]}, but the model gives {format_names(list(outputs), 20)}")
        return {name: outputs[name] for name in self.options.outputs or outputs}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute_named_outputs(*inputs).values())


class UnknownOutput(ValueError):
    """`--outputs` names an output that the model lacks."""


def _nest_values(values: Mapping[str, Any]) -> Any:
    """Nested lists and dicts, from values by dotted path."""
    if "" in values:
        return values[""]
    children: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        key, _, rest = path.partition(".")
        children.setdefault(key, {})[rest] = value
    nested = {key: _nest_values(child) for key, child in children.items()}
    indices = [str(index) for index in range(len(nested))]
    return [nested[index] for index in indices] if set(indices) == set(nested) else nested


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy of a user's model, without any data-parallel or `torch.compile` wrapper."""
    _check_finite_weights(model)
    return copy.deepcopy(_unwrap_model(model), _clone_computed_tensors(model))


def _copy_sharing_parameters(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, _clone_computed_tensors(model) | {id(p): p for p in model.parameters()})


def _clone_computed_tensors(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which rejects the non-leaf tensors that torch.nn.utils.prune and weight_norm leave."""
    return {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }


def run_example(model: FlatModel, example_inputs: Inputs) -> dict[str, Tensor]:
    """The model's outputs on `example_inputs`. Raises a `ValueError` that names the rejected shapes."""
    try:
        with torch.no_grad():
            return model.compute_named_outputs(*(tensor.clone() for tensor in example_inputs))
    except UnknownOutput:
        raise
    except Exception as error:  # A model's own code can raise anything.
        start = int(model.options.is_per_call)
        shapes = ", ".join(f"{tuple(t.shape[start:])} {str(t.dtype).removeprefix('torch.')}" for t in example_inputs)
        raise ValueError(f"the model does not accept input of shape {shapes}: {summarize_error(error)}") from error


def _unwrap_model(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_model(model.module)
    compiled_from = model._modules.get("_orig_mod")
    return model if compiled_from is None else _unwrap_model(compiled_from)


def _check_finite_weights(model: nn.Module) -> None:
    # Buffers may hold infinities on purpose, as attention masks do.
    invalid_names = [name for name, tensor in model.named_parameters() if not tensor.isfinite().all()]
    invalid_names += [name for name, tensor in model.named_buffers() if tensor.isnan().any()]
    if invalid_names:
        suffix = f" and {len(invalid_names) - 1} more" if len(invalid_names) > 1 else ""
        raise ValueError(f"the model's weights hold NaN or infinite values: {invalid_names[0]}{suffix}")


def get_forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The parameters of `forward`. Annotations stay unevaluated, since they may name type-checking imports."""
    return inspect.signature(model.forward, annotation_format=annotationlib.Format.FORWARDREF).parameters


def _bind_inputs(
    model: nn.Module, keyword_names: Sequence[str | None], constants: Collection[str]
) -> tuple[tuple[str, ...], str]:
    """The input names, and the calling convention of `forward`: `position`, `keyword` or `dict`."""
    parameters = get_forward_parameters(model).values()
    parameter_names = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if unknown := [name for name in constants if name not in parameter_names and not takes_any_keyword]:
        raise ValueError(f"--constant names {unknown[0]}, but the model takes {', '.join(parameter_names)}")
    follows_constant = any(name in constants for name in parameter_names[: len(keyword_names)])
    parameter_names = [name for name in parameter_names if name not in constants]
    names = tuple(name for name in keyword_names if name is not None)
    if not names and follows_constant:
        names = tuple(parameter_names[: len(keyword_names)])
    elif (
        not names
        and len(parameter_names) == 1 < len(keyword_names)
        and all(p.kind is not p.VAR_POSITIONAL for p in parameters)
    ):
        names = tuple(f"{parameter_names[0]}.{index}" for index in range(len(keyword_names)))
    if not names:
        return tuple(
            parameter_names[i] if i < len(parameter_names) else f"input_{i}" for i in range(len(keyword_names))
        ), "position"
    if {name.partition(".")[0] for name in names} <= set(parameter_names) or takes_any_keyword:
        return names, "keyword"
    if len(parameter_names) == 1:
        return names, "dict"
    raise ValueError(
        f"the data's arrays are named {', '.join(names)}, but the model takes {', '.join(parameter_names)}"
    )


def flatten_outputs(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a model's result, named by its path of keys and indices."""
    if isinstance(value, Tensor):
        yield path or "output", value
        return
    if isinstance(value, Mapping):
        children = dict(value)
    elif hasattr(value, "_asdict"):
        children = value._asdict()
    elif is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, tuple | list):
        children = dict(enumerate(value))
        path = path or "output"
    else:
        return
    for key, child in children.items():
        yield from flatten_outputs(child, f"{path}_{key}" if path else str(key))
