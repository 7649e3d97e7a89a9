"""Opens a data argument for a generative model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.speech import list_clips, read_clips
from onnxpress.compressor.data.generative.windows import cut_chats, cut_documents
from onnxpress.compressor.data.input_options import DEFAULT_MAX_TOKEN_COUNT, InputOptions
from onnxpress.compressor.data.sources import DataSource, open_table
from onnxpress.runtime.data import table_formats
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.generation.samples import Sample, SampleSet, select_evenly
from onnxpress.runtime.validation import check_between

DEFAULT_SAMPLE_COUNT, DEFAULT_WINDOW_LENGTH = 128, 256
_TEXT_SUFFIXES = (".txt", ".md")


def read_samples(
    data: DataSource,
    preprocessor: Preprocessor,
    options: InputOptions | None = None,
    max_count: int = DEFAULT_SAMPLE_COUNT,
    window_length: int = DEFAULT_WINDOW_LENGTH,
) -> SampleSet:
    """At most `max_count` samples, evenly spaced over `data`: a path, or for a text model a list of strings.

    Args:
        options: The roles of a table's columns.
        window_length: The maximum token count of a causal model's sample.
    """
    check_between("the sample count", max_count, 0, math.inf)
    check_between("window_length", window_length, 1, math.inf)
    source, options = _check_source(data, preprocessor), options or InputOptions()
    if isinstance(source, Path) and preprocessor.feature_extractor:
        clips, notes = list_clips(source)
        total_count, sample_set = len(clips), read_clips(select_evenly(clips, max_count), preprocessor)
    elif preprocessor.config.is_encoder_decoder:
        pairs, notes = _list_text_pairs(source, options), ()
        total_count = len(pairs)
        sample_set = SampleSet([_encode_pair(*pair, preprocessor) for pair in select_evenly(pairs, max_count)])
    else:
        windows, notes = _read_windows(source, preprocessor, options, preprocessor.limit_length(window_length))
        total_count, sample_set = len(windows), SampleSet(select_evenly(windows, max_count))
    name = source.name if isinstance(source, Path) else "the data"
    if not total_count:
        raise ValueError(f"{name} holds no samples")
    if total_count > max_count:
        notes += (f"{max_count:,} of {total_count:,} samples of {name} were used, evenly spaced",)
    return replace(sample_set, notes=notes + sample_set.notes)


def _check_source(data: DataSource, preprocessor: Preprocessor) -> Path | Sequence[str]:
    if isinstance(data, str | Path):
        if not (Path(data).exists() or ".xlsx:" in str(data).lower()):
            raise FileNotFoundError(f"{data} does not exist")
        return Path(data)
    if preprocessor.feature_extractor:
        raise ValueError(f"a speech model's data is the path of a directory or a table; got {type(data).__name__}")
    if not (isinstance(data, Sequence) and all(isinstance(text, str) for text in data)):
        raise ValueError(f"a language model's data is a path or a list of strings; got {type(data).__name__}")
    return data


def _read_windows(
    source: Path | Sequence[str], preprocessor: Preprocessor, options: InputOptions, window_length: int
) -> tuple[list[Sample], tuple[str, ...]]:
    notes: tuple[str, ...] = ()
    if not isinstance(source, Path):
        documents = source
    elif source.is_dir():
        listing = FileListing.scan(source, _TEXT_SUFFIXES, has_classes=False)
        if not listing.files:
            raise ValueError(f"{source} holds no text (looked for {', '.join(_TEXT_SUFFIXES)})")
        documents, notes = [*map(table_formats.read_text, listing.files)], listing.describe_skipped()
    elif source.suffix.lower() in _TEXT_SUFFIXES:
        documents = [table_formats.read_text(source)]
    else:
        records = table_formats.parse_json_lines(source) if source.suffix.lower() == ".jsonl" else []
        if any("messages" in record for record in records):
            return cut_chats(source, records, preprocessor, window_length), ()
        documents = [text for text, _ in _list_text_pairs(source, options)]
    return cut_documents(documents, preprocessor, window_length), notes


def _list_text_pairs(source: Path | Sequence[str], options: InputOptions) -> list[tuple[str, str | None]]:
    """Each row's text, and its target if the table has a label column. Two text columns are joined by a newline."""
    if not isinstance(source, Path):
        return [(text, None) for text in source if text.strip()]
    if (table := open_table(source, options)) is None:
        raise ValueError(f"cannot use {source} as text; give a file of type {', '.join(table_formats.SUFFIXES)}")
    texts = ["\n".join(cells) for cells in zip(*table.get_text_columns().values(), strict=True)]
    return [(text, table.labels[index] if table.labels else None) for index, text in enumerate(texts)]


def _encode_pair(text: str, target: str | None, preprocessor: Preprocessor) -> Sample:
    tokenizer = preprocessor.tokenizer
    max_length = preprocessor.limit_length(min(DEFAULT_MAX_TOKEN_COUNT, tokenizer.model_max_length))
    input_ids = np.array([tokenizer(text, truncation=True, max_length=max_length)["input_ids"]], np.int64)
    sample = Sample(encoder_inputs={"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)})
    if target is None:
        return sample
    target_ids = tokenizer(text_target=target, truncation=True, max_length=max_length - 1)["input_ids"]
    return replace(sample, token_ids=np.array([preprocessor.rules.start_id, *target_ids], np.int64))
