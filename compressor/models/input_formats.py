"""Finds, by trial, the dtypes, shapes and preprocessing in which a model accepts a dataset."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from onnxpress.compressor.data.image_processors import holds_uint8_array
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.graph.flat_model import FlatModel, UnknownOutput, run_example
from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.compressor.models.loading import LoadedModel
from onnxpress.runtime.data.dataset import (
    Dataset,
    concatenate_batches,
    concatenate_padded,
    convert_to_input_specs,
    split_indices,
)
from onnxpress.runtime.data.preprocessing import NO_RESIZING, Preprocessing, are_pixels, list_layouts
from onnxpress.runtime.tensor_spec import TensorSpec

INSPECTED_SAMPLE_COUNT = 16  # The samples from which dtypes and output kinds are inferred.
_MAX_FLOAT32_ERROR = 1e-3  # Relative to an output's deviation. Beyond it, float64 inputs and tensors are kept.


DataOrigin = Literal["random", "images", "arrays"]


@dataclass(frozen=True)
class InputFormat:
    specs: list[TensorSpec]
    preprocessing: Preprocessing | None
    is_text: bool = False


def find_input_format(
    model: FlatModel, loaded: LoadedModel, dataset: Dataset, options: InputOptions, origin: DataOrigin
) -> tuple[InputFormat, Inputs]:
    """The most likely format that the model runs on, and an example batch in it."""
    inputs, shapes = dataset.read_typical_batch().inputs, get_declared_shapes(loaded, options)
    data_shapes = [x.shape[1:] for x in inputs]
    shapes_agree = shapes in (data_shapes, list_layouts(data_shapes[0])[:1]) or inputs[0].dtype == np.uint8
    if options.shape and origin == "arrays" and not (shapes_agree or dataset.shapes or dataset.is_per_call):
        raise ValueError(f"--input-shape gives samples of {shapes}, but the data's are {data_shapes}")

    ambiguity, is_image = None, holds_uint8_array(dataset)
    if is_image and not (origin == "images" or loaded.preprocessing or options.mean or options.std):
        try:
            is_image = are_pixels(dataset.read_spread().inputs[0])
        except ValueError as error:  # It matters only if the model takes floats.
            is_image, ambiguity = False, error
    if is_image and dataset.is_per_call:
        is_image, ambiguity = False, ValueError("the model takes floats, but the files hold uint8; save its own inputs")
    failures = []
    for input_format in _generate_input_formats(loaded, options, dataset, inputs, origin == "random", is_image):
        converted = convert_to_input_specs(dataset, input_format.specs, input_format.preprocessing)
        example_inputs = tuple(map(torch.tensor, converted.read_typical_batch().inputs))
        for batch_size in [1] if dataset.is_per_call else _list_batch_sizes(options):
            batch = tuple(x[torch.arange(batch_size) % len(x)] for x in example_inputs)
            try:
                run_example(model, batch)
            except ValueError as error:
                failures.append(error)
            else:
                if ambiguity and batch[0].is_floating_point():
                    raise ambiguity
                return input_format, batch
    raise ambiguity or next((error for error in failures if isinstance(error, UnknownOutput)), failures[0])


def get_declared_shapes(loaded: LoadedModel, options: InputOptions) -> list[tuple[int, ...]]:
    """The sample shapes that the user or the model declares."""
    return options.get_sample_shapes() or [shape for _, _, shape in loaded.inputs]


def make_preprocessing(loaded: LoadedModel, options: InputOptions, shape: tuple[int, ...]) -> Preprocessing:
    """The model's own preprocessing for images of `shape`, with the user's overrides."""
    fields = dict(loaded.preprocessing or {})
    if len(fields.get("mean", ())) > 1 and not _matches_model_images(shape, loaded):
        raise ValueError(f"the model does not accept input of shape {shape}; it takes {fields['shape']}")
    overrides = {"mean": options.mean, "std": options.std}
    fields |= {name: tuple(values) for name, values in overrides.items() if values}
    fields["shape"] = shape
    return Preprocessing(**fields)


def _list_batch_sizes(options: InputOptions) -> list[int]:
    """Two samples, which trace with a dynamic batch axis, and then the sizes that the model's code may require."""
    stated_batch_size = np.ravel(options.shape[0])[0] if options.shape else 1
    return list(dict.fromkeys((2, int(stated_batch_size), 1)))


def _generate_input_formats(
    loaded: LoadedModel,
    options: InputOptions,
    dataset: Dataset,
    inputs: Sequence[np.ndarray],
    is_synthetic: bool,
    is_image: bool,
) -> Iterator[InputFormat]:
    """The formats to try, most likely first."""
    first_shape, is_single_input = inputs[0].shape[1:], len(inputs) == 1
    names, shapes = list(map(str, dataset.input_names)), get_declared_shapes(loaded, options)

    def make_format(dtypes: Sequence[str], preprocessing: Preprocessing | None = None) -> InputFormat:
        sizes: list[tuple[int | None, ...]] = [preprocessing.shape] if preprocessing else [x.shape[1:] for x in inputs]
        is_text = bool(options.tokenizer or loaded.tokenizer) and len(first_shape) == 1 and len(set(sizes)) == 1
        if is_text or dataset.shapes:
            sizes = [(None,) * len(size) for size in sizes]
        specs = [TensorSpec(name, dtype, (None, *size)) for name, dtype, size in zip(names, dtypes, sizes, strict=True)]
        return InputFormat(specs, preprocessing, is_text)

    def make_image_format(shape: tuple[int, ...]) -> InputFormat:
        recipe = make_preprocessing(loaded, options, shape)
        return make_format(["float32"], replace(recipe, crop_mode=NO_RESIZING) if dataset.shapes else recipe)

    if is_image:
        layouts = list_layouts(first_shape)
        declared = [shape for shape in shapes if shape in layouts or options.shape]
        yield from map(make_image_format, declared or layouts)
    elif options.mean or options.std:
        if not is_synthetic:
            raise ValueError("--mean and --std apply to images and uint8 arrays; float arrays are used as they are")
        yield make_image_format(shapes[0])
    elif is_single_input and _matches_model_images(first_shape, loaded):
        yield make_image_format(first_shape)
    yield make_format(["float32" if x.dtype.kind == "f" else x.dtype.name for x in inputs])
    yield make_format([{"f": "float32", "b": "bool"}.get(x.dtype.kind, "int64") for x in inputs])
    yield make_format(["float32"] * len(inputs))
    if is_single_input and len(first_shape) == 3 and (transposed := list_layouts(first_shape)[0]) != first_shape:
        is_known = _matches_model_images(transposed, loaded)
        preprocessing = make_preprocessing(loaded, options, transposed) if is_known else None
        yield InputFormat([TensorSpec(names[0], "float32", (None, *transposed))], preprocessing)


def _matches_model_images(shape: tuple[int, ...], loaded: LoadedModel) -> bool:
    """Whether the model declares an image shape that differs from `shape` at most in height and width."""
    if not loaded.preprocessing:
        return False
    declared = loaded.preprocessing["shape"]
    return (len(shape), shape[:1]) == (len(declared), declared[:1])


def run_on_spread_samples(
    model: FlatModel, dataset: Dataset, batch_size: int, sample_count: int
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The model's outputs on about `sample_count` evenly spaced samples, and their labels. Strings count as class 0."""
    indices = np.linspace(0, dataset.sample_count - 1, batch_size * math.ceil(sample_count / batch_size)).astype(int)
    batches = [dataset.match_labels(dataset.read(part)) for part in split_indices(indices, batch_size)]
    results = [run_example(model, tuple(map(torch.tensor, batch.inputs))) for batch in batches]
    outputs = {name: concatenate_padded([np.atleast_1d(y[name].numpy()) for y in results]) for name in results[0]}
    return outputs, np.zeros(len(indices)) if dataset.string_labels else concatenate_batches(batches).labels


def find_float64_model(
    loaded: LoadedModel,
    model: FlatModel,
    raw: Dataset,
    input_format: InputFormat,
    float32_outputs: Mapping[str, np.ndarray],
    example_inputs: Inputs,
    is_trained: bool,
    sample_count: int,
) -> tuple[FlatModel, InputFormat] | None:
    """The model and format in the caller's own float64 dtypes, if float32 would change the outputs."""
    specs = [
        replace(spec, dtype="float64") if spec.dtype == "float32" and x.dtype == np.float64 else spec
        for spec, x in zip(input_format.specs, raw.read_head(1).inputs, strict=True)
    ]
    tensors = itertools.chain(loaded.module.parameters(), loaded.module.buffers())
    if not is_trained and any(tensor.dtype == torch.float64 for tensor in tensors):
        keyword_names = [None if model.calling_convention == "position" else name for name in model.input_names]
        model = FlatModel(loaded.module, keyword_names, True, model.options)
    elif specs == input_format.specs:
        return None
    try:
        dataset = convert_to_input_specs(raw, specs, input_format.preprocessing)
        outputs, _ = run_on_spread_samples(model, dataset, len(example_inputs[0]), sample_count)
    except ValueError:  # The usual case: a float32 model, and data in NumPy's default dtype.
        return None
    for name, y in outputs.items():
        actual, expected = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (float32_outputs[name], y))
        scale = expected.std(0).mean() or np.abs(expected).mean()
        if actual.shape != expected.shape or np.abs(actual - expected).mean() > _MAX_FLOAT32_ERROR * scale:
            return model, replace(input_format, specs=specs)
    return None
