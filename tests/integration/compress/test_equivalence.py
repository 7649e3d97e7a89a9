"""An export equals the caller's model on every input that the file accepts."""

import itertools
import math

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import onnxpress
from tests.fixtures.models import FunctionModel, build_mlp, compute_relative_error, run_file
from tests.fixtures.texts import make_sentences, save_bert

OnnxRuntimeFailure = onnxruntime.capi.onnxruntime_pybind11_state.Fail


def make_chunked_model(chunk_size):
    return FunctionModel(lambda self, x: torch.cat([self.mlp(c) for c in x.split(chunk_size)]), mlp=build_mlp())


@pytest.mark.parametrize("chunk_size", [16, 5000])
def test_file_fails_beyond_the_traced_batch_sizes(tmp_path, chunk_size):
    model, x = make_chunked_model(chunk_size), torch.randn(chunk_size + 1, 32)
    result = onnxpress.export(model, tmp_path / "m.onnx", data=x)
    assert any(f"a batch size of at most {chunk_size:,}" in note for note in result.notes)
    assert compute_relative_error(run_file(result.path, x[1:])[0], model(x[1:])) < 1e-5
    with pytest.raises(OnnxRuntimeFailure, match=f"needs a batch size of at most {chunk_size:,}"):
        run_file(result.path, x)


def test_model_with_a_batch_limit_is_compressed_and_evaluated(tmp_path):
    model, x = make_chunked_model(4), torch.randn(300, 32)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, size="20KB", activations="int8")
    assert onnxpress.evaluate(result.path, (x, model(x).argmax(1))).outputs["output"]["top1"].value > 90


def test_guard_between_equivalent_paths_sets_no_limit(tmp_path):
    model = FunctionModel(lambda self, x: self.mlp(x) if x.shape[0] < 8 else -self.mlp(x).neg(), mlp=build_mlp())
    x = torch.randn(40, 32)
    assert (
        compute_relative_error(run_file(onnxpress.export(model, tmp_path / "m.onnx", data=x).path, x)[0], model(x))
        < 1e-5
    )


def test_model_that_switches_itself_on_short_text_is_limited_to_it(tmp_path):
    save_bert(tmp_path / "bert")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BigBirdConfig(
        vocab_size=305, block_size=4, num_random_blocks=1, initializer_range=0.3, use_cache=False, **sizes
    )
    (tmp_path / "texts.txt").write_text("\n".join([*make_sentences(20), "w1 " * 29]))
    options = onnxpress.InputOptions(tokenizer=str(tmp_path / "bert"))
    model = transformers.BigBirdForSequenceClassification(config)
    result = onnxpress.export(model, tmp_path / "m.onnx", data=tmp_path / "texts.txt", inputs=options)
    assert any("a sequence size of at most 28" in note for note in result.notes)
    with pytest.raises(OnnxRuntimeFailure, match="at most 28"):
        run_file(result.path, *[torch.ones(1, 64, dtype=torch.int64)] * 3)


def test_causal_model_exports_although_masked_positions_differ(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_positions=32, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (3, 20))
    result = onnxpress.export(model, tmp_path / "m.onnx")
    assert (
        compute_relative_error(run_file(result.path, tokens, torch.ones_like(tokens))[0], model(tokens).logits) < 1e-4
    )


@pytest.mark.parametrize("has_float64_buffer", [False, True])
def test_float64_is_kept_where_it_matters(tmp_path, has_float64_buffer):
    model = FunctionModel(lambda self, x: self.mlp(((x - self.origin) / 60).float()), mlp=build_mlp())
    if has_float64_buffer:
        model.register_buffer("origin", torch.tensor(1.7e9 + 30, dtype=torch.float64))
    else:
        model.origin = 1.7e9
    x = 1.7e9 + 60 * torch.randn(300, 32).double()
    np.savetxt(tmp_path / "data.csv", x, "%.3f", ",")
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=tmp_path / "data.csv")
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.03


def test_float64_becomes_float32_where_it_does_not_matter(tmp_path):
    model, x = build_mlp().double(), torch.randn(20, 32).double()
    result = onnxpress.export(model, tmp_path / "m.onnx", data=x)
    assert compute_relative_error(run_file(result.path, x.float())[0], model(x)) < 1e-5


def subtract_running_mean(self, x):
    output = self.mlp(x - self.history)
    self.history.lerp_(x.mean(0), 0.001)
    return output


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (subtract_running_mean, "updates the buffer history"),
        (lambda self, x: self.mlp(x + torch.randn_like(x)), "random operator randn_like"),
    ],
)
def test_impure_model_is_refused_with_the_cause(tmp_path, function, cause):
    model = FunctionModel(function, mlp=build_mlp())
    model.register_buffer("history", torch.zeros(32))
    with pytest.raises(onnxpress.CheckFailed, match=cause):
        onnxpress.export(model, tmp_path / "m.onnx", data=torch.randn(16, 32))


def test_buffer_that_does_not_reach_the_outputs_may_change(tmp_path):
    model, x = FunctionModel(lambda self, x: [self.calls.add_(1), self.mlp(x)][1], mlp=build_mlp()), torch.randn(4, 32)
    model.register_buffer("calls", torch.zeros(()))
    assert (
        compute_relative_error(run_file(onnxpress.export(model, tmp_path / "m.onnx", data=x).path, x)[0], model(x))
        < 1e-5
    )


def test_infinite_mask_is_accepted_as_data(tmp_path):
    class MaskedPooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = build_mlp()

        def forward(self, x, mask):
            return (self.mlp(x) * (x[:, :, 0] + mask).softmax(1)[:, :, None]).sum(1)

    model, x, mask = MaskedPooling(), torch.randn(300, 4, 32), torch.zeros(300, 4)
    mask[::2, 2:] = -torch.inf
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=(x, mask))
    assert compute_relative_error(run_file(result.path, x, mask)[0], model(x, mask)) < 0.03


def build_random_model(generator):
    """A network of random rank, widths and activations, which may process its batch in chunks."""
    rank = int(generator.integers(3))
    widths = [int(n) for n in generator.integers(16, 64, generator.integers(3, 5))]
    layers = []
    for in_width, out_width in itertools.pairwise(widths):
        layers.append([nn.Linear, nn.Conv1d, nn.Conv2d][rank](in_width, out_width, *[3, 1, 1] * (rank > 0)))
        layers.append(generator.choice([nn.ReLU, nn.ReLU6, nn.GELU, nn.Tanh])())
    body = nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * 4**rank, 3))
    chunk_size = generator.choice([None, 7, 100])
    model = FunctionModel(lambda self, x: torch.cat([self.body(c) for c in x.split(chunk_size)]), body=body)
    return model if chunk_size else body, (widths[0], *[4] * rank), chunk_size or math.inf


@pytest.mark.parametrize("seed", range(6))
def test_random_model_matches_at_unseen_batch_sizes_and_scales(tmp_path, seed):
    torch.manual_seed(seed)
    model, shape, max_batch_size = build_random_model(np.random.default_rng(seed))
    data = torch.randn(400, *shape)
    lossless = onnxpress.export(model, tmp_path / "lossless.onnx", data=data).path
    compressed = onnxpress.compress(model, tmp_path / "small.onnx", data=data).path
    for batch_size, scale in itertools.product((3, 7, 97, 150), (0.5, 1.3, 2.0)):
        x = scale * torch.randn(batch_size, *shape)
        if batch_size > max_batch_size:
            with pytest.raises(OnnxRuntimeFailure, match="batch size"):
                run_file(compressed, x)
            continue
        expected = model(x).detach().numpy()
        deviation = model(max(scale, 1) * data).std(0).max().item()
        assert np.abs(run_file(lossless, x)[0] - expected).max() < 1e-4 * deviation
        assert np.sqrt(np.square(run_file(compressed, x)[0] - expected).mean()) < 0.052 * deviation
