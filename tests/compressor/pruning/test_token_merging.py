from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.graph.layers import count_macs
from onnxpress.compressor.graph.operators import merge_tokens
from onnxpress.compressor.passes.attention_fusion import fuse_attention
from onnxpress.compressor.pruning.depth import find_skippable_blocks
from onnxpress.compressor.pruning.token_merging import MergeSite, find_merge_sites, insert_token_merging, plan_merging
from onnxpress.exporters.targets.target import TARGETS
from tests.fixtures.models import FunctionModel, compute_relative_error, run_file, trace_graph


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.mlp = nn.Linear(32, 96), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + 4 * self.out(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + 4 * self.mlp(x).relu()


def build_transformer(read=lambda x: x[:, 0]):
    blocks = nn.Sequential(Block(), Block(), Block())
    return FunctionModel(lambda m, x: m.head(read(m.blocks(x))), blocks=blocks, head=nn.Linear(32, 8))


def make_repeated_tokens(count):
    """A class token, and then 8 distinct tokens that are each repeated."""
    tokens = torch.randn(count, 9, 32)
    return torch.cat([tokens[:, :1], tokens[:, 1:].repeat_interleave(8, 1)], 1)


def find_sites(model, x):
    graph = fuse_attention(trace_graph(model, x))
    return graph, find_merge_sites(graph, find_skippable_blocks(graph))


def test_merging_keeps_the_first_token_and_the_weighted_sum():
    x, sizes = torch.randn(3, 11, 8), torch.randint(1, 5, (3, 11, 1)).float()
    merged, merged_sizes = merge_tokens(x, sizes, torch.randn(3, 11, 8), 4, 5)
    assert merged.shape == (3, 6, 8)
    torch.testing.assert_close(merged[:, 0], x[:, 0])
    torch.testing.assert_close((merged * merged_sizes).sum(1), (x * sizes).sum(1))


def test_merging_equal_tokens_changes_no_output():
    graph, sites = find_sites(build_transformer(), x := make_repeated_tokens(4))
    assert len(sites) == 2  # The last block computes the class token only.
    merged = insert_token_merging(graph, {sites[0]: 0.3, sites[1]: 0.45})
    assert count_macs(merged) < 0.8 * count_macs(graph)
    torch.testing.assert_close(merged(x), graph(x), atol=1e-3, rtol=1e-3)


def test_model_that_returns_every_token_has_no_site():
    assert not find_sites(build_transformer(lambda x: x), make_repeated_tokens(2))[1]


def test_schedule_merges_where_the_loss_is_low():
    sites = [MergeSite(str(index), "") for index in range(5)]
    fractions = list(plan_merging(sites, [10, 5, 0.1, 0.05, 0.02], 0.7).values())
    assert fractions == sorted(fractions)
    assert fractions[1] < 0.1 < 0.3 < fractions[2]
    assert all(1 - later >= 0.699 * (1 - earlier) for earlier, later in pairwise([0, *fractions]))
    assert sum(fractions) / 6 == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.usefixtures("single_size_trial")
def test_speedup_merges_redundant_tokens(target, tmp_path, mac_based_speedup, monkeypatch):
    mac_costs = replace(TARGETS[target].cost_model, per_call=0, per_weight=0, per_element=0)
    monkeypatch.setitem(TARGETS, target, replace(TARGETS[target], cost_model=mac_costs))
    model, x = build_transformer(), make_repeated_tokens(60)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, speedup=1.35, size="1MB", target=target)
    assert "tokens are merged" in " ".join(result.notes)
    assert compute_relative_error(run_file(result.path, x[:3])[0], model(x[:3])) < 0.1
