import json
import os
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image

import onnxpress
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.server.batch_independence import find_row_coupling
from tests.fixtures.models import compute_relative_error
from tests.fixtures.texts import VOCABULARY, add_pooling_config, make_sentences, save_bert


def run_on_texts(path, tokenizer, texts):
    session, encoded = Session(path), tokenizer(texts, padding=True, return_tensors="np")
    return session([encoded[spec.name] for spec in session.inputs])[0]


def call_on_texts(model, tokenizer, texts):
    with torch.no_grad():
        return model(**tokenizer(texts, padding=True, return_tensors="pt"))[0]


def write_texts(directory, count=600):
    (directory / "data.txt").write_text("\n".join(make_sentences(count)))
    return directory / "data.txt"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    model, tokenizer = save_bert(directory, id2label={0: "bad", 1: "good"})
    result = onnxpress.compress(
        f"hf:{directory}", directory / "m.onnx", data=write_texts(directory), size="140KB", activations="int8"
    )
    return directory, model, tokenizer, result


def test_classifier_generalizes_to_any_batch_length_and_unseen_tokens(classifier):
    _, model, tokenizer, result = classifier
    for texts in (make_sentences(40, VOCABULARY[200:], seed=1), [" ".join(VOCABULARY[:30])], ["w1"] * 2):
        assert (
            compute_relative_error(run_on_texts(result.path, tokenizer, texts), call_on_texts(model, tokenizer, texts))
            < 0.1
        )
    assert {layer.form for layer in result.layers if "word_embeddings" in layer.name} == {"grid"}


def test_row_is_independent_of_its_batch_and_padding(classifier):
    _, _, tokenizer, result = classifier
    alone, padded = (
        run_on_texts(result.path, tokenizer, texts)[0] for texts in (["w5 w6"], ["w5 w6", " ".join(VOCABULARY[:28])])
    )
    np.testing.assert_allclose(alone, padded, atol=1e-5)


def test_optimized_graph_has_fused_attention_and_static_int8(classifier):
    operators = load_optimized_graph(classifier[3].path).operators
    assert operators["MultiHeadAttention"] == 2
    assert operators["Add"] <= 6  # Embeddings and skip connections, but no bias.
    assert not operators.keys() & {"Softmax", "MatMul", "Gemm", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}


def test_evaluate_reads_the_tokenizer_and_classes_from_the_file(classifier, tmp_path):
    directory, _, tokenizer, result = classifier
    texts = make_sentences(30, seed=2)
    labels = run_on_texts(result.path, tokenizer, texts).argmax(1) ^ (np.arange(30) < 6)
    rows = [json.dumps({"text": text, "label": ["Bad", "GOOD"][y]}) for text, y in zip(texts, labels, strict=True)]
    (tmp_path / "d.jsonl").write_text("\n".join(rows))
    assert onnxpress.evaluate(result.path, tmp_path / "d.jsonl").outputs["logits"]["top1"].value == 80
    assert json.loads(Session(result.path).metadata["onnxpress"])["tokenizer"]["max_length"] == 32
    assert directory.name.encode() not in result.path.read_bytes()
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path)), pytest.raises(ValueError, match="--tokenizer"):
        onnxpress.evaluate(result.path, tmp_path / "d.jsonl")


def test_transformer_rows_are_shown_to_be_independent(classifier):
    assert find_row_coupling(Session(classifier[3].path), 32) is None


def test_portable_token_classifier_has_only_standard_operators(tmp_path):
    model, tokenizer = save_bert(tmp_path, "BertForTokenClassification", num_labels=5, num_hidden_layers=1)
    result = onnxpress.compress(
        f"hf:{tmp_path}", tmp_path / "m.onnx", data=write_texts(tmp_path, 200), target="portable"
    )
    assert {node.domain for node in onnx.load(result.path).graph.node} == {""}
    texts = make_sentences(9, seed=1)
    assert (
        compute_relative_error(run_on_texts(result.path, tokenizer, texts), call_on_texts(model, tokenizer, texts))
        < 0.2
    )
    assert 0 < result.accuracy.outputs["logits"]["kl"].value < 0.01


def test_sentence_embeddings_use_the_configured_pooling(tmp_path):
    model, tokenizer = save_bert(tmp_path, "BertModel", num_hidden_layers=1)
    add_pooling_config(tmp_path, "Transformer", "Pooling", "Normalize")
    result = onnxpress.export(f"hf:{tmp_path}", tmp_path / "m.onnx")
    expected = torch.nn.functional.normalize(call_on_texts(model, tokenizer, ["w1 w2"]).mean(1))
    assert compute_relative_error(run_on_texts(result.path, tokenizer, ["w1 w2", "w3 w4 w5 w6"])[:1], expected) < 1e-5
    assert find_row_coupling(Session(result.path), 32) is None


def test_unsupported_checkpoints_are_rejected(tmp_path):
    save_bert(tmp_path, "BertModel", num_hidden_layers=1)
    add_pooling_config(tmp_path, "Transformer", "Pooling", "Dense")
    with pytest.raises(ValueError, match="has the modules Transformer, Pooling, Dense"):
        onnxpress.export(f"hf:{tmp_path}", tmp_path / "m.onnx")
    (tmp_path / "modules.json").unlink()
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(ValueError, match=r"no weights for classifier\.bias"):
        onnxpress.export(f"hf:{tmp_path}", tmp_path / "m.onnx")


def test_image_classifier_declares_its_preprocessing_and_classes(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label={0: "dog", 1: "cat"}, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.2, 0.4, 0.6])
    for part in (model, processor):
        part.save_pretrained(tmp_path / "vit")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)).resize((40, 24))
    logits = model(**processor(image, return_tensors="pt")).logits
    (directory := tmp_path / "images" / config.id2label[int(logits.argmax())]).mkdir(parents=True)
    image.save(directory / "a.png")
    result = onnxpress.export(f"hf:{tmp_path / 'vit'}", tmp_path / "m.onnx")
    assert onnxpress.evaluate(result.path, directory.parent).outputs["logits"]["top1"].value == 100
    dataset = open_data_for_session(session := Session(result.path), directory.parent)
    assert compute_relative_error(session(dataset.read_head(1).inputs)[0], logits) < 1e-4
