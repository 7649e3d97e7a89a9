"""From images and uint8 pixels to a model's float input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By channel count.
NO_RESIZING = "none"
_MIN_BRIGHTEST_PIXEL, _MIN_PIXEL_COUNT = 64, 64  # Darker or smaller samples may be counts.


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the center, divide by 255, subtract `mean` and divide by `std`. The field names are stored.

    Attributes:
        shape: One sample as the model takes it; (channels, height, width) for images.
        crop_share: The fraction of the resized image's side that the crop keeps.
        crop_mode: `center` keeps the aspect ratio and covers the crop, `border` keeps it and pads with `mean`, and
            `squash` stretches. `none` keeps each image's own size, of which `shape` is only an example.
        rounds_crop_down: Round the crop's offset down, as transformers does, instead of to the nearest even integer.
    """

    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop_share: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    rounds_crop_down: bool = False

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Preprocessing:
        """From the fields as JSON holds them."""
        fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in record.items()}
        return cls(**fields)

    def __post_init__(self) -> None:
        channels = self.shape[0] if len(self.shape) == 3 else 1
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels) or not np.isfinite(values).all():
                raise ValueError(f"{name} must be one number, or one for each of {channels} channels; got {values}")
        if min(self.std) <= 0:
            raise ValueError(f"std must be above zero; got {self.std}")

    def crop(self, image: Image.Image) -> np.ndarray:
        """Resize and crop `image` to uint8 (channels, height, width)."""
        if len(self.shape) != 3 or self.shape[0] not in PILLOW_MODES:
            raise ValueError(f"images need an input of shape (1, 3 or 4 channels, height, width), not {self.shape}")
        channels, height, width = self.shape
        image = image.convert(PILLOW_MODES[channels])

        size = (math.floor(width / self.crop_share), math.floor(height / self.crop_share))
        if self.crop_mode != "squash":
            width_ratio, height_ratio = size[0] / image.width, size[1] / image.height
            if (width_ratio >= height_ratio) == (self.crop_mode == "center"):
                size = (size[0], max(size[0] * image.height // image.width, 1))
            else:
                size = (max(size[1] * image.width // image.height, 1), size[1])
        image = image.resize(size, Image.Resampling[self.interpolation.upper()])
        fill = tuple(round(255 * mean) for mean in np.broadcast_to(self.mean, channels))
        canvas = Image.new(image.mode, (width, height), fill)
        round_offset = math.floor if self.rounds_crop_down else round
        canvas.paste(image, (-round_offset((size[0] - width) / 2), -round_offset((size[1] - height) / 2)))
        return np.atleast_3d(np.asarray(canvas)).transpose(2, 0, 1)

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Convert a uint8 batch, in any layout that `list_layouts` covers, to the model's float input."""
        if self.crop_mode == NO_RESIZING:
            shape = next((x for x in list_layouts(pixels.shape[1:]) if len(x) == 3), self.shape)
            return replace(self, shape=shape, crop_mode="squash").normalize(pixels)
        if self.shape not in list_layouts(pixels.shape[1:]):
            raise ValueError(f"the data's images have shape {pixels.shape[1:]}, but the model takes {self.shape}")
        if _is_channels_last(pixels.shape[1:]) and pixels.shape[1:] != self.shape:
            pixels = pixels.transpose(0, 3, 1, 2)
        per_channel = (-1, *[1] * (len(self.shape) - 1))
        values = pixels.reshape(-1, *self.shape).astype(np.float32, order="C")
        values -= 255 * np.array(self.mean, np.float32).reshape(per_channel)
        values /= 255 * np.array(self.std, np.float32).reshape(per_channel)
        return values

    def normalize_whole_image(self, image: Image.Image) -> np.ndarray:
        recipe = replace(self, shape=(self.shape[0], image.height, image.width), crop_mode="squash")
        return recipe.normalize(recipe.crop(image)[None])[0]

    def convert_to_pixels(self, image: Image.Image) -> np.ndarray:
        """uint8 (height, width, channels), for a file that applies this recipe itself."""
        return np.atleast_3d(np.asarray(image.convert(PILLOW_MODES[self.shape[0]])))

    def make_black_and_white(self) -> np.ndarray:
        """A batch of two inputs, which span the pixel range."""
        return self.normalize(np.stack([np.full(self.shape, level, np.uint8) for level in (0, 255)]))


def are_pixels(values: np.ndarray) -> bool:
    """Whether uint8 samples are pixels, and not flags. Raises `ValueError` if they could be counts or pixels."""
    if values.max() <= 1:
        return False
    if values.ndim == 4 and 3 in (values.shape[1], values.shape[3]):
        return True
    size = values[0].size
    is_square = any(math.isqrt(size // channels) ** 2 * channels == size for channels in (1, 3))
    if values.max() < _MIN_BRIGHTEST_PIXEL or (values.ndim < 3 and not (is_square and size >= _MIN_PIXEL_COUNT)):
        raise ValueError(
            f"uint8 samples of shape {values.shape[1:]} with values up to {values.max()} may be pixels or features; "
            "give --std 1 to scale pixels to 0..1, or save features as floats"
        )
    return True


def list_layouts(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The input shapes that a stored image of `shape` can be converted to, most likely first."""
    flat = (math.prod(shape),)
    if _is_channels_last(shape):
        return [(shape[2], *shape[:2]), shape, flat]
    return [shape, (1, *shape), flat] if len(shape) == 2 else [shape, flat]


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in PILLOW_MODES and shape[0] not in PILLOW_MODES
