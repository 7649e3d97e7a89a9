import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.tokenization import load_tokenizer
from onnxpress.compressor.models.loading import load_model
from onnxpress.compressor.models.preparation import prepare_model
from tests.fixtures.texts import VOCABULARY, add_pooling_config, save_bert

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 305}
CONFIGS = {
    "Bert": {"intermediate_size": 16, "max_position_embeddings": 12},
    "Roberta": {"intermediate_size": 16, "max_position_embeddings": 14, "pad_token_id": 1},
    "GPT2": {"n_positions": 12, "pad_token_id": 4},
    "XLNet": {"d_inner": 16, "d_head": 8},
}


def prepare(directory, texts):
    (directory / "data.txt").write_text("\n".join(texts))
    return prepare_model(load_model(f"hf:{directory}"), directory / "data.txt", InputOptions(), None, 0)


def run_samples(prepared, *indices):
    return prepared.model(*map(torch.tensor, prepared.dataset.read(np.array(indices)).inputs))[0]


@pytest.mark.parametrize("padding_side", ["right", "left"])
@pytest.mark.parametrize("name", CONFIGS)
def test_padded_batch_equals_single_texts(tmp_path, name, padding_side):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *VOCABULARY]
    vocabulary = {token: index for index, token in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=vocabulary, padding_side=padding_side).save_pretrained(tmp_path)
    config = getattr(transformers, f"{name}Config")(initializer_range=0.3, **SIZES, **CONFIGS[name])
    getattr(transformers, f"{name}ForSequenceClassification")(config).save_pretrained(tmp_path)
    prepared = prepare(tmp_path, ["w1", "w2 w3 w4 w5", " ".join(VOCABULARY[:40])])
    assert prepared.tokenizer.max_length == (512 if name == "XLNet" else 12)
    singles = torch.cat([run_samples(prepared, index) for index in range(3)])
    torch.testing.assert_close(run_samples(prepared, 0, 1, 2), singles, atol=1e-4, rtol=0)


def test_sentence_transformers_settings_apply(tmp_path):
    model, tokenizer = save_bert(tmp_path, "BertModel", num_hidden_layers=1)
    transformers.BertTokenizer(vocab=tokenizer.vocab, do_lower_case=False).save_pretrained(tmp_path)
    add_pooling_config(tmp_path, "Transformer", "Pooling", "Normalize")
    files = {
        "sentence_bert_config.json": {"do_lower_case": True},
        "config_sentence_transformers.json": {
            "prompts": {"q": "w7 w8 "},
            "default_prompt_name": "q",
            "truncate_dim": 9,
        },
        "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    tokens = model(**tokenizer("w7 w8 w1 w2", return_tensors="pt"))[0]
    expected = torch.nn.functional.normalize(tokens[:, 3:].mean(1))[:, :9]
    torch.testing.assert_close(run_samples(prepare(tmp_path, ["W1 W2", "w3 w4 w5"]), 0, 1)[:1], expected)


def test_cross_encoder_with_modules_is_a_classifier(tmp_path):
    model, tokenizer = save_bert(tmp_path, num_hidden_layers=1, num_labels=1)
    add_pooling_config(tmp_path, "Transformer")
    (tmp_path / "sentence_bert_config.json").write_text('{"transformer_task": "sequence-classification"}')
    expected = model(**tokenizer("w1", return_tensors="pt")).logits
    torch.testing.assert_close(run_samples(prepare(tmp_path, ["w1"]), 0), expected)


def test_remote_tokenizer_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with mock.patch("builtins.input", return_value="y"), pytest.raises(ValueError, match="cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "marker").exists()
