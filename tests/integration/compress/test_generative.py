import functools
import json
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import transformers
from click.testing import CliRunner

import onnxpress
from onnxpress.cli.commands import main
from onnxpress.runtime.generation.greedy import pad_left
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.generative_directories import build_tokenizer, make_text, write_clip

TOKENS = {"vocab_size": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 72, "num_attention_heads": 4, "num_hidden_layers": 1, "max_position_embeddings": 32}
STACKS = {"d_model": 64, "decoder_start_token_id": 1}
WHISPER = {
    f"{x}_{key}": n
    for x in ("encoder", "decoder")
    for key, n in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 64)]
}
ARCHITECTURES = {
    "llama": (
        "LlamaForCausalLM",
        SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "tie_word_embeddings": True},
    ),
    "gpt2": ("GPT2LMHeadModel", SIZES),
    "t5": ("T5ForConditionalGeneration", STACKS | {"d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4}),
    "whisper": (
        "WhisperForConditionalGeneration",
        STACKS
        | WHISPER
        | {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 16, "begin_suppress_tokens": None},
    ),
}


@pytest.fixture(scope="module")
def create_source(tmp_path_factory):
    """For an architecture: its `hf:` spec, its data, and its weight count."""

    @functools.cache
    def create(architecture):
        directory, (class_name, options) = tmp_path_factory.mktemp(architecture), ARCHITECTURES[architecture]
        torch.manual_seed(0)
        model_class = getattr(transformers, class_name)
        model = model_class(model_class.config_class(**TOKENS, **options)).eval()
        for name, parameter in model.named_parameters():
            parameter.data.normal_(float("norm" in name or "ln_" in name), 0.1)
        model.save_pretrained(directory / "model")
        build_tokenizer().save_pretrained(directory / "model")
        if architecture == "whisper":
            transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(directory / "model")
            for index in range(12):
                write_clip(directory / "data" / f"{index}.wav", index)
        else:
            (directory / "data.txt").write_text("\n".join(make_text(30, seed) for seed in range(16)))
        data = directory / ("data" if architecture == "whisper" else "data.txt")
        return f"hf:{directory / 'model'}", data, sum(x.numel() for x in model.parameters())

    return create


@pytest.fixture(autouse=True)
def short_outputs(monkeypatch):
    for module in ("compressor.data.generative.completion", "runtime.generation.evaluation"):
        monkeypatch.setattr(f"onnxpress.{module}.MAX_OUTPUT_TOKENS", 6)


def count_bytes(directory):
    return sum(path.stat().st_size for path in (directory / "onnx").iterdir())


def count_kernel_bits(directory):
    nodes = (node for path in directory.glob("onnx/*.onnx") for node in onnx.load(path).graph.node)
    return Counter(x.i for node in nodes if node.op_type == "MatMulNBits" for x in node.attribute if x.name == "bits")


@pytest.mark.usefixtures("single_size_trial")
@pytest.mark.parametrize("architecture", ["gpt2", "t5", "whisper"])
def test_size_counts_the_directory_and_each_weight_once(architecture, create_source, tmp_path):
    spec, data, weight_count = create_source(architecture)
    size = 30_000 + int(0.75 * weight_count)
    result = onnxpress.compress(spec, tmp_path / "small", data=data, size=size)
    assert 0.9 * size < result.bytes == count_bytes(tmp_path / "small") <= size
    assert result.accuracy.outputs["logits"]["token_kl"].value < 0.01
    assert all(layer.form == "grid" for layer in result.layers)
    assert sum(layer.weights for layer in result.layers) > 0.95 * weight_count
    assert sum(count_kernel_bits(tmp_path / "small").values()) >= 4


def test_tokens_do_not_depend_on_batch_or_padding_and_weights_stay_codes(create_source, tmp_path):
    spec, data, weight_count = create_source("llama")
    arguments = ["compress", spec, "--data", str(data), "-o", str(tmp_path / "small"), "--json"]
    run = CliRunner().invoke(main, [*arguments, "--report", str(tmp_path / "report.html")], catch_exceptions=False)
    result = json.loads(run.stdout)
    assert result["accuracy"]["outputs"]["logits"]["token_kl"]["value"] < 0.015
    assert result["original_bytes"] > 4 * result["bytes"]
    assert "perplexity" in (tmp_path / "report.html").read_text()
    assert load_optimized_graph(tmp_path / "small/onnx/model.onnx").weight_bytes < 3 * weight_count
    session, rows = GenerativeSession(tmp_path / "small"), [[5, 9, 13], [7, 3, 22, 21, 8, 10, 11]]
    alone = session.compute_logits(*pad_left(rows[:1]))[0]
    np.testing.assert_allclose(session.compute_logits(*pad_left(rows))[0, -3:], alone, atol=1e-3)


def test_coarse_layers_run_on_4_bit_kernels(create_source, tmp_path):
    spec, data, _ = create_source("llama")
    result = onnxpress.compress(spec, tmp_path / "small", data=data, max_drop=8)
    assert count_kernel_bits(tmp_path / "small")[4]
    assert result.accuracy.outputs["logits"]["token_kl"].value < 0.5


@pytest.mark.parametrize("options", [{"target": "portable", "size": "200KB"}, {"data": None}])
def test_portable_and_data_free_directories_compute_in_float(options, create_source, tmp_path):
    spec, data, _ = create_source("llama")
    result = onnxpress.compress(spec, tmp_path / "small", **{"data": data, "eval_data": data} | options)
    assert not count_kernel_bits(tmp_path / "small")
    assert result.accuracy.outputs["logits"]["token_kl"].value < 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speedup": 2}, "speedup does not apply"), ({"data": ["bj bk"]}, "give at least 8"), ({"size": 9}, "no working")],
)
def test_unusable_request_is_refused_and_writes_nothing(options, message, create_source, tmp_path):
    spec, data, _ = create_source("llama")
    with pytest.raises(ValueError, match=message):
        onnxpress.compress(spec, tmp_path / "small", **{"data": data} | options)
    assert not list(tmp_path.iterdir())
