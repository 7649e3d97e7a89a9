"""Opens a data argument of any supported type."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnxpress.compressor.data import audio
from onnxpress.compressor.data.audio import is_audio_processor
from onnxpress.compressor.data.image_processors import convert_images, holds_uint8_array
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.tokenization import tokenize_table
from onnxpress.runtime.data import arrays, table_formats
from onnxpress.runtime.data.calls import make_sliced_dataset
from onnxpress.runtime.data.dataset import Batch, Dataset, convert_to_input_specs
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.data.images import ImageDirectory, list_image_suffixes
from onnxpress.runtime.data.preprocessing import NO_RESIZING, Preprocessing, are_pixels, list_layouts
from onnxpress.runtime.data.tables import ColumnRoles, Table
from onnxpress.runtime.metadata import Metadata, Processor
from onnxpress.runtime.tensor_spec import TensorSpec

DataSource = Any
"""A path, `file.py:name`, an array or tensor, a tuple or dict of them, a `Dataset` or a `DataLoader`."""


def open_data(
    data: DataSource,
    input_names: Sequence[str],
    required_count: int,
    options: InputOptions,
    known: Metadata,
) -> Dataset | ImageDirectory:
    """Open `data` for a model with arguments `input_names`, of which the first `required_count` have no default.

    Args:
        known: The model's tokenizer, processor and feature columns.
    """

    def slice_arrays(names: tuple[str | None, ...], batch: Batch) -> Dataset:
        argument_names = (name or default for name, default in zip(names, [*input_names, *names], strict=False))
        axes = [options.get_batch_axis(name or "") for name in argument_names]
        if any(axis is not None and not 0 <= axis < x.ndim for x, axis in zip(batch.inputs, axes, strict=True)):
            raise ValueError(f"--dynamic-axes names a batch axis that arrays of {[x.shape for x in batch.inputs]} lack")
        return make_sliced_dataset(names, batch, axes)

    if isinstance(data, np.ndarray):
        return slice_arrays((None,), Batch((data,)))
    if isinstance(data, str | Path):
        path = Path(data)
        if path.is_dir():
            return _open_directory(path, input_names, known.processor)
        if path.suffix.lower() in arrays.SUFFIXES:
            return slice_arrays(*arrays.read_arrays(path, input_names))
        if table := open_table(path, options, known.columns or ()):
            if known.tokenizer:
                return tokenize_table(table, known.tokenizer, input_names, required_count)
            return table.to_numeric_dataset()
        if path.exists():
            suffixes = ", ".join(arrays.SUFFIXES + table_formats.SUFFIXES)
            raise ValueError(f"cannot use {data} as data; give a directory of samples, {suffixes} or file.py:name")
        if ":" not in path.name:
            raise FileNotFoundError(f"{data} does not exist")
        from onnxpress.compressor.user_code import import_object  # Only Python objects need torch.

        data = import_object(str(data))
    from onnxpress.compressor.data.torch_datasets import open_object

    return open_object(data, input_names, required_count, slice_arrays)


def open_table(path: Path, options: InputOptions, feature_names: Sequence[str] = ()) -> Table | None:
    """The table at `path`, which may be `file.xlsx:sheet`. None if its suffix is not a table's."""
    workbook = None if path.exists() else re.fullmatch(r"(.*\.xlsx):(.+)", str(path), re.IGNORECASE)
    path = Path(workbook[1]) if workbook else path
    if path.suffix.lower() not in table_formats.SUFFIXES:
        return None
    text, ignored = ([x] if isinstance(x, str) else x or () for x in (options.text_columns, options.ignore_columns))
    roles = ColumnRoles(options.label_column, text, ignored, feature_names)
    return Table.open(path, roles, workbook[2] if workbook else None)


def make_scaling_recipe(spec: TensorSpec) -> Preprocessing:
    """Images are resized to the size of `spec`, unless that is dynamic."""
    shape = cast(tuple[int, ...], spec.shape[1:])
    return Preprocessing((shape[0] or 3, 1, 1), crop_mode=NO_RESIZING) if None in shape else Preprocessing(shape)


def resolve_recipe(
    source: Dataset | ImageDirectory, spec: TensorSpec, recipe: Preprocessing | None, processor: Processor | None
) -> Preprocessing | None:
    """`recipe`, or if nothing is known of the model's images, one that only scales them for its first input."""
    if recipe or processor:
        return recipe
    if isinstance(source, ImageDirectory):
        return make_scaling_recipe(spec)
    if spec.dtype.startswith("float") and holds_uint8_array(source) and are_pixels(x := source.read_spread().inputs[0]):
        shape = next(filter(spec.accepts_sample_shape, list_layouts(x.shape[1:])), x.shape[1:])
        return Preprocessing(shape, crop_mode=NO_RESIZING if source.shapes else "center")
    return None


def convert_source(
    source: Dataset | ImageDirectory,
    specs: Sequence[TensorSpec],
    recipe: Preprocessing | None,
    processor: Processor | None,
) -> Dataset:
    """`source` in the input format of a model that is already bound to other data, or of a finished file."""
    recipe = resolve_recipe(source, specs[0], recipe, processor)
    return convert_to_input_specs(convert_images(source, recipe, processor), specs, recipe)


def _open_directory(path: Path, input_names: Sequence[str], processor: Processor | None) -> Dataset | ImageDirectory:
    is_audio = is_audio_processor(processor)
    suffixes = audio.SUFFIXES if is_audio else list_image_suffixes()
    if (listing := FileListing.scan(path, suffixes)).files:
        return (
            audio.open_audio_directory(listing, processor, input_names)
            if processor and is_audio
            else ImageDirectory(listing)
        )
    if (listing := FileListing.scan(path, arrays.SUFFIXES)).files:
        return arrays.open_call_directory(listing, input_names)
    if not is_audio and any(file.suffix.lower() in audio.SUFFIXES for file in listing.skipped):
        raise ValueError(f"{path} holds audio, but the model has no feature extractor; give its inputs as .npz files")
    raise ValueError(
        f"{path} holds no {'audio' if is_audio else 'images'} or arrays (looked for {', '.join(suffixes)} and .npz)"
    )
