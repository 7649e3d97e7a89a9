"""Running a generative model over samples, and scoring it against their labels and a reference directory."""

from collections.abc import Callable

import numpy as np

from onnxpress.runtime.generation.greedy import MAX_OUTPUT_TOKENS
from onnxpress.runtime.generation.samples import Sample, SampleSet
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.metrics.evaluation import Accuracy
from onnxpress.runtime.metrics.generated_text import GenerationAccumulator

OUTPUT_NAME = "logits"


def measure_generative_accuracy(
    session: GenerativeSession,
    reference: GenerativeSession | None,
    sample_set: SampleSet,
    report_progress: Callable[[int, int], None] = lambda completed, total: None,
    single_step_count: int = 4,
) -> Accuracy:
    """Score `session` one sample at a time. The estimates are under the output name `logits`.

    Both models are teacher-forced on a sample's `token_ids`, or else on the reference's greedy output. For speech,
    `session` also transcribes each clip.

    Args:
        single_step_count: How many of a sample's final tokens `session` takes one at a time, through its KV cache.
    """
    if reference and bool(reference.encoder) != bool(session.encoder):
        raise ValueError(f"only one of {session.directory.path} and {reference.directory.path} has an encoder")
    accumulator, decode_words = GenerationAccumulator(), sample_set.decode_words
    forced_count = len(session.rules.forced_ids) if session.encoder else 0
    for completed, sample in enumerate(sample_set.samples):
        report_progress(completed, len(sample_set.samples))
        token_ids, expected = _run_reference(reference, sample) if reference else (sample.token_ids, None)
        if decode_words:
            words = decode_words(_generate_output(session, sample).tolist())
            has_reference_words = reference is not None and token_ids is not None
            reference_words = decode_words(np.asarray(token_ids).tolist()) if has_reference_words else None
            accumulator.add_words(words, reference_words, sample.transcript)
        else:
            session.reset(sample.encoder_inputs)
        has_labels = sample.token_ids is not None and not sample.is_greedy
        if token_ids is None or not (has_labels or reference):
            continue
        logits = _force_tokens(session, token_ids, single_step_count)
        if expected is not None and expected.shape != logits.shape:
            raise ValueError(f"the two models' vocabularies have {logits.shape[1]} and {expected.shape[1]} tokens")
        accumulator.add_logits(
            logits[forced_count:],
            None if expected is None else expected[forced_count:],
            token_ids[forced_count + 1 :] if has_labels else None,
        )
    return Accuracy(len(sample_set.samples), {OUTPUT_NAME: accumulator.compute_metrics()}, notes=sample_set.notes)


def _run_reference(reference: GenerativeSession, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The token ids to force, and the reference's logits on them."""
    if (token_ids := sample.token_ids) is None:
        token_ids = _generate_output(reference, sample)
    else:
        reference.reset(sample.encoder_inputs)
    return token_ids, _force_tokens(reference, token_ids, 0)


def _generate_output(session: GenerativeSession, sample: Sample) -> np.ndarray:
    (token_ids,) = session.generate(encoder_inputs=sample.encoder_inputs, max_new_tokens=MAX_OUTPUT_TOKENS)
    return np.array([session.rules.start_id, *token_ids], np.int64)


def _force_tokens(session: GenerativeSession, token_ids: np.ndarray, single_step_count: int) -> np.ndarray:
    """The logits that predict `token_ids[1:]`, on the encoder's current output."""
    logits = session.force_tokens(token_ids[:-1], single_step_count)
    if not np.isfinite(logits.max(1)).all():
        raise ValueError(f"{session.directory.path} gives NaN or infinity in its logits on this data")
    return logits
