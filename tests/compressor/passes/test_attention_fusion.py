import pytest
import timm
import torch
from torch import nn

from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.channel_groups import find_channel_groups, select_prunable_groups
from onnxpress.compressor.graph.flat_model import FlatModel
from onnxpress.compressor.graph.layers import count_macs, find_layers
from onnxpress.compressor.graph.operators import multi_head_attention
from onnxpress.compressor.graph.tracing import trace_model
from onnxpress.compressor.passes.attention_fusion import fuse_attention
from onnxpress.compressor.passes.smoothquant import apply_smoothquant
from tests.fixtures.models import compute_relative_error, trace_graph


class AttentionModel(nn.Module):
    def __init__(self, mask, split):
        super().__init__()
        self.embedding, self.qkv, self.out = nn.Embedding(9, 64), nn.Linear(64, 192), nn.Linear(64, 8)
        self.mask, self.split = mask, split

    def forward(self, ids, padding_mask):
        batch, length = ids.shape
        indices = torch.arange(length)
        mask = self.mask(padding_mask.bool()[:, None, None], (indices[:, None] - indices).abs())
        y = nn.functional.scaled_dot_product_attention(*self.split(self.qkv(self.embedding(ids)), batch, length), mask)
        return self.out(y.transpose(1, 2).reshape(batch, length, 64))


def split_by_role(y, batch, length):
    return y.view(batch, length, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind(0)


def split_by_head(y, batch, length):
    return y.view(batch, length, 4, 3, 16).permute(3, 0, 2, 1, 4).unbind(0)


@pytest.mark.parametrize(
    ("mask", "split", "is_fused"),
    [
        (lambda padding_mask, distance: padding_mask, split_by_role, True),
        (lambda padding_mask, distance: (~padding_mask).float() * -1e9, split_by_role, True),
        (lambda padding_mask, distance: padding_mask & (distance < 200), split_by_role, False),
        (lambda padding_mask, distance: (distance < 200)[None, None], split_by_role, False),
        (lambda padding_mask, distance: (~padding_mask).float() * -1e9 - distance, split_by_role, False),
        (lambda padding_mask, distance: padding_mask, split_by_head, False),
    ],
)
def test_fuse_attention_rewrites_only_plain_attention(mask, split, is_fused):
    model = AttentionModel(mask, split)
    ids = torch.randint(9, (3, 7))
    padding_mask = torch.ones(3, 7, dtype=torch.int64)
    padding_mask[1, 4:] = 0
    graph = fuse_attention(
        trace_model(
            FlatModel(model, [None] * 2), (ids[:2, :5], padding_mask[:2, :5]), ({0: "batch", 1: "sequence"},) * 2
        )
    )
    assert compute_relative_error(graph(ids, padding_mask)[0], model(ids, padding_mask)) < 1e-5
    assert any(node.target is multi_head_attention for node in graph.nodes) == is_fused
    groups, blocked = select_prunable_groups(find_channel_groups(graph))
    assert ([group.unit_size for group in groups], [*blocked.values()]) == (
        ([16], []) if is_fused else ([], [["qkv.weight"]])
    )


def test_fuse_attention_computes_only_the_read_token_in_the_last_layer():
    model = timm.models.VisionTransformer(32, 4, embed_dim=32, depth=2, num_heads=2, num_classes=5).eval()
    unfused = trace_graph(model, x := torch.randn(3, 3, 32, 32))
    graph = fuse_attention(unfused)
    assert compute_relative_error(graph(x)[0], model(x)) < 1e-5
    assert count_macs(graph) < 0.65 * count_macs(unfused)


def test_smoothquant_scales_an_outlier_channel_and_preserves_the_function():
    model, x = nn.Linear(32, 16), torch.randn(20, 6, 32)
    x[:, :, 3] *= 30
    model.weight.data[:, 3] /= 30
    graph = trace_graph(model, x)
    smoothed = apply_smoothquant(graph, find_layers(graph)[0], make_tensor_dataset([x]))
    assert compute_relative_error(smoothed(x)[0], model(x)) < 1e-5
    assert (x * smoothed.tensors["weight_evening"]).abs().max() < 5
