import pytest
import torch
from torch import nn

import onnxpress
from tests.fixtures.models import (
    FunctionModel,
    build_conv_net,
    compute_relative_error,
    make_blobs,
    make_labelled_images,
    make_smooth_images,
    run_file,
)
from tests.fixtures.texts import make_sentences, save_bert

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("method", ["one-shot", "early-bird"])
def test_ticket_and_codebooks_work_on_cuda(tmp_path, method):
    x, y = make_labelled_images(400)
    common = {"data": (x, y), "device": "cuda"}
    run = onnxpress.ticket(build_conv_net(), tmp_path / "run", method=method, sparsity=0.5, steps=300, **common)
    assert run.final.accuracy.value > 50
    onnxpress.compress(run.model, tmp_path / "m.onnx", method="pq", block=2, size="40KB", distil=1, **common)
    assert compute_relative_error(run_file(tmp_path / "m.onnx", x)[0], run.model(x)) < 0.2


def test_depth_pruning_works_on_cuda(tmp_path):
    model, (x, _) = nn.Sequential(*(onnxpress.Highway(16, -6.0) for _ in range(20)), nn.Linear(16, 4)), make_blobs(1000)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, speedup=1.5, device="cuda")
    assert len(result.layers) < 41
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.1


def run_attention(self, x):
    query, key, value = self.qkv(x).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4).unbind(0)
    x = x + self.out(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
    return self.read_head(x[:, 0])


@pytest.mark.parametrize(
    ("model", "data", "note"),
    [
        (build_conv_net, lambda: make_smooth_images(200, size=64), "resizes them"),
        (
            lambda: FunctionModel(run_attention, qkv=nn.Linear(64, 192), out=nn.Linear(64, 64), head=nn.Linear(64, 9)),
            lambda: torch.randn(400, 12, 64) * torch.logspace(-1, 0, 64),
            "heads were removed",
        ),
    ],
)
def test_structured_pruning_works_on_cuda(tmp_path, mac_based_speedup, model, data, note):
    model, x = model(), data()
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, speedup=2.5, time="20s", device="cuda")
    assert note in " ".join(result.notes)
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.3


def test_text_model_compresses_on_cuda(tmp_path):
    model, _ = save_bert(tmp_path)
    model.bert.embeddings.word_embeddings.weight.data += 0.2 * torch.randn(64)
    (tmp_path / "data.txt").write_text("\n".join(make_sentences(400)))
    result = onnxpress.compress(
        model,
        tmp_path / "m.onnx",
        data=tmp_path / "data.txt",
        device="cuda",
        inputs=onnxpress.InputOptions(tokenizer=str(tmp_path)),
    )
    assert result.bytes < result.original_bytes / 3
    assert result.accuracy.outputs["logits"]["kl"].value < 0.02
