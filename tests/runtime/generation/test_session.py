import numpy as np
import pytest

from onnxpress.runtime.generation.greedy import DecodingRules, pad_left
from onnxpress.runtime.generation.session import GenerativeSession
from tests.fixtures.generative_directories import (
    BOS,
    CONTEXT_LENGTH,
    EOS,
    SPEECH_RULES,
    WIDTH,
    write_causal_directory,
    write_speech_directory,
)


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return GenerativeSession(write_causal_directory(tmp_path_factory.mktemp("causal")))


def test_steps_through_the_cache_match_one_call(causal):
    input_ids = np.random.default_rng(0).integers(4, 20, (2, 6))
    expected = causal.compute_logits(input_ids)
    causal.reset()
    steps = [causal.step(part) for part in np.split(input_ids, [3, 4], axis=1)]
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=1e-5)


def test_rows_of_a_left_padded_batch_match_single_rows(causal):
    prompts = [[5, 6, 7, 8], [9], [10, 4]]
    expected = [causal.generate(np.array([prompt]), max_new_tokens=12)[0] for prompt in prompts]
    assert causal.generate(*pad_left(prompts), max_new_tokens=12) == expected


def test_generation_ends_at_eos_or_at_the_context_length(causal):
    prompts = np.arange(4, 20)[:, None]
    unstopped = causal.generate(prompts, max_new_tokens=100, stops_at_eos=False)
    assert {len(row) for row in unstopped} == {CONTEXT_LENGTH - 1}
    expected = [row[: row.index(EOS) + 1] if EOS in row else row for row in unstopped]
    assert causal.generate(prompts, max_new_tokens=100) == expected != unstopped


def test_speech_output_follows_the_forced_prompt_and_the_first_cross_attention_cache(tmp_path):
    session = GenerativeSession(write_speech_directory(tmp_path))
    features = {"input_features": np.random.default_rng(0).standard_normal((8, WIDTH, 100))}
    rows = np.array(session.generate(encoder_inputs=features, max_new_tokens=10, stops_at_eos=False))
    assert set(rows[:, 0]) == {0, 3}
    assert (rows[:, 1:3] == [0, 3]).all()
    logits = session.compute_logits(np.insert(rows[:, :-1], 0, BOS, 1), encoder_inputs=features)
    logits[:, :, SPEECH_RULES["suppress_tokens"]] = logits[:, 3, EOS] = -np.inf
    assert (logits.argmax(2) == rows)[:, 3:].all()
    with pytest.raises(ValueError, match="requires encoder_inputs"):
        session.generate()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (SPEECH_RULES | {"language": "de", "task_to_id": {"transcribe": 7}}, ((0,), (7,), (3,))),
        ({"forced_decoder_ids": [[1, 9]], "no_timestamps_token_id": 9}, ((9,),)),
        ({"forced_bos_token_id": 0}, ((0,),)),
        ({"decoder_start_token_id": 0}, ()),
    ],
)
def test_forced_prompt(settings, expected):
    assert DecodingRules.from_configs({}, settings).forced_ids == expected


def test_directory_without_graphs_is_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a generative model's directory"):
        GenerativeSession(tmp_path)
