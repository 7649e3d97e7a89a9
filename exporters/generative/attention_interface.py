"""An attention implementation for transformers that traces to one placeholder node, with an additive mask."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

PLACEHOLDER_DOMAIN = "onnxpress"
_IMPLEMENTATION_NAME = "onnxpress_placeholder"
_MASKED_SCORE = -1e30  # Finite, also with a bias added, so that a query at a padded position gives no NaN.


def register_placeholder_attention() -> str:
    """Register the implementation with transformers, and return its name."""
    AttentionInterface.register(_IMPLEMENTATION_NAME, _emit_attention)
    AttentionMaskInterface.register(_IMPLEMENTATION_NAME, _make_additive_mask)
    return _IMPLEMENTATION_NAME


def _emit_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The node takes (batch, heads, length, head size) tensors and a bias, and returns (batch, length, width)."""
    if s_aux is not None:
        raise NotImplementedError(f"{type(module).__name__} has attention sinks, which are not supported")
    bias = attention_mask
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    batch_size, head_count, length, head_size = query.shape
    output = torch.onnx.ops.symbolic(
        f"{PLACEHOLDER_DOMAIN}::Attention",
        [query, key, value] + ([] if bias is None else [bias]),
        {"scale": float(head_size**-0.5 if scaling is None else scaling), "softcap": float(softcap or 0)},
        dtype=query.dtype,
        shape=(batch_size, length, head_count * value.shape[3]),
        version=1,
    )
    return output.view(batch_size, length, head_count, value.shape[3]), None


def _make_additive_mask(
    attention_mask: Tensor | None = None, allow_is_bidirectional_skip: bool = False, **arguments: Any
) -> Tensor | None:
    """The model's own mask, such as a sliding window, with shape (batch, 1, query length, key length)."""
    if allow_is_bidirectional_skip and attention_mask is None and not arguments.get("local_size"):
        return None
    arguments["allow_is_causal_skip"] = False
    is_visible = sdpa_mask(**arguments)
    assert is_visible is not None
    if attention_mask is not None:  # Broadcasting takes fewer nodes than the indexing in `sdpa_mask`.
        is_visible = is_visible & attention_mask[:, None, None, :]
    return torch.where(is_visible, 0.0, _MASKED_SCORE)
