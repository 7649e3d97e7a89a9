import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from onnxpress.compressor.data.generative.completion import complete_samples
from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.sources import read_samples
from tests.fixtures.generative_directories import BOS, EOS, WORDS, build_tokenizer, make_text, write_clip

SIZES = {"vocab_size": len(WORDS), "bos_token_id": BOS, "eos_token_id": EOS}
CAUSAL = Preprocessor(
    transformers.GPT2Config(n_positions=17, n_embd=8, n_layer=1, n_head=1, **SIZES), build_tokenizer()
)
T5 = replace(
    CAUSAL,
    config=transformers.T5Config(
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        initializer_factor=5.0,
        **SIZES,
    ),
)
SPEECH = Preprocessor(
    transformers.WhisperConfig(), CAUSAL.tokenizer, transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
)


def save_as_on_windows(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


def decode_samples(sample_set):
    return [CAUSAL.tokenizer.decode(sample.token_ids) for sample in sample_set.samples]


def test_windows_fit_the_context_and_stay_within_a_document(tmp_path):
    words = make_text(34).split()
    save_as_on_windows(tmp_path / "a.txt", "\n".join(words))
    save_as_on_windows(tmp_path / "b/c.md", "bj bk")
    save_as_on_windows(tmp_path / "empty.txt", "\n")
    (tmp_path / "image.png").touch()
    sample_set = read_samples(tmp_path, CAUSAL)
    assert decode_samples(sample_set) == [" ".join(["<s>", *x]) for x in (words[:16], words[16:32], ["bj", "bk"])]
    assert "1 .png" in sample_set.notes[0]


def test_samples_are_evenly_spaced_even_in_a_corpus_too_large_to_tokenize(monkeypatch):
    monkeypatch.setattr("onnxpress.compressor.data.generative.windows._MAX_TOKENIZED_CHARACTERS", 200)
    monkeypatch.setattr("onnxpress.compressor.data.generative.windows._EXCERPT_CHARACTERS", 48)
    sample_set = read_samples(["bj " * 160 + "ck " * 160], CAUSAL, max_count=2)
    assert [text.split()[1] for text in decode_samples(sample_set)] == ["bj", "ck"]
    assert "2 of 4 samples" in sample_set.notes[0]


def test_chats_go_through_the_template(tmp_path):
    chat = {"messages": [{"role": "user", "content": "bj"}, {"role": "assistant", "content": "ck dl"}]}
    path = save_as_on_windows(tmp_path / "chats.jsonl", f"{json.dumps(chat)}\n\n")
    assert decode_samples(read_samples(path, CAUSAL)) == ["<s> bj </s> <s> ck dl </s>"]
    with pytest.raises(ValueError, match="no chat template"):
        read_samples(path, replace(CAUSAL, tokenizer=build_tokenizer(has_chat_template=False)))


def test_table_gives_encoder_inputs_and_targets(tmp_path):
    path = save_as_on_windows(tmp_path / "pairs.csv", "Exported pairs\n\ntext;target\nbj bk;ck\n;\ndl;fj fk\n")
    sample_set = read_samples(path, T5)
    assert decode_samples(sample_set) == ["<pad> <s> ck", "<pad> <s> fj fk"]
    assert sample_set.samples[0].encoder_inputs["input_ids"].tolist() == [[BOS, 4, 5]]


@pytest.mark.parametrize(
    ("files", "data"),
    [
        ({"clips/a.txt": "Hello, World!\n", "clips/long.txt": "cut off"}, "clips"),
        ({"clips/metadata.csv": 'file_name,transcription\na.wav,"Hello, World!"\nb.wav,\n'}, "clips"),
        ({"clips.tsv": "file\ttext\n\nclips/a.wav\tHello, World!\n"}, "clips"),
        ({"x.tsv": "path\ttext\nclips/a.wav\tHello, World!\nclips/b.wav\t\nclips/long.wav\tcut off\n"}, "x.tsv"),
    ],
)
def test_transcripts_are_found_and_normalized(tmp_path, files, data):
    for name, seconds in {"a": 0.5, "b": 0.5, "long": 1.5}.items():
        write_clip(tmp_path / f"clips/{name}.wav", 0, seconds, rate=8000)
    for name, text in files.items():
        save_as_on_windows(tmp_path / name, text)
    sample_set = read_samples(tmp_path / data, SPEECH)
    assert [sample.transcript for sample in sample_set.samples] == [["hello", "world"], None, None]
    assert [note.split()[0] for note in sample_set.notes] == ["1", "word"]


@pytest.mark.parametrize(
    ("preprocessor", "name", "content", "message"),
    [
        (CAUSAL, "a.txt", b" \r\n", "holds no samples"),
        (CAUSAL, "a.txt", "text".encode("utf-16"), "not UTF-8"),
        (CAUSAL, "a.npz", b"", "cannot use .* as text"),
        (CAUSAL, "a.jsonl", b'{"messages": "bj"}', "sample 1 needs messages"),
        (CAUSAL, "a.jsonl", b'{"messages": [{"role": "user", "content": 1}]}', "template rejects sample 1"),
        (SPEECH, "a.txt", b"text", "cannot use .* as speech"),
        (SPEECH, "a.csv", b"name,words\na.wav,hello\n", "columns file and text"),
        (SPEECH, "a.csv", b"file,text\na.wav,hello\n", "a.wav does not exist"),
    ],
)
def test_bad_data_is_rejected(tmp_path, preprocessor, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_samples(tmp_path / name, preprocessor)


def test_generated_windows_are_interleaved_and_seeded():
    model = transformers.GPT2LMHeadModel(CAUSAL.config).eval()
    sample_set = read_samples([make_text(16 * 7)], CAUSAL)
    first, repeated, other = (complete_samples(model, CAUSAL, sample_set, seed) for seed in (0, 0, 1))
    generated = [index for index, sample in enumerate(first.samples) if sample not in sample_set.samples]
    assert generated == [1, 5, 8]
    assert {sample.token_ids.shape for sample in first.samples} == {(17,)}
    assert decode_samples(first) == decode_samples(repeated) != decode_samples(other)
    assert [EOS in first.samples[index].token_ids for index in generated] == [False, True, False]


def test_decoder_ids_are_the_greedy_output_of_each_sample_alone(monkeypatch):
    monkeypatch.setattr("onnxpress.compressor.data.generative.completion.MAX_OUTPUT_TOKENS", 6)
    model = transformers.T5ForConditionalGeneration(T5.config).eval()
    sample_set = complete_samples(model, T5, read_samples([make_text(n, n) for n in (2, 9, 5)], T5))
    for sample in sample_set.samples:
        expected = model.generate(torch.tensor(sample.encoder_inputs["input_ids"]), max_new_tokens=6, do_sample=False)
        np.testing.assert_array_equal(sample.token_ids, expected[0])
    assert len(set(decode_samples(sample_set))) > 1
