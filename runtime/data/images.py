"""Datasets from image files."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from onnxpress.runtime.data.dataset import Batch, Dataset, concatenate_padded, tabulate_shapes
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.hardware import count_usable_cores

# Pillow opens other formats too, some of them by running a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
_TURNED_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.


@functools.cache
def list_image_suffixes() -> list[str]:
    return [suffix for suffix, image_format in Image.registered_extensions().items() if image_format in _FORMATS]


@dataclass(frozen=True)
class ImageDirectory:
    listing: FileListing

    def read_size(self, index: int) -> tuple[int, int]:
        """The (height, width) of an image, from its header."""
        with open_image(file := self.listing.files[index], file) as image:
            is_turned = (
                image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _TURNED_ORIENTATIONS
            )
            return image.size if is_turned else (image.height, image.width)

    def find_common_size(self) -> tuple[int, int]:
        """The (height, width) of the images. Raises `ValueError` if a sample of them differs in size."""
        count = len(self.listing.files)
        sizes = set(map(self.read_size, range(0, count, max(count // 64, 1))))
        if len(sizes) > 1:
            raise ValueError(
                f"the images in {self.listing.path} differ in size; give --input-shape, such as 1,3,224,224, "
                "or --dynamic-axes to keep their sizes"
            )
        return sizes.pop()

    def to_dataset(self, transform: Callable[[Image.Image], np.ndarray], has_fixed_shape: bool = True) -> Dataset:
        """The result of `transform` for each upright, 8-bit image, with its subdirectory name as a string label."""

        def read_image(index: int) -> np.ndarray:
            with open_image(file := self.listing.files[index], file) as image:
                return transform(convert_upright(image, file))[None]

        def read(indices: np.ndarray) -> Batch:
            with ThreadPoolExecutor(count_usable_cores()) as pool:
                return Batch((concatenate_padded(list(pool.map(read_image, indices))),))

        count, shapes = len(self.listing.files), None
        if not has_fixed_shape:
            get_shape = functools.cache(lambda height, width: transform(Image.new("RGB", (width, height))).shape)
            shapes = tabulate_shapes([[get_shape(*self.read_size(index))] for index in range(count)])
        return self.listing.attach_labels(Dataset(count, read, (None,), shapes))


def convert_upright(image: Image.Image, name: object) -> Image.Image:
    """The decoded image, upright and with 8 bits. Pillow's `convert` would clip a deeper one at 255."""
    image, image_format = ImageOps.exif_transpose(image), image.format
    if image.mode.startswith("I;16") or (image.mode == "I" and image_format == "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in ("I", "F"):
        return image
    values = np.asarray(image)
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return Image.fromarray((255 * values).round().astype(np.uint8))
    raise ValueError(
        f"the image {name} holds {values.dtype} values from {values.min():g} to {values.max():g}, "
        "so its white level is unknown; "
        "save images with 8 or 16 bits or as floats in 0..1, or give the model's inputs as arrays"
    )


@contextlib.contextmanager
def open_image(file: Path | IO[bytes], name: object) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {name}: {error}") from error
