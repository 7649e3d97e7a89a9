"""The samples that a generative model is calibrated and evaluated on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    """One window of text, one input text, or one audio clip.

    Attributes:
        token_ids: The decoder's sequence, of shape (tokens,). An encoder-decoder's begins with its start token, and is
            None if there is no target.
        encoder_inputs: By input name, as a batch of one. Empty for a causal model.
        transcript: The normalized words that a clip holds, if they are known.
        is_greedy: Whether `token_ids` are the float model's greedy output, and so cannot serve as labels.
    """

    token_ids: np.ndarray | None = None
    encoder_inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    transcript: Sequence[str] | None = None
    is_greedy: bool = False


@dataclass(frozen=True)
class SampleSet:
    """Samples of one kind. `dataclasses.replace(sample_set, samples=...)` selects a subset.

    Attributes:
        notes: What was left out of the data.
        decode_words: For speech, the function from token ids to normalized words.
    """

    samples: Sequence[Sample]
    notes: tuple[str, ...] = ()
    decode_words: Callable[[Sequence[int]], list[str]] | None = None


def stack_encoder_inputs(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """The samples' encoder inputs as one batch. The last axis is padded with zeros, which an attention mask hides."""
    batch = {}
    for name in samples[0].encoder_inputs:
        arrays = [sample.encoder_inputs[name] for sample in samples]
        length = max(x.shape[-1] for x in arrays)
        batch[name] = np.concatenate([np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])]) for x in arrays])
    return batch


def select_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """At most `max_count` of `items`, at equal strides and in their order."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]
