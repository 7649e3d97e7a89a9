"""Datasets from a table of texts and a Hugging Face tokenizer."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.compressor.data.input_options import DEFAULT_MAX_TOKEN_COUNT
from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.runtime.data.dataset import Batch, Dataset
from onnxpress.runtime.data.tables import Table
from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metadata import Tokenizer
from onnxpress.runtime.user_state import read_user_state, write_user_state

_DIGEST_PREFIX = "sha256:"
_FILE_PATTERNS = ("tokenizer*", "vocab*", "merges.txt", "*.model")
_ENCODING_KEYS = ("input_ids", "attention_mask", "token_type_ids")


def override_tokenizer(known: Tokenizer | None, name: str | None) -> Tokenizer | None:
    """The model's `known` settings, with the user's tokenizer if there is one."""
    if not name:
        return known if known and known.name else None
    return replace(known or Tokenizer("", DEFAULT_MAX_TOKEN_COUNT), name=str(name))


def make_portable(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with a digest in place of a local path. This user can still find the directory by that digest."""
    directory = Path(tokenizer.name)
    if not directory.is_dir():
        return tokenizer
    digest = hashlib.sha256()
    for file in sorted(file for pattern in _FILE_PATTERNS for file in directory.glob(pattern) if file.is_file()):
        digest.update(file.read_bytes())
    write_user_state(name := _DIGEST_PREFIX + digest.hexdigest()[:32], str(directory.resolve()))
    return replace(tokenizer, name=name)


def load_tokenizer(name: str) -> Any:
    if name.startswith(_DIGEST_PREFIX) and not (name := read_user_state(name) or ""):
        raise ValueError("the file was made with a tokenizer in a local directory; name it with --tokenizer")
    try:
        encoder = import_extra("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = summarize_error(error)
        raise ValueError(f"cannot load the tokenizer {name} ({cause}); name another with --tokenizer") from error
    # transformers builds such a stub for a directory without a tokenizer.
    if len(encoder) <= len(encoder.all_special_ids):
        raise ValueError(f"{name} holds no tokenizer; name one with --tokenizer")
    return encoder


def serialize_tokenizer(tokenizer: Tokenizer) -> str:
    """The content of a `tokenizer.json` that truncates and pads as calibration does."""
    encoder = load_tokenizer(tokenizer.name)
    if not hasattr(encoder, "backend_tokenizer"):
        raise ValueError(f"the tokenizer {tokenizer.name} has no form as tokenizer.json")
    backend, pad_token_id = encoder.backend_tokenizer, _choose_pad_token_id(tokenizer, encoder)
    backend.enable_truncation(min(tokenizer.max_length, encoder.model_max_length), direction=encoder.truncation_side)
    direction, pad_token = tokenizer.padding_side or encoder.padding_side, backend.id_to_token(pad_token_id)
    backend.enable_padding(direction=direction, pad_id=pad_token_id, pad_token=pad_token)
    return backend.to_str()


def get_tokenizer_path(model_path: Path) -> Path:
    """Where `--save-tokenizer` writes the tokenizer of a file."""
    return model_path.with_suffix(".tokenizer.json")


def _choose_pad_token_id(tokenizer: Tokenizer, encoder: Any) -> int:
    return next(x for x in (tokenizer.pad_token_id, encoder.pad_token_id, encoder.eos_token_id, 0) if x is not None)


def tokenize_table(table: Table, tokenizer: Tokenizer, input_names: Sequence[str], required_count: int) -> Dataset:
    """Batches are padded to their longest text. A model without `input_ids` gets the encodings by position."""
    encoder, text_columns = load_tokenizer(tokenizer.name), table.get_text_columns()
    texts = list(map(list, text_columns.values()))
    texts[0] = [tokenizer.prompt + text for text in texts[0]]
    is_passed_by_name = "input_ids" in input_names
    keys = (
        [name for name in input_names if name in _ENCODING_KEYS]
        if is_passed_by_name
        else _ENCODING_KEYS[:required_count]
    )
    encoded = encoder(
        *([list(map(str.lower, column)) for column in texts] if tokenizer.lowercases else texts),
        truncation=True,
        max_length=min(tokenizer.max_length, encoder.model_max_length),
        return_attention_mask=True,
        return_token_type_ids=True if required_count > 2 else None,
    )
    keys = [key for key in keys if key in encoded]

    lengths = np.array([len(ids) for ids in encoded["input_ids"]])
    if not lengths.all():
        raise ValueError(f"{table.path}: sample {lengths.argmin() + 1} has no text")
    pad_token_id = _choose_pad_token_id(tokenizer, encoder)
    padding_values = {"input_ids": pad_token_id, "attention_mask": 0, "token_type_ids": 0}
    pads_left = (tokenizer.padding_side or encoder.padding_side) == "left"

    def pad_row(row: list[int], key: str, length: int) -> list[int]:
        padding = [padding_values[key]] * (length - len(row))
        return padding + row if pads_left else row + padding

    def read(indices: np.ndarray) -> Batch:
        length = lengths[indices].max()
        return Batch(
            tuple(np.array([pad_row(encoded[key][n], key, length) for n in indices], np.int64) for key in keys)
        )

    return table.attach_labels(
        Dataset(
            len(lengths),
            read,
            tuple(key if is_passed_by_name else None for key in keys),
            (lengths[:, None],) * len(keys),
        ),
        text_columns,
    )
