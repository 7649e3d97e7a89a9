"""A generation of fixed length from a random prompt, for timing and for comparing directories."""

import time
from dataclasses import dataclass

import numpy as np

from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.random_inputs import make_random_inputs

DEFAULT_PROMPT_LENGTH, STEP_COUNT = 64, 32


@dataclass(frozen=True)
class Workload:
    """The first step's inputs, and the number of single-token steps that follow it."""

    input_ids: np.ndarray
    encoder_inputs: dict[str, np.ndarray]
    step_count: int

    @classmethod
    def create(cls, session: GenerativeSession, batch_size: int = 1, length: int | None = None) -> Workload:
        """`length` is the token count of the prompt, or of the encoder's text. A short context limits the steps."""
        context_length = session.rules.context_length or np.iinfo(np.int64).max
        length = length or min(DEFAULT_PROMPT_LENGTH, context_length // 2)
        encoder_inputs = {}
        if encoder := session.encoder:
            arrays = zip(encoder.inputs, make_random_inputs(encoder, batch_size, length), strict=True)
            encoder_inputs = {spec.name: np.ones_like(x) if spec.name == "attention_mask" else x for spec, x in arrays}
            length = 1
        if length >= context_length:
            raise ValueError(f"{session.directory.path} takes prompts of under {context_length} tokens; got {length}")
        input_ids = np.random.default_rng(0).integers(0, 2, (batch_size, length))
        return cls(input_ids, encoder_inputs, min(STEP_COUNT, context_length - length))

    def time_tokens(self, session: GenerativeSession) -> list[float]:
        """The milliseconds of each greedy token. The first includes the encoder and the prompt."""
        timestamps, input_ids = [time.perf_counter()], self.input_ids
        session.reset(self.encoder_inputs)
        for _ in range(1 + self.step_count):
            input_ids = session.step(input_ids)[:, -1:].argmax(2)
            timestamps.append(time.perf_counter())
        return (1000 * np.diff(timestamps)).tolist()

    def compute_logits(self, session: GenerativeSession) -> np.ndarray:
        """The logits of the prompt, and of one more token through the cache."""
        logits = session.compute_logits(self.input_ids, None, self.encoder_inputs)
        return np.concatenate([logits, session.step(self.input_ids[:, -1:])], 1)
