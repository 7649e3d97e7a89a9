"""Binds a model to a dataset: its calling convention, input format and dynamic axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.graph.flat_model import CallOptions, FlatModel, run_example
from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.compressor.models.input_formats import (
    INSPECTED_SAMPLE_COUNT,
    DataOrigin,
    find_float64_model,
    find_input_format,
    run_on_spread_samples,
)
from onnxpress.compressor.models.loading import LoadedModel
from onnxpress.compressor.models.signature import resolve_dynamic_axes
from onnxpress.runtime.data.calls import convert_to_rows, has_independent_rows
from onnxpress.runtime.data.dataset import Dataset, convert_to_input_specs
from onnxpress.runtime.data.preprocessing import Preprocessing
from onnxpress.runtime.tensor_spec import TensorSpec


@dataclass(frozen=True)
class BoundModel:
    """A model that runs on `dataset`, and its `outputs` and `labels` on a few samples."""

    model: FlatModel
    dataset: Dataset
    specs: list[TensorSpec]
    preprocessing: Preprocessing | None
    example_inputs: Inputs
    outputs: dict[str, np.ndarray]
    labels: np.ndarray | None


def bind_model(
    loaded: LoadedModel, raw: Dataset, options: InputOptions, origin: DataOrigin, is_trained: bool
) -> BoundModel:
    """Find the way in which the model accepts `raw`."""
    call_options = CallOptions(options.constants or {}, loaded.outputs)
    model = FlatModel(loaded.module, raw.input_names, options=call_options)
    raw = replace(raw, input_names=model.input_names, columns=loaded.columns or raw.columns)
    is_batch_first = not any(map(options.get_batch_axis, model.input_names))
    if raw.is_per_call and is_batch_first and has_independent_rows(raw, partial(_run_on_arrays, model)):
        raw = convert_to_rows(raw)
    elif not raw.is_per_call and not is_batch_first:
        raise ValueError("a batch axis other than the first needs tensors, an .npz file or a directory of those")
    model.options = replace(call_options, is_per_call=raw.is_per_call)

    input_format, example_inputs = find_input_format(model, loaded, raw, options, origin)
    dataset = convert_to_input_specs(raw, input_format.specs, input_format.preprocessing)
    # Padded samples are costly, and a known kind of output needs no evidence.
    sample_count = len(example_inputs[0]) if dataset.shapes and loaded.output_kind else INSPECTED_SAMPLE_COUNT
    outputs, labels = run_on_spread_samples(model, dataset, len(example_inputs[0]), sample_count)
    if origin != "random" and (
        wide := find_float64_model(loaded, model, raw, input_format, outputs, example_inputs, is_trained, sample_count)
    ):
        model, input_format = wide
        dataset = convert_to_input_specs(raw, input_format.specs, input_format.preprocessing)
        indices = np.arange(len(example_inputs[0])) % dataset.sample_count
        example_inputs = tuple(map(torch.tensor, dataset.read(indices).inputs))

    declared = {name: axes for name, axes in loaded.dynamic_axes.items() if name in model.input_names}
    if input_format.is_text:
        declared = {name: {1: "sequence"} for name in model.input_names}

    axes = resolve_dynamic_axes(model, dataset, example_inputs, declared | dict(options.dynamic_axes or {}))
    specs = [
        replace(spec, shape=tuple(None if not i or i in names else n for i, n in enumerate(x.shape)), axis_names=names)
        for spec, x, names in zip(input_format.specs, example_inputs, axes, strict=True)
    ]
    return BoundModel(model, dataset, specs, input_format.preprocessing, example_inputs, outputs, labels)


def takes_token_ids(specs: Sequence[TensorSpec]) -> bool:
    return specs[0].shape == (None, None) and specs[0].dtype.startswith("int") and 0 in specs[0].axis_names


def _run_on_arrays(model: FlatModel, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    tensors = (torch.tensor(np.array(x, np.float32 if x.dtype.kind == "f" else None)) for x in inputs)
    return [y.numpy() for y in run_example(model, tuple(tensors)).values()]
