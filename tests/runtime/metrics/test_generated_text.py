import numpy as np
import pytest
import torch

from onnxpress.runtime.metrics.evaluation import Accuracy
from onnxpress.runtime.metrics.generated_text import GenerationAccumulator, count_word_errors
from onnxpress.runtime.metrics.output_metric import MAX_KL
from onnxpress.runtime.metrics.tolerances import compute_drop_loss, compute_safe_loss, describe_large_loss


def measure_logits(windows):
    accumulator = GenerationAccumulator()
    for window in windows:
        accumulator.add_logits(*window)
    return Accuracy(len(windows), {"logits": accumulator.compute_metrics()})


def make_window(token_count, noise, seed, vocabulary_size=50):
    generator = np.random.default_rng(seed)
    reference = 3 * generator.standard_normal((token_count, vocabulary_size), np.float32)
    labels = (reference + generator.gumbel(size=reference.shape)).argmax(1)
    return reference + noise * generator.standard_normal(reference.shape, np.float32), reference, labels


def test_statistics_weigh_every_token_equally():
    windows = [make_window(count, 0.5, count, vocabulary_size=50_000) for count in (3, 25)]
    estimates = measure_logits(windows).outputs["logits"]
    actual, reference, labels = (torch.tensor(np.concatenate(arrays)) for arrays in zip(*windows, strict=True))
    actual, reference = actual.double().log_softmax(1), reference.double().log_softmax(1)
    expected = {
        "token_kl": (reference.exp() * (reference - actual)).sum(1).mean(),
        "perplexity": torch.nn.functional.nll_loss(actual, labels).exp(),
        "reference_perplexity": torch.nn.functional.nll_loss(reference, labels).exp(),
        "agreement": 100 * (actual.argmax(1) == reference.argmax(1)).double().mean(),
    }
    for key, value in expected.items():
        assert estimates[key].value == pytest.approx(value.item(), rel=1e-4), key


def test_interval_does_not_shrink_when_a_window_repeats_its_tokens():
    windows = [make_window(20, 0.5, seed) for seed in range(8)]
    repeated = [[np.concatenate([x] * 10) for x in window] for window in windows]
    first, second = (measure_logits(x).outputs["logits"]["token_kl"] for x in (windows, repeated))
    assert first.low < first.value < first.high
    assert vars(second) == pytest.approx(vars(first), rel=1e-5)


def test_tolerances_of_text():
    near, far = (measure_logits([make_window(200, noise, seed) for seed in range(16)]) for noise in (0.05, 1.0))
    assert near.outputs["logits"]["token_kl"].value / MAX_KL < compute_safe_loss(near) < 1 < compute_safe_loss(far)
    drop = far.outputs["logits"]["drop"]
    assert drop.low < compute_drop_loss(far, 1.0) <= drop.high
    assert describe_large_loss(near) is None
    assert "points" in describe_large_loss(far)


@pytest.mark.parametrize(
    ("words", "expected", "count"), [("abc", "abc", 0), ("", "ab", 2), ("ab", "", 2), ("kitten", "sitting", 3)]
)
def test_word_errors(words, expected, count):
    assert count_word_errors(list(words), list(expected)) == count


@pytest.mark.parametrize(("has_transcripts", "warning"), [(True, "adds 10.0 points"), (False, "changes 10.0%")])
def test_tolerances_of_speech(has_transcripts, warning):
    accumulator = GenerationAccumulator()
    for _ in range(20):
        accumulator.add_words("abcdefghXY", "abcdefghiY", "abcdefghij" if has_transcripts else None)
        accumulator.add_logits(*make_window(5, 0.01, 0)[:2], None)
    accuracy = Accuracy(20, {"logits": accumulator.compute_metrics()})
    assert compute_drop_loss(accuracy, 5.0) == pytest.approx(2.0)
    assert warning in describe_large_loss(accuracy)
