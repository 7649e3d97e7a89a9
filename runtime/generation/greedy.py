"""Greedy decoding under the rules of a `generation_config.json`, for any decoder with a KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

MAX_OUTPUT_TOKENS = 224  # Whisper's own limit for a clip. It ends an output that repeats itself.
_CONTEXT_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


class CachedDecoder(Protocol):
    def step(self, input_ids: np.ndarray, attention_mask: np.ndarray | None = None) -> np.ndarray:
        """Append `input_ids` of shape (batch, tokens) to the cache. The logits end with the last token's."""


@dataclass(frozen=True)
class DecodingRules:
    """The constraints on greedy decoding.

    Attributes:
        start_id: An encoder-decoder's first decoder token.
        forced_ids: The allowed tokens of each position after `start_id`. Whisper's first lists every language.
        first_suppressed_ids: The tokens that cannot follow the forced ones.
        context_length: The maximum length of the decoder's sequence, if the model declares one.
    """

    eos_ids: tuple[int, ...] = ()
    start_id: int | None = None
    forced_ids: tuple[tuple[int, ...], ...] = ()
    suppressed_ids: tuple[int, ...] = ()
    first_suppressed_ids: tuple[int, ...] = ()
    context_length: int | None = None

    @classmethod
    def from_configs(cls, config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> DecodingRules:
        """Read the rules from `generation_config`, or from the model's `config` if the former is empty."""
        settings = {key: value for key, value in (generation_config or config).items() if value is not None}
        eos_ids = settings.get("eos_token_id", [])
        start_ids = [settings.get("decoder_start_token_id"), config.get("decoder_start_token_id")]
        return cls(
            tuple(eos_ids) if isinstance(eos_ids, list | tuple) else (eos_ids,),
            next((token for token in start_ids if token is not None), settings.get("bos_token_id")),
            _list_forced_ids(settings),
            tuple(settings.get("suppress_tokens", ())),
            tuple(settings.get("begin_suppress_tokens", ())),
            next((config[key] for key in _CONTEXT_LENGTH_KEYS if config.get(key)), None),
        )

    def select_tokens(self, logits: np.ndarray, step_index: int) -> np.ndarray:
        """The best allowed token of each row of `logits`, which has shape (batch, vocabulary)."""
        if step_index < len(self.forced_ids):
            allowed_ids = np.array(self.forced_ids[step_index])
            return allowed_ids[logits[:, allowed_ids].argmax(1)]
        suppressed_ids = self.suppressed_ids + self.first_suppressed_ids * (step_index == len(self.forced_ids))
        if suppressed_ids:
            logits = logits.copy()
            logits[:, [token for token in suppressed_ids if token < logits.shape[1]]] = -np.inf
        return logits.argmax(1)


def decode_greedily(
    decoder: CachedDecoder,
    rules: DecodingRules,
    input_ids: np.ndarray,
    attention_mask: np.ndarray | None,
    max_new_tokens: int,
) -> list[list[int]]:
    """The tokens that follow each row of `input_ids`: the forced ones, then up to `max_new_tokens` others.

    A row ends at an EOS token, or at the context length.
    """
    rows: list[list[int]] = [[] for _ in input_ids]
    is_running = np.ones(len(rows), bool)
    step_count = len(rules.forced_ids) + max_new_tokens
    if rules.context_length:
        step_count = min(step_count, rules.context_length - input_ids.shape[1])
    for step_index in range(step_count):
        tokens = rules.select_tokens(decoder.step(input_ids, attention_mask)[:, -1], step_index)
        for row_index in np.flatnonzero(is_running):
            rows[row_index].append(int(tokens[row_index]))
        if step_index >= len(rules.forced_ids):
            is_running &= ~np.isin(tokens, rules.eos_ids)
        if not is_running.any():
            break
        input_ids, attention_mask = tokens[:, None], None
    return rows


def pad_left(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The `input_ids` and `attention_mask` of a batch of token sequences. Padding takes the id 0."""
    input_ids, attention_mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        start = input_ids.shape[1] - len(row)
        input_ids[index, start:], attention_mask[index, start:] = row, 1
    return input_ids, attention_mask


def _list_forced_ids(settings: Mapping[str, Any]) -> tuple[tuple[int, ...], ...]:
    """The forced prompt. Whisper's is a language, a task, and the token that disables timestamps."""
    forced = [token for _, token in sorted(settings.get("forced_decoder_ids", []))]
    forced = forced or [settings[key] for key in ["forced_bos_token_id"] if key in settings]
    if language_ids := settings.get("lang_to_id"):
        language = settings.get("language", "").strip("<|>")
        language_id = language_ids.get(f"<|{language}|>", forced[0] if forced else None)
        task = settings.get("task", "transcribe" if language else None)
        forced = [language_id, *([settings["task_to_id"][task]] if task else forced[1:])]
    if (no_timestamps_id := settings.get("no_timestamps_token_id")) not in (None, *forced):
        forced.append(no_timestamps_id)
    all_languages = tuple(sorted((language_ids or {}).values()))
    return tuple(allowed for token in forced if (allowed := all_languages if token is None else (token,)))
