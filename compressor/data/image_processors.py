"""Runs the image preprocessing of transformers and timm, and finds the portable `Preprocessing` that reproduces it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from onnxpress.compressor.data.audio import is_audio_processor
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.processors import create_processor
from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.runtime.data.dataset import Batch, Dataset
from onnxpress.runtime.data.images import ImageDirectory
from onnxpress.runtime.data.preprocessing import NO_RESIZING, PILLOW_MODES, Preprocessing
from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metadata import Processor

ImageTransform = Callable[[Image.Image], np.ndarray]
_PROBE_SIZES = ((347, 262), (205, 331), (90, 111))  # Odd margins show how a crop is rounded.
_MAX_EQUAL_ERROR = 1e-3
_MAX_ROUNDING_LEVELS = 0.5  # The mean error of two libraries' 8-bit resampling. A shift by a pixel gives tens.
_SIZE_KEYS = ("size", "crop_size", "pad_size")


def describe_timm_transform(data_config: Mapping[str, Any]) -> Processor:
    return Processor("timm", dict(data_config), data_config["input_size"][0])


def create_image_transform(record: Processor) -> ImageTransform:
    """A function from an image to the model's input, as float32 (channels, height, width)."""
    if record.type == "timm":
        transform = import_extra("timm").data.create_transform(**record.config)
        return lambda image: transform(image.convert(PILLOW_MODES[record.channels])).numpy()
    processor = create_processor(record)

    def process(image: Image.Image) -> np.ndarray:
        try:
            (values,) = processor(image.convert(PILLOW_MODES[record.channels]), return_tensors="pt")["pixel_values"]
            if values.ndim != 3:
                raise ValueError(f"its pixel_values have shape {tuple(values.shape)}")
        except Exception as error:  # Each processor raises its own errors.
            raise ValueError(
                f"{record.type} does not turn an image into one (channels, height, width) input "
                f"({summarize_error(error)}); give its results as .npz files"
            ) from error
        return values.float().numpy()

    return process


@dataclass(frozen=True)
class ImagePipeline:
    """How a model's images are prepared. `recipe` needs no library, and `processor` is None if that is equal to it.

    Attributes:
        shape: The input for a landscape image.
        has_fixed_shape: Whether that is the input for every image.
    """

    recipe: Preprocessing | None
    processor: Processor | None
    shape: tuple[int, ...]
    has_fixed_shape: bool

    @classmethod
    def probe(cls, record: Processor, options: InputOptions) -> ImagePipeline:
        """Run the processor, with the user's overrides, on probe images."""
        generator = np.random.default_rng(0)
        images = [Image.fromarray(generator.integers(256, size=(h, w, 3), dtype=np.uint8)) for w, h in _PROBE_SIZES]
        record = _override_normalization(record, options)
        expected = list(map(create_image_transform(record), images))
        requested = next(iter(options.get_sample_shapes()), expected[0].shape)
        if requested != expected[0].shape:
            record = _override_size(record, expected[0].shape, requested)
            expected = list(map(create_image_transform(record), images))
        shape, has_fixed_shape = expected[0].shape, len({x.shape for x in expected}) == 1
        if has_fixed_shape and shape != requested:
            raise ValueError(f"the model does not accept input of shape {requested}; it takes {shape}")
        for recipe in _generate_recipes(record, shape) if has_fixed_shape else ():
            errors = np.abs(recipe.normalize(np.stack(list(map(recipe.crop, images)))) - expected)
            if 255 * min(recipe.std) * errors.mean((1, 2, 3)).max() < _MAX_ROUNDING_LEVELS:
                return cls(recipe, record if errors.max() > _MAX_EQUAL_ERROR else None, shape, True)
        return cls(None, record, shape, has_fixed_shape)


def _override_normalization(record: Processor, options: InputOptions) -> Processor:
    prefix = "" if record.type == "timm" else "image_"
    Preprocessing((record.channels, 1, 1), tuple(options.mean or [0]), tuple(options.std or [1]))  # Validates them.
    overrides: dict[str, Any] = {
        prefix + name: np.broadcast_to(values, record.channels).tolist()
        for name, values in (("mean", options.mean), ("std", options.std))
        if values
    }
    if overrides and prefix and not record.config.get("do_normalize"):
        overrides = {"do_normalize": True, "image_mean": 0.0, "image_std": 1.0} | overrides
    return replace(record, config={**record.config, **overrides})


def _override_size(record: Processor, current: Sequence[int], requested: Sequence[int]) -> Processor:
    """Scale every size. A processor that keeps the aspect ratio gets the shorter of the `requested` sides."""
    if len(requested) != len(current) or requested[0] != current[0]:
        return record
    if record.type == "timm":
        return replace(record, config={**record.config, "input_size": tuple(requested)})
    ratios = {"height": requested[1] / current[1], "width": requested[2] / current[2]}
    edge_ratio = min(requested[1:]) / min(current[1:])
    sizes = {
        key: {name: size and round(size * ratios.get(name, edge_ratio)) for name, size in record.config[key].items()}
        for key in _SIZE_KEYS
        if isinstance(record.config.get(key), dict)
    }
    return replace(record, config={**record.config, **sizes})


def _generate_recipes(record: Processor, shape: tuple[int, ...]) -> Iterator[Preprocessing]:
    """The recipes that the processor's settings suggest."""
    config = record.config
    if record.type == "timm":
        mean, std = tuple(config["mean"]), tuple(config["std"])
        yield Preprocessing(shape, mean, std, config["crop_pct"], config["crop_mode"], config["interpolation"])
        return
    if shape[0] not in PILLOW_MODES:
        return
    mean, std = (
        tuple(np.ravel(config[f"image_{name}"] if config.get("do_normalize") else default).tolist())
        for name, default in (("mean", 0.0), ("std", 1.0))
    )
    interpolation = Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower()
    sides = [side for side in (config.get("size") or {}).values() if side]
    shares = dict.fromkeys([1.0, config.get("crop_pct") or 224 / 256, *(shape[1] / side for side in sides)])
    for share, mode, rounds_down in itertools.product(shares, ("squash", "center"), (False, True)):
        yield Preprocessing(shape, mean, std, share, mode, interpolation, rounds_down)


def convert_images(
    source: Dataset | ImageDirectory, recipe: Preprocessing | None, processor: Processor | None
) -> Dataset:
    """Image files as model inputs, or as uint8 crops for `recipe`. Without one, uint8 arrays are images too."""
    if isinstance(source, ImageDirectory):
        if processor:
            transform = create_image_transform(processor)
            shapes = {transform(Image.new("RGB", size)).shape for size in _PROBE_SIZES}
            return source.to_dataset(transform, has_fixed_shape=len(shapes) == 1)
        assert recipe
        if recipe.crop_mode == NO_RESIZING:
            return source.to_dataset(recipe.normalize_whole_image, has_fixed_shape=False)
        return source.to_dataset(recipe.crop)
    if recipe or not processor or is_audio_processor(processor) or not holds_uint8_array(source):
        return source
    transform = create_image_transform(processor)

    def read(indices: np.ndarray) -> Batch:
        (pixels,), labels = source.read(indices)
        is_channels_first = pixels.ndim == 4 and pixels.shape[1] in PILLOW_MODES
        images = np.moveaxis(pixels, 1, 3) if is_channels_first else pixels
        return Batch((np.stack([transform(Image.fromarray(image.squeeze())) for image in images]),), labels)

    return replace(source, read=read)


def holds_uint8_array(dataset: Dataset) -> bool:
    return [x.dtype for x in dataset.read_head(1).inputs] == [np.uint8]


def make_black_and_white(recipe: Preprocessing | None, processor: Processor | None) -> np.ndarray | None:
    """Two inputs that span the pixel range. They broadcast to a sample's shape."""
    if recipe:
        shape = (recipe.shape[0], 1, 1) if len(recipe.shape) == 3 else recipe.shape
        return replace(recipe, shape=shape).make_black_and_white()
    if not processor or is_audio_processor(processor):
        return None
    transform = create_image_transform(processor)
    values = np.stack([transform(Image.new("L", _PROBE_SIZES[0], level)) for level in (0, 255)])
    return np.stack([values.min((0, 2, 3)), values.max((0, 2, 3))])[:, :, None, None]
