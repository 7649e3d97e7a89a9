"""Completes calibration samples with what the float model generates."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.prompts import list_prompts
from onnxpress.compressor.seeding import derive_seed
from onnxpress.runtime.generation.greedy import MAX_OUTPUT_TOKENS, DecodingRules, decode_greedily
from onnxpress.runtime.generation.samples import Sample, SampleSet, stack_encoder_inputs
from onnxpress.runtime.progress import Progress, ignore_progress

GENERATED_FRACTION = 0.3
_SAMPLING_BATCH_SIZE = 32  # A decoding step is bound by reading the weights, so rows are cheap.
_ENCODER_BATCH_SIZE = 8
_TOP_K = 50  # Sampling from the tail makes a small model's text incoherent.


def complete_samples(
    model: Any, preprocessor: Preprocessor, sample_set: SampleSet, seed: int = 0, progress: Progress = ignore_progress
) -> SampleSet:
    """Calibration samples that all have `token_ids`, from a transformers `model` in eval mode.

    An encoder-decoder's samples get its greedy output, from its start token on. A causal model's samples are
    interleaved with windows that it samples, which make up `GENERATED_FRACTION` of the result.
    """
    samples = list(sample_set.samples)
    if model.config.is_encoder_decoder:
        return replace(sample_set, samples=_add_greedy_outputs(model, samples, progress))
    count = round(len(samples) * GENERATED_FRACTION / (1 - GENERATED_FRACTION))
    length = max(np.size(sample.token_ids) for sample in samples if sample.token_ids is not None)
    generated = sample_windows(model, preprocessor, count, length, seed, progress)
    ranked = [((index + 0.5) / len(part), x) for part in (samples, generated) for index, x in enumerate(part)]
    return replace(sample_set, samples=[sample for _, sample in sorted(ranked, key=lambda pair: pair[0])])


def sample_windows(
    model: Any, preprocessor: Preprocessor, count: int, length: int, seed: int = 0, progress: Progress = ignore_progress
) -> list[Sample]:
    """`count` windows of `length` tokens that a causal `model` samples: source code, chats and prose in turn.

    Every row starts at position 0 and takes its prompt's tokens while they last, so there is no padding. Only a chat
    may hold an EOS token, since a document would change its kind after one.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, "generated windows"))
    eos_ids = list(_read_rules(model).eos_ids)
    windows: list[Sample] = []
    for batch in itertools.batched(list_prompts(preprocessor, count), _SAMPLING_BATCH_SIZE, strict=False):
        token_ids = np.full((len(batch), length), -1, np.int64)
        for row, (prompt_ids, _) in zip(token_ids, batch, strict=True):
            row[: len(prompt_ids)] = prompt_ids[:length]
        document_rows = [index for index, (_, is_chat) in enumerate(batch) if not is_chat]
        decoder = _TorchDecoder(model)
        for position in range(1, length):
            progress("Generating calibration text", len(windows) * length + len(batch) * position, count * length)
            logits = decoder.step(token_ids[:, position - 1 : position])[:, -1]
            logits[np.ix_(document_rows, [token for token in eos_ids if token < logits.shape[1]])] = -np.inf
            scores, candidates = torch.from_numpy(logits).topk(min(_TOP_K, logits.shape[1]))
            sampled = candidates.gather(1, torch.multinomial(scores.softmax(1), 1, generator=generator))[:, 0]
            token_ids[:, position] = np.where(token_ids[:, position] < 0, sampled.numpy(), token_ids[:, position])
        windows += map(Sample, token_ids)
    return windows


def _add_greedy_outputs(model: Any, samples: Sequence[Sample], progress: Progress) -> list[Sample]:
    rules = _read_rules(model)
    completed: list[Sample] = []
    for batch in itertools.batched(samples, _ENCODER_BATCH_SIZE, strict=False):
        progress("Generating calibration outputs", len(completed), len(samples))
        decoder = _TorchDecoder(model, stack_encoder_inputs(batch))
        rows = decode_greedily(decoder, rules, np.full((len(batch), 1), rules.start_id), None, MAX_OUTPUT_TOKENS)
        completed += [
            replace(sample, token_ids=np.array([rules.start_id, *row], np.int64), is_greedy=True)
            for sample, row in zip(batch, rows, strict=True)
        ]
    return completed


def _read_rules(model: Any) -> DecodingRules:
    return DecodingRules.from_configs(model.config.to_dict(), model.generation_config.to_dict())


class _TorchDecoder:
    """A transformers model and its KV cache, as a `CachedDecoder` of sequences without padding."""

    def __init__(self, model: Any, encoder_inputs: Mapping[str, np.ndarray] | None = None) -> None:
        self._model = model
        self._ids_name = "decoder_input_ids" if encoder_inputs else "input_ids"
        self._arguments: dict[str, Any] = {"use_cache": True}
        if encoder_inputs:
            inputs = {name: torch.from_numpy(x).to(model.device) for name, x in encoder_inputs.items()}
            with torch.no_grad():
                self._arguments["encoder_outputs"] = model.get_encoder()(**inputs)
            self._arguments["attention_mask"] = inputs.get("attention_mask")

    @torch.no_grad()
    def step(self, input_ids: np.ndarray, attention_mask: np.ndarray | None = None) -> np.ndarray:
        outputs = self._model(**{self._ids_name: torch.tensor(input_ids, device=self._model.device)}, **self._arguments)
        self._arguments["cache"] = outputs.cache
        return outputs.logits.float().cpu().numpy()
