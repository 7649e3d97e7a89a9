"""Resolves a MODEL argument to an `nn.Module`, with what its source declares about inputs and outputs."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onnxpress.compressor.data.image_processors import describe_timm_transform
from onnxpress.compressor.models import hugging_face
from onnxpress.compressor.models.checkpoints import load_weights
from onnxpress.compressor.models.zoo import get_architecture
from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.compressor.tickets.module_edits import ModuleEdit
from onnxpress.compressor.user_code import import_object
from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metadata import Processor, Tokenizer


@dataclass(frozen=True)
class LoadedModel:
    """A model and its declared conventions.

    Attributes:
        inputs: For each input: its keyword (None if positional), its dtype, and the shape of one sample.
        preprocessing: Its image preprocessing, as fields of `Preprocessing`.
        output_kind: Such as `scores` or `embedding`.
        origin: Its spec, independent of the working directory, and the directory to import that from.
        edits, masks: The changes that a run has made to the spec's model.
        tokenizer: For a text model. Its name is empty if only the settings are known.
        outputs: The names of the outputs to keep, or none for all.
        dynamic_axes: Those of its task, by input name.
        processor: Its library's preprocessing, from which `prepare_model` derives `preprocessing`.
        columns: The columns of the table that it was trained on.
    """

    module: nn.Module
    inputs: tuple[tuple[str | None, str, tuple[int, ...]], ...] = ()
    preprocessing: Mapping[str, Any] | None = None
    classes: tuple[str, ...] | None = None
    output_kind: str | None = None
    notes: tuple[str, ...] = ()
    origin: tuple[str | None, str | None] = (None, None)
    edits: tuple[ModuleEdit, ...] = ()
    masks: Mapping[str, torch.Tensor] = field(default_factory=dict)
    training_defaults: Mapping[str, Any] = field(default_factory=dict)
    is_untrained: bool = False
    tokenizer: Tokenizer | None = None
    processor: Processor | None = None
    outputs: Sequence[str] = ()
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None


def load_model(model: nn.Module | str, weights: str | Path | None = None) -> LoadedModel:
    """Build the model that a spec names, or describe an existing module."""
    if isinstance(model, nn.Module):
        if weights:
            raise ValueError("weights= goes with a model spec; load them into your module yourself")
        return _describe_module(model)
    loaded = replace(_describe_module(build_model(model, pretrained=not weights)), origin=resolve_spec(model))
    if model.startswith("zoo:"):
        architecture = get_architecture(model.removeprefix("zoo:"))
        loaded = replace(
            loaded,
            inputs=((None, "float32", architecture.preprocessing["shape"]),),
            preprocessing=architecture.preprocessing,
        )
        loaded = replace(
            loaded, output_kind="scores", training_defaults=architecture.training_defaults, is_untrained=not weights
        )
    return replace(loaded, notes=load_weights(loaded.module, weights)) if weights else loaded


def build_model(spec: str, pretrained: bool, directory: Path | None = None) -> nn.Module:
    scheme, _, name = spec.partition(":")
    if scheme == "timm":
        return _load_timm_model(name, pretrained)
    if scheme == "zoo":
        return get_architecture(name).build()
    if scheme == "hf":
        return hugging_face.load_pretrained(name)
    module = import_object(spec, nn.Module, directory)
    if not isinstance(module, nn.Module):
        raise ValueError(f"{spec} gives a {type(module).__name__}, not a torch.nn.Module")
    return module


def resolve_spec(spec: str) -> tuple[str, str | None]:
    """`spec` with absolute paths, and the directory that a `package.module:name` is imported from."""
    source, _, name = spec.rpartition(":")
    if source.endswith(".py"):
        return f"{Path(source).resolve()}:{name}", None
    if source == "hf" and Path(name).is_dir():
        return f"hf:{Path(name).resolve()}", None
    return spec, str(Path.cwd()) if runs_user_code(spec) else None


def runs_user_code(spec: str) -> bool:
    return not spec.startswith(("timm:", "hf:", "zoo:"))


def count_input_channels(module: nn.Module) -> int | None:
    """The input channel count of the module's first 2-D convolution."""
    return next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)


def _load_timm_model(name: str, pretrained: bool) -> nn.Module:
    timm = import_extra("timm")
    try:
        return timm.create_model(name, pretrained=pretrained)
    except Exception as error:  # An unknown name, or any of the hub's failures.
        raise ValueError(f"timm cannot load {name}: {summarize_error(error)}") from error


def _describe_module(module: nn.Module) -> LoadedModel:
    if (fields := hugging_face.describe_model(module)) is not None:
        return LoadedModel(module, **fields)
    config = getattr(module, "pretrained_cfg", None)
    if not isinstance(config, Mapping) or "timm" not in sys.modules:
        return LoadedModel(module)
    timm_data = importlib.import_module("timm.data")
    image_config = timm_data.resolve_model_data_config(module)
    if count_input_channels(module) not in (None, image_config["input_size"][0]):
        return LoadedModel(module)  # The stem was replaced, so the pretrained config no longer applies.
    loaded = LoadedModel(module, processor=describe_timm_transform(image_config))
    if not hasattr(module, "get_classifier"):
        return loaded
    head = module.get_classifier()  # type: ignore[operator]
    if isinstance(head, nn.Identity):
        return replace(loaded, output_kind="embedding")
    class_count = len(head.weight) if isinstance(getattr(head, "weight", None), torch.Tensor) else module.num_classes
    classes = None
    if class_count == config.get("num_classes"):
        subset = timm_data.infer_imagenet_subset(module)
        classes = config.get("label_names") or (subset and timm_data.ImageNetInfo(subset).label_names())
    return replace(
        loaded, classes=tuple(classes) if classes else None, output_kind="scores" if class_count != 1 else None
    )
