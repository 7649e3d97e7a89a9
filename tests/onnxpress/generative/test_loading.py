import json

import torch
import transformers

from onnxpress.generative.loading import load_generative_model
from onnxpress.generative.request import is_generative_request
from tests.fixtures.generative_models import build_generative_model
from tests.fixtures.texts import save_bert

CHAT_TEMPLATE = "{{ messages[0]['content'] }}"


def test_files_take_the_forms_that_transformers_js_reads(tmp_path):
    build_generative_model("whisper").bfloat16().save_pretrained(tmp_path)
    tokenizer = transformers.WhisperTokenizer(vocab={"a": 0, "b": 1}, merges=[], chat_template=CHAT_TEMPLATE)
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(8), tokenizer).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["max_target_positions"]
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded = load_generative_model(f"hf:{tmp_path}")
    contents = {name: json.loads(content) for name, content in loaded.files.items() if name.endswith(".json")}
    assert loaded.module.dtype == torch.float32
    assert contents["config.json"]["max_target_positions"] == 448
    assert contents["tokenizer_config.json"]["chat_template"] == CHAT_TEMPLATE
    assert contents["preprocessor_config.json"]["feature_size"] == 8
    assert not any(str(tmp_path).encode() in content for content in loaded.files.values())


def test_only_a_generative_model_without_an_onnx_suffix_asks_for_a_directory(tmp_path):
    build_generative_model("gpt2").save_pretrained(tmp_path / "gpt2")
    save_bert(tmp_path / "bert")
    requests = [("gpt2", "model-v1.5"), ("gpt2", "model.onnx"), ("bert", "model")]
    assert [is_generative_request(f"hf:{tmp_path / name}", output) for name, output in requests] == [True, False, False]
