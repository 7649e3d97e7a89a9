"""Checks a generative model's directory against PyTorch, through the cache and with padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxpress.exporters.generative.signatures import describe_encoder
from onnxpress.exporters.verification import FLOAT32_TOLERANCE, compute_relative_error
from onnxpress.runtime.generation.greedy import pad_left
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.validation import CheckFailed

_PROMPT_LENGTH, _SHORT_LENGTH, _STEP_COUNT = 7, 1, 3
_MAX_CHECKED_WINDOW = 512  # The logits of a longer prompt can take gigabytes.


@torch.no_grad()
def check_generation(
    session: GenerativeSession, model: Any, seed: int = 0, tolerance: float = FLOAT32_TOLERANCE
) -> None:
    """Check the logits of a prefill and of cached steps, for a left-padded batch and for its first row alone.

    The reference is `model` on each whole row, without a cache or padding. `tolerance` bounds the relative RMS error.
    """
    generator = torch.Generator().manual_seed(seed)
    encoder_rows = _draw_encoder_inputs(model, generator)
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None) or 0
    length = _PROMPT_LENGTH + (window if window <= _MAX_CHECKED_WINDOW else 0)
    lengths = (length if model.config.is_encoder_decoder else _SHORT_LENGTH, length)
    rows = [_draw_tokens(model, n + _STEP_COUNT, generator) for n in lengths]
    expected = [_compute_reference_logits(model, *row) for row in zip(rows, encoder_rows, strict=True)]
    for label, row_count in {"in a padded batch": 2, "for one row": 1}.items():
        input_ids, mask = pad_left([row.numpy() for row in rows[:row_count]])
        session.reset(_stack_rows(encoder_rows[:row_count]))
        steps = [session.step(input_ids[:, :-_STEP_COUNT], mask[:, :-_STEP_COUNT])]
        steps += [session.step(column) for column in np.hsplit(input_ids[:, -_STEP_COUNT:], _STEP_COUNT)]
        for logits, reference in zip(np.concatenate(steps, 1), expected[:row_count], strict=True):
            actual = logits[-len(reference) :]
            for phase, part in {"prefill": np.s_[:-_STEP_COUNT], "cached steps": np.s_[-_STEP_COUNT:]}.items():
                if not (error := compute_relative_error(actual[part], reference[part])) <= tolerance:
                    raise CheckFailed(
                        f"{label}, the logits of the {phase} differ by {error:.2%} between onnxruntime and PyTorch"
                    )


def _draw_encoder_inputs(model: Any, generator: torch.Generator) -> list[dict[str, Tensor]]:
    """The random encoder inputs of two rows, without a batch axis. They are empty for a causal model."""
    if not model.config.is_encoder_decoder:
        return [{}, {}]
    if model.main_input_name == "input_ids":
        return [{"input_ids": _draw_tokens(model, n, generator)} for n in (_SHORT_LENGTH + 2, _PROMPT_LENGTH + 2)]
    shape = describe_encoder(model).example_inputs["input_features"].shape[1:]
    return [{"input_features": torch.randn(shape, generator=generator) / 2} for _ in range(2)]


def _draw_tokens(model: Any, length: int, generator: torch.Generator) -> Tensor:
    return torch.randint(1, model.config.get_text_config().vocab_size, (length,), generator=generator)


def _compute_reference_logits(model: Any, token_ids: Tensor, encoder_inputs: dict[str, Tensor]) -> np.ndarray:
    inputs = encoder_inputs | {"decoder_input_ids" if encoder_inputs else "input_ids": token_ids}
    return model(**{name: x[None] for name, x in inputs.items()}, use_cache=False).logits[0].numpy()


def _stack_rows(rows: list[dict[str, Tensor]]) -> dict[str, np.ndarray]:
    """Token IDs are padded on the right, where absolute positions are not shifted."""
    if "input_ids" not in rows[0]:
        return {name: np.stack([row[name].numpy() for row in rows]) for name in rows[0]}
    token_ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True).numpy()
    return {"input_ids": token_ids, "attention_mask": (token_ids != 0).astype(np.int64)}
