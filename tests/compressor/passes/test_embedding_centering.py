import pytest
import torch
from torch import nn

from onnxpress.compressor.passes.embedding_centering import center_embeddings
from tests.fixtures.models import FunctionModel, compute_relative_error, trace_graph


def make_table(offset):
    return nn.Embedding.from_pretrained(torch.randn(400, 64) + offset * torch.randn(64))


def test_centering_preserves_the_function_of_a_table_read_twice():
    model = FunctionModel(lambda self, x: self.table(x) * self.table(x.flip(1)), table=make_table(offset=2))
    x = torch.randint(400, (8, 5))
    centered = center_embeddings(trace_graph(model, x))
    assert compute_relative_error(centered(x)[0], model(x)) < 1e-6
    assert float(centered.tensors["table.weight"].square().mean()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["centered", "tied", "pruned"])
def test_centering_skips_unsuitable_tables(kind):
    model = nn.Sequential(make_table(offset=0 if kind == "centered" else 2), nn.Linear(64, 400))
    if kind == "tied":
        model[1].weight = model[0].weight
    if kind == "pruned":
        model[0].weight.data[:, ::2] = 0
    assert center_embeddings(trace_graph(model, torch.randint(400, (8, 5)))) is None
