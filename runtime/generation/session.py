"""onnxruntime sessions of a generative model's directory, with the KV cache between steps."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from onnxpress.runtime.generation.directory import ModelDirectory
from onnxpress.runtime.generation.greedy import DecodingRules, decode_greedily
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.tensor_spec import TensorSpec

EncoderInputs = Mapping[str, np.ndarray]
"""A batch by input name: `input_features`, or `input_ids` with an optional `attention_mask`."""
_PAST_PREFIX, _PRESENT_PREFIX = "past_key_values.", "present."


class GenerativeSession:
    """A loaded causal language model or encoder-decoder model. The arguments are those of `Session`.

    `reset` starts a batch of sequences and `step` extends it. `compute_logits` and `generate` do both.
    """

    def __init__(
        self,
        path: str | Path,
        provider: str = "cpu",
        threads: int | None = None,
        spin: Literal["always", "within_calls", "never"] = "always",
    ) -> None:
        self.directory = directory = ModelDirectory.open(path)
        self.rules = DecodingRules.from_configs(
            directory.read_config(), directory.read_config("generation_config.json")
        )
        self.encoder = Session(directory.encoder_path, provider, threads, spin) if directory.encoder_path else None
        self.decoder = Session(directory.decoder_path, provider, threads, spin)
        self.load_seconds = sum(session.load_seconds for session in (self.encoder, self.decoder) if session)
        self._cache_specs = [spec for spec in self.decoder.inputs if spec.name.startswith(_PAST_PREFIX)]
        if not self._cache_specs or "logits" not in [spec.name for spec in self.decoder.outputs]:
            raise ValueError(f"{directory.decoder_path} must have {_PAST_PREFIX}* inputs and a logits output")
        self._state: dict[str, np.ndarray] = {}

    def reset(self, encoder_inputs: EncoderInputs | None = None) -> None:
        """Clear the cache. An encoder-decoder requires `encoder_inputs`, and runs its encoder on them."""
        if bool(encoder_inputs) != bool(self.encoder):
            raise ValueError(f"{self.directory.path} {'requires' if self.encoder else 'takes no'} encoder_inputs")
        self._state = {}
        if self.encoder and encoder_inputs:
            inputs = dict(encoder_inputs)
            if "input_ids" in inputs:
                mask = inputs.setdefault("attention_mask", np.ones_like(inputs["input_ids"]))
                self._state["encoder_attention_mask"] = mask
            self._state["encoder_hidden_states"] = next(iter(_run_by_name(self.encoder, inputs).values()))

    def clear_cache(self) -> None:
        """Return to the start of the sequences, and keep the encoder's output."""
        self._state = {name: array for name, array in self._state.items() if name.startswith("encoder_")}

    def step(self, input_ids: np.ndarray, attention_mask: np.ndarray | None = None) -> np.ndarray:
        """Append `input_ids` of shape (batch, tokens) to the cache, and return their logits.

        Args:
            attention_mask: Of the new tokens alone; 0 marks padding, which takes no position.
        """
        inputs = self._collect_step_inputs(input_ids, attention_mask)
        outputs = _run_by_name(self.decoder, inputs)
        # The cross-attention cache is computed by the first step; later steps may return placeholders for it.
        self._state = inputs | {
            _PAST_PREFIX + name.removeprefix(_PRESENT_PREFIX): array
            for name, array in outputs.items()
            if name.startswith(_PRESENT_PREFIX) and not (inputs["use_cache_branch"][0] and ".encoder." in name)
        }
        return outputs["logits"]

    def list_step_inputs(self, input_ids: np.ndarray) -> list[np.ndarray]:
        """The inputs that `step` would give the decoder's session."""
        return _select_inputs(self.decoder, self._collect_step_inputs(input_ids, None))

    def compute_logits(
        self,
        input_ids: np.ndarray,
        attention_mask: np.ndarray | None = None,
        encoder_inputs: EncoderInputs | None = None,
    ) -> np.ndarray:
        """The teacher-forced logits of the decoder's `input_ids`, of shape (batch, tokens, vocabulary)."""
        self.reset(encoder_inputs)
        return self.step(input_ids, attention_mask)

    def force_tokens(self, token_ids: np.ndarray, single_step_count: int) -> np.ndarray:
        """The logits of one sequence from its start. Its last `single_step_count` tokens go through the cache."""
        self.clear_cache()
        steps = np.split(token_ids, range(max(len(token_ids) - single_step_count, 1), len(token_ids)))
        return np.concatenate([self.step(input_ids[None])[0] for input_ids in steps])

    def generate(
        self,
        input_ids: np.ndarray | None = None,
        attention_mask: np.ndarray | None = None,
        encoder_inputs: EncoderInputs | None = None,
        max_new_tokens: int = 64,
        stops_at_eos: bool = True,
    ) -> list[list[int]]:
        """The greedy continuation of each row, up to and including its EOS token.

        Args:
            input_ids: The decoder's prompts, padded on the left. Without them, an encoder-decoder begins with its start
                token, and the result begins with its forced tokens, which `max_new_tokens` does not count.
        """
        self.reset(encoder_inputs)
        rules = self.rules if stops_at_eos else replace(self.rules, eos_ids=())
        if input_ids is not None:
            return decode_greedily(self, replace(rules, forced_ids=()), input_ids, attention_mask, max_new_tokens)
        if not self.encoder or rules.start_id is None:
            raise ValueError(f"{self.directory.path} has no decoder start token, so generate requires input_ids")
        start_ids = np.full((len(self._state["encoder_hidden_states"]), 1), rules.start_id)
        return decode_greedily(self, rules, start_ids, None, max_new_tokens)

    def _collect_step_inputs(self, input_ids: np.ndarray, attention_mask: np.ndarray | None) -> dict[str, np.ndarray]:
        """Every input that a decoder may take, by name."""
        state, (batch_size, token_count) = self._state, input_ids.shape
        mask = np.ones_like(input_ids) if attention_mask is None else attention_mask
        has_cache = "attention_mask" in state
        if has_cache:
            mask = np.concatenate([state["attention_mask"], mask], 1)
        else:
            state = state | {spec.name: _make_empty_cache(spec, batch_size) for spec in self._cache_specs}
        return state | {
            "input_ids": input_ids,
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1)[:, -token_count:] - 1).clip(0),
            "cache_position": np.arange(mask.shape[1] - token_count, mask.shape[1]),
            "use_cache_branch": np.array([has_cache]),
        }


def _select_inputs(session: Session, available: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    if missing := [spec.name for spec in session.inputs if spec.name not in available]:
        raise ValueError(f"{session.path} takes {', '.join(missing)}, for which there is no value")
    return [np.asarray(available[spec.name], spec.dtype) for spec in session.inputs]


def _run_by_name(session: Session, available: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    outputs = session(_select_inputs(session, available))
    return {spec.name: output for spec, output in zip(session.outputs, outputs, strict=True)}


def _make_empty_cache(spec: TensorSpec, batch_size: int) -> np.ndarray:
    """A cache of shape (batch, heads, 0, head size)."""
    return np.zeros((batch_size, *(size or 0 for size in spec.shape[1:])), spec.dtype)
