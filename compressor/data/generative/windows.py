"""A causal language model's samples: documents and chat transcripts, cut into windows of tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.runtime.generation.samples import Sample, select_evenly
from onnxpress.runtime.messages import summarize_error

_MAX_TOKENIZED_CHARACTERS = 4 * 10**6  # Of a larger corpus only excerpts are tokenized, which bounds time and memory.
_EXCERPT_CHARACTERS = 16_000


def cut_documents(documents: Sequence[str], preprocessor: Preprocessor, window_length: int) -> list[Sample]:
    """No window spans two documents. Each begins with the BOS token if the tokenizer adds one."""
    if sum(map(len, documents)) > _MAX_TOKENIZED_CHARACTERS:
        starts = [(text, start) for text in documents for start in range(0, len(text), _EXCERPT_CHARACTERS)]
        excerpt_count = len(starts) * _MAX_TOKENIZED_CHARACTERS // sum(map(len, documents))
        documents = [text[start : start + _EXCERPT_CHARACTERS] for text, start in select_evenly(starts, excerpt_count)]
    prefix_ids = preprocessor.get_prefix_ids()
    encoded = (preprocessor.encode_text(text) for text in documents if text.strip())
    return [window for token_ids in encoded for window in _cut_windows(token_ids, window_length, prefix_ids)]


def cut_chats(
    path: Path, records: Sequence[dict[str, Any]], preprocessor: Preprocessor, window_length: int
) -> list[Sample]:
    """Each record's `messages`, rendered by the model's chat template."""
    if not preprocessor.tokenizer.chat_template:
        raise ValueError(f"{path} holds chat messages, but the model has no chat template; give running text")
    windows = []
    for number, record in enumerate(records, 1):
        messages = record.get("messages")
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise ValueError(f"{path}: sample {number} needs messages, a list of objects with a role and a content")
        try:
            token_ids = preprocessor.encode_chat(messages)
        except Exception as error:  # A template is a program, and raises any type.
            raise ValueError(f"{path}: the chat template rejects sample {number}: {summarize_error(error)}") from error
        windows += _cut_windows(token_ids, window_length, [])
    return windows


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and bool(message.keys() & {"content", "tool_calls"})


def _cut_windows(token_ids: list[int], window_length: int, prefix_ids: list[int]) -> list[Sample]:
    """A remainder of less than a quarter window is dropped, unless it is the whole sequence."""
    stride = window_length - len(prefix_ids)
    starts = range(0, max(len(token_ids) - stride // 4 + 1, 1), stride)
    windows = (prefix_ids + token_ids[start : start + stride] for start in starts)
    return [Sample(np.array(window, np.int64)) for window in windows if len(window) > 1]
