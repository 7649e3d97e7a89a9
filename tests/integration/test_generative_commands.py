import json

import numpy as np
import pytest
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main
from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.sources import read_samples
from onnxpress.runtime.generation.session import GenerativeSession
from tests.fixtures.generative_directories import make_text, write_causal_directory, write_clip, write_speech_directory
from tests.test_imports import list_modules_after


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("generative")
    for name, write_directory in {"causal": write_causal_directory, "speech": write_speech_directory}.items():
        write_directory(root / name)
        write_directory(root / f"noisy-{name}", noise=0.5)
    (root / "text.txt").write_text(make_text(400))
    for index in range(6):
        write_clip(root / f"clips/{index}.wav", index)
    return root


@pytest.fixture
def run_command(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda command: CliRunner().invoke(main, command, catch_exceptions=False)


def test_eval_of_text_matches_the_logits(root, run_command):
    accuracy = json.loads(run_command("eval noisy-causal --data text.txt --against causal --samples 5 --json").stdout)
    samples = read_samples(root / "text.txt", Preprocessor.load(root / "causal"), max_count=5).samples
    token_ids = np.stack([sample.token_ids for sample in samples])
    predictions = [GenerativeSession(root / x).compute_logits(token_ids).argmax(2) for x in ("noisy-causal", "causal")]
    estimates = {key: estimate["value"] for key, estimate in accuracy["outputs"]["logits"].items()}
    assert accuracy["samples"] == 5
    assert estimates["agreement"] == pytest.approx(100 * np.equal(*predictions)[:, :-1].mean())
    assert estimates["top1"] == pytest.approx(100 * (predictions[0][:, :-1] == token_ids[:, 1:]).mean())
    assert estimates["perplexity_ratio"] == pytest.approx(estimates["perplexity"] / estimates["reference_perplexity"])
    assert "perplexity" in run_command("eval causal --data text.txt").stdout


def test_eval_of_speech_counts_words_against_the_reference_and_the_transcripts(root, run_command):
    assert "no labels" in run_command("eval speech --data clips").stderr
    sample_set = read_samples(root / "clips", Preprocessor.load(root / "speech"))
    for index, sample in enumerate(sample_set.samples):
        (token_ids,) = GenerativeSession(root / "speech").generate(encoder_inputs=sample.encoder_inputs)
        (root / f"clips/{index}.txt").write_text(" ".join(sample_set.decode_words(token_ids)))
    estimates = onnxpress.evaluate("noisy-speech", "clips", against="speech").outputs["logits"]
    assert estimates["reference_word_error"].value == 0
    assert estimates["word_error"].value == estimates["drop"].value == estimates["word_disagreement"].value > 0
    assert "word error added" in run_command("eval noisy-speech --data clips --against speech").stdout


def test_bench_reports_each_directory(run_command):
    result = run_command("bench causal speech --seconds 0.01 --batch 2 --length 5 --csv rows.csv --json")
    causal, speech = json.loads(result.stdout)["timings"]
    assert (causal["shapes"], speech["shapes"]) == ({"input_ids": [2, 5]}, {"input_features": [2, 8, 100]})
    assert causal["tokens_per_second"] == pytest.approx(2000 / causal["latency"]["mean_ms"])
    assert causal["latency"]["calls"] == 19 * causal["first_token"]["calls"]
    assert causal["verdict"] == "baseline" != speech["verdict"]


def test_unpack_and_inspect_work_per_file_and_without_torch(root):
    commands = ["unpack speech -o plain", "inspect plain", "bench plain --seconds 0.01"]
    assert "torch" not in list_modules_after(*commands, directory=root)
    assert {path.name for path in (root / "plain").iterdir()} == {path.name for path in (root / "speech").iterdir()}
    packed, plain = (onnxpress.inspect(root / name) for name in ("speech", "plain"))
    assert [len(file.inputs) for file in plain.files] == [1, 5]
    assert [{layer.form for layer in x.files[1].layers} for x in (packed, plain)] == [
        {"float16", "float32"},
        {"float32"},
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve causal", "no decoding loop"),
        ("bench causal causal/onnx/model.onnx", "either files or directories"),
        ("bench causal --data text.txt", "random prompts"),
        ("bench causal --length 24", "under 24 tokens"),
        ("unpack causal -o speech", "name a new directory"),
        ("eval causal --data text.txt --against speech", "has an encoder"),
        ("eval causal --data clips/0.wav", "cannot use"),
        ("inspect clips", "not a generative model's directory"),
    ],
)
def test_misuse_is_explained(run_command, command, message):
    result = run_command(command)
    assert result.exit_code == 1
    assert message in result.stderr
