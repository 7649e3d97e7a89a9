"""Prepares a dataset for a finished file, from the file's metadata."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxpress.compressor.data.audio import is_audio_processor
from onnxpress.compressor.data.image_processors import ImagePipeline, holds_uint8_array
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import DataSource, convert_source, make_scaling_recipe, open_data, resolve_recipe
from onnxpress.compressor.data.tokenization import override_tokenizer
from onnxpress.compressor.optional_dependencies import is_installed
from onnxpress.runtime.data.calls import convert_to_calls, convert_to_rows, has_independent_rows
from onnxpress.runtime.data.class_order import infer_classes
from onnxpress.runtime.data.dataset import Batch, Dataset, convert_to_input_specs
from onnxpress.runtime.data.images import ImageDirectory
from onnxpress.runtime.data.preprocessing import Preprocessing
from onnxpress.runtime.inference.adapters import adapt_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata, Processor
from onnxpress.runtime.metrics.evaluation import run_batch
from onnxpress.runtime.metrics.output_kinds import CLASS_KINDS
from onnxpress.runtime.tensor_spec import BATCH, TensorSpec, find_batch_axes


def open_data_for_session(
    session: Session,
    data: DataSource,
    options: InputOptions | None = None,
    metadata: Metadata | None = None,
    reference: Session | None = None,
) -> Dataset:
    """Open `data` in the session's input format, in dtypes wide enough for `reference` too, and encode its labels.

    `options` override what `metadata` records.
    """
    other_specs = (reference or session).inputs
    if len(other_specs) != len(session.inputs):
        raise ValueError(f"the two files have {len(session.inputs)} and {len(other_specs)} inputs")
    specs = [
        spec if spec.dtype == other.dtype else replace(spec, dtype=np.promote_types(spec.dtype, other.dtype).name)
        for spec, other in zip(session.inputs, other_specs, strict=True)
    ]
    options, metadata = options or InputOptions(), metadata or Metadata.from_properties(session.metadata)
    dataset, metadata = bind_data(session, specs, data, options, metadata)
    if not dataset.string_labels:
        return dataset
    session = adapt_session(session, dataset.is_per_call)
    return dataset.encode_labels(
        options.read_class_names() or metadata.classes or _infer_classes(session, metadata, dataset)
    )


def bind_data(
    session: Session, specs: Sequence[TensorSpec], data: DataSource, options: InputOptions, metadata: Metadata
) -> tuple[Dataset, Metadata]:
    """`data` in the format of `specs`, and `metadata` with the tokenizer and preprocessing that were applied."""
    metadata = replace(metadata, tokenizer=override_tokenizer(metadata.tokenizer, options.tokenizer))
    batch_axes = {spec.name: axis for spec, axis in zip(specs, find_batch_axes(specs), strict=True)}
    declared = {name: {axis: BATCH} for name, axis in batch_axes.items() if axis is not None}
    source = open_data(
        data, list(batch_axes), len(specs), replace(options, dynamic_axes=options.dynamic_axes or declared), metadata
    )
    if isinstance(source, Dataset) and source.is_per_call:
        call_specs = [replace(spec, shape=(None, *spec.shape)) for spec in specs]
        calls = convert_to_input_specs(source, call_specs, None)
        if metadata.is_per_call or not has_independent_rows(calls, partial(run_call, session)):
            return calls, metadata
        source = convert_to_rows(calls)
    if metadata.embedded_preprocessing:
        return _read_pixels(source, metadata.embedded_preprocessing), metadata
    recipe, processor = metadata.preprocessing, metadata.processor
    if recipe and not is_installed("transformers"):  # The recipe differs from the processor by rounding only.
        processor = None
    if (options.mean or options.std or options.shape) and not is_audio_processor(processor):
        recipe, processor = _override_preprocessing(source, specs[0], recipe, processor, options)
    recipe = resolve_recipe(source, specs[0], recipe, processor)
    dataset = convert_source(source, specs, recipe, processor)
    metadata = replace(metadata, preprocessing=recipe, processor=processor)
    return convert_to_calls(dataset) if metadata.is_per_call else dataset, metadata


def _read_pixels(source: Dataset | ImageDirectory, recipe: Preprocessing) -> Dataset:
    """uint8 images (N, H, W, C), at their own sizes."""
    if isinstance(source, ImageDirectory):
        return source.to_dataset(recipe.convert_to_pixels, has_fixed_shape=False)
    if not holds_uint8_array(source) or source.read_head(1).inputs[0].ndim not in (3, 4):
        raise ValueError("a file with embedded preprocessing takes image files, or uint8 arrays of images")

    def read(indices: np.ndarray) -> Batch:
        (pixels,), labels = source.read(indices)
        pixels = pixels[..., None] if pixels.ndim == 3 else pixels
        return Batch((pixels if pixels.shape[3] == recipe.shape[0] else np.moveaxis(pixels, 1, 3),), labels)

    return replace(source, read=read)


def _override_preprocessing(
    source: Dataset | ImageDirectory,
    spec: TensorSpec,
    recipe: Preprocessing | None,
    processor: Processor | None,
    options: InputOptions,
) -> tuple[Preprocessing | None, Processor | None]:
    if processor:
        pipeline = ImagePipeline.probe(processor, options)
        return pipeline.recipe, pipeline.processor
    if isinstance(source, Dataset) and not (recipe or holds_uint8_array(source)):
        return None, None
    if shapes := options.get_sample_shapes():
        recipe = replace(recipe or Preprocessing((1,)), shape=shapes[0])
    elif not recipe:
        recipe = make_scaling_recipe(spec)
    return replace(recipe, mean=tuple(options.mean or recipe.mean), std=tuple(options.std or recipe.std)), None


def run_call(session: Session, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return session([np.array(x, spec.dtype) for x, spec in zip(inputs, session.inputs, strict=True)])


def _infer_classes(session: Session, metadata: Metadata, dataset: Dataset) -> tuple[str, ...] | None:
    scores = [spec for spec in session.outputs if metadata.outputs.get(spec.name) in CLASS_KINDS]
    scores = scores or [spec for spec in session.outputs if len(spec.shape) == 2 and spec.name not in metadata.outputs]
    class_count = scores[0].shape[1] if scores else None
    if not class_count:
        return None
    index = session.outputs.index(scores[0])
    # A single score stands for two classes.
    classes = infer_classes(dataset, max(class_count, 2), lambda x: int(run_batch(session, x)[index].argmax()))
    if classes is None and class_count > 1:
        raise ValueError(
            f"{dataset.string_labels} and the model {class_count} classes, "
            "so their indices are unknown; list the model's classes in a file and give --classes"
        )
    return classes
