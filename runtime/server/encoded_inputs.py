"""Turns encoded images and strings into a model's inputs, by the recipe that its file records."""

import io
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from onnxpress.runtime.data.images import convert_upright, open_image
from onnxpress.runtime.data.preprocessing import NO_RESIZING, PILLOW_MODES
from onnxpress.runtime.metadata import Metadata, Tokenizer
from onnxpress.runtime.server.limits import Limits
from onnxpress.runtime.server.protocol import RequestError
from onnxpress.runtime.tensor_spec import TensorSpec

Calls = list[list[np.ndarray]]
MAX_ASPECT_RATIO = 64  # Resizing the shorter side of a thinner image would take too much memory.
_MAX_IMAGES_AT_LIMIT = 4  # The images of one request may together have this many times `max_tensor` pixels.
_MAX_TEXT_BYTES = 2**20  # Of one request.
_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class InputDecoder(Protocol):
    """`kind` is `image` or `text`."""

    kind: str

    def decode(self, rows: Sequence[Sequence[bytes]]) -> Calls:
        """The inputs of the calls whose outputs, concatenated, answer `rows`. Raises `RequestError`."""


def create_input_decoder(
    metadata: Metadata, specs: Sequence[TensorSpec], limits: Limits, load_tokenizer: Callable[[Tokenizer], Any]
) -> InputDecoder | None:
    recipe = metadata.embedded_preprocessing or metadata.preprocessing
    if recipe and len(specs) == 1 and len(recipe.shape) == 3 and recipe.shape[0] in PILLOW_MODES:
        return ImageDecoder(metadata, specs[0], limits)
    if metadata.tokenizer and len(specs) <= len(_ENCODING_FIELDS) and all(len(spec.shape) == 2 for spec in specs):
        return TextDecoder(metadata.tokenizer, specs, limits, load_tokenizer)
    return None


def check_aspect_ratio(height: int, width: int, label: str) -> None:
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise RequestError(f"{label} is {width} x {height} pixels, past the aspect ratio of {MAX_ASPECT_RATIO}", 413)


class ImageDecoder:
    kind = "image"

    def __init__(self, metadata: Metadata, spec: TensorSpec, limits: Limits) -> None:
        recipe = metadata.embedded_preprocessing or metadata.preprocessing
        assert recipe
        self._recipe, self._is_embedded = recipe, metadata.embedded_preprocessing is not None
        self._dtype, self._max_values = spec.dtype, limits.max_tensor

    def decode(self, rows: Sequence[Sequence[bytes]]) -> Calls:
        recipe = self._recipe
        if len(rows[0]) != 1:
            raise RequestError("encoded images must have the shape [N] or [N, 1]")
        if len(rows) * math.prod(recipe.shape) > self._max_values:
            raise RequestError(f"{len(rows):,} images are past the limit of {self._max_values:,} values", 413)
        arrays, total_pixels = [], 0
        for index, (content,) in enumerate(rows):
            label = f"at index {index}"
            try:
                with open_image(io.BytesIO(content), label) as image:
                    total_pixels += (pixel_count := image.width * image.height)
                    if max(pixel_count, total_pixels / _MAX_IMAGES_AT_LIMIT) > self._max_values:
                        limit = f"{self._max_values:,} pixels, or {_MAX_IMAGES_AT_LIMIT} times that in a request"
                        raise RequestError(f"the image {label} is past the limit of {limit}; see --max-tensor", 413)
                    check_aspect_ratio(image.height, image.width, f"the image {label}")
                    upright = convert_upright(image, label)
            except ValueError as error:
                raise RequestError(str(error)) from error
            if self._is_embedded:
                arrays.append(recipe.convert_to_pixels(upright)[None])
            elif recipe.crop_mode == NO_RESIZING:
                arrays.append(recipe.normalize_whole_image(upright)[None])
            else:
                arrays.append(recipe.normalize(recipe.crop(upright)[None]))
        has_one_shape = len({x.shape for x in arrays}) == 1
        return [[x.astype(self._dtype, copy=False)] for x in ([np.concatenate(arrays)] if has_one_shape else arrays)]


class TextDecoder:
    """The tokenizer, which pads and truncates, is loaded on the first request."""

    kind = "text"

    def __init__(
        self, settings: Tokenizer, specs: Sequence[TensorSpec], limits: Limits, load: Callable[[Tokenizer], Any]
    ) -> None:
        self._settings, self._specs, self._max_values, self._load = settings, specs, limits.max_tensor, load
        is_named = all(spec.name in _ENCODING_FIELDS for spec in specs)
        self._fields = [_ENCODING_FIELDS[spec.name] for spec in specs] if is_named else [*_ENCODING_FIELDS.values()]

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return self._load(self._settings)
        except (ImportError, OSError, ValueError) as error:
            raise RequestError(f"this model takes no text, since its tokenizer does not load: {error}") from error

    def decode(self, rows: Sequence[Sequence[bytes]]) -> Calls:
        settings = self._settings
        if len(rows[0]) not in (1, 2):
            raise RequestError("texts must have the shape [N] or [N, 1], or [N, 2] for pairs")
        if sum(len(text) for row in rows for text in row) > _MAX_TEXT_BYTES:
            raise RequestError(f"the texts are past the limit of {_MAX_TEXT_BYTES:,} bytes in a request", 413)
        if len(rows) * settings.max_length > self._max_values:
            raise RequestError(f"{len(rows):,} texts are past the limit of {self._max_values:,} values", 413)
        try:
            texts = [[settings.prompt + row[0].decode(), *(text.decode() for text in row[1:])] for row in rows]
        except UnicodeDecodeError as error:
            raise RequestError(f"a text is not UTF-8: {error}") from error
        texts = [[text.lower() for text in row] for row in texts] if settings.lowercases else texts
        encodings = self._tokenizer.encode_batch([row[0] if len(row) == 1 else tuple(row) for row in texts])
        pairs = zip(self._specs, self._fields, strict=False)
        return [[np.array([getattr(x, field) for x in encodings], spec.dtype) for spec, field in pairs]]
