"""Reads `.npz` and `.npy` files, and directories of them."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxpress.runtime.data.dataset import Batch, Dataset, make_batch_dataset, split_labels
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.validation import require_file

SUFFIXES = (".npz", ".npy")
MAX_UNCOMPRESSED_BYTES = 8 * 10**9  # An .npz is read into memory. An .npy is memory-mapped, and has no limit.


def read_arrays(path: Path, inputs: Sequence[str]) -> tuple[tuple[str | None, ...], Batch]:
    """Read arrays for a model whose arguments are named `inputs`. Nothing is unpickled."""
    try:
        stored = np.load(require_file(path), mmap_mode="r")
        if isinstance(stored, np.ndarray):
            arrays = {"": stored}
        else:
            with stored:
                _check_size(sum(entry.file_size for entry in stored.zip.infolist()))
                arrays = dict(stored)
    except (ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is damaged, or holds Python objects" if "pickle" in str(error) else error
        raise ValueError(f"cannot read {path} as NumPy arrays: {cause}") from error
    return split_labels(arrays, inputs)


def open_call_directory(listing: FileListing, inputs: Sequence[str]) -> Dataset:
    """A dataset of calls, one in each file."""
    calls, byte_count = list[Batch](), 0
    expected_names = read_arrays(listing.files[0], inputs)[0]
    for file in listing.files:
        names, (arrays, labels) = read_arrays(file, inputs)
        if names != expected_names:
            raise ValueError(f"{file} holds the inputs {names}, but {listing.files[0].name} holds {expected_names}")
        _check_size(byte_count := byte_count + sum(x.nbytes for x in arrays))
        calls.append(Batch(tuple(np.array(x)[None] for x in arrays), None if labels is None else labels[None]))
    return replace(make_batch_dataset(expected_names, calls), notes=listing.describe_skipped(), is_per_call=True)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise ValueError(
            f"the arrays take {byte_count:,} bytes, and the limit is {MAX_UNCOMPRESSED_BYTES:,}; give a part, or .npy"
        )
