"""Operator sets that several analyses match, and the operators that passes insert."""

from collections.abc import Callable

import torch
from torch import Tensor

aten = torch.ops.aten
ACTIVATION_FUNCTIONS = {
    getattr(aten, name).default
    for name in ("relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "hardswish")
}
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
POOLS = {getattr(aten, f"{kind}_pool{rank}d").default for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)}

MASKED_SCORE = -1e4  # Added to the scores of padding tokens, as onnxruntime's MultiHeadAttention does.


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding_mask: Tensor | None,
    head_size: int,
    scale: float,
    key_sizes: Tensor | None = None,
) -> Tensor:
    """Attention on (batch, tokens, heads * head_size) operands. `padding_mask` is (batch, tokens), 0 at padding.

    Args:
        key_sizes: (batch, tokens, 1): the number of tokens that each merged key stands for.
    """
    query, key, value = (x.unflatten(2, (-1, head_size)) for x in (query, key, value))
    scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * scale
    if padding_mask is not None:
        scores = scores + ((padding_mask == 0).float() * MASKED_SCORE)[:, None, None]
    if key_sizes is not None:
        scores = scores + key_sizes.log().transpose(1, 2)[:, None]
    return (scores.softmax(3) @ value.transpose(1, 2)).transpose(1, 2).flatten(2)


def merge_tokens(x: Tensor, sizes: Tensor | None, key: Tensor, head_size: int, count: int) -> tuple[Tensor, Tensor]:
    """Average `count` even tokens into the odd ones with the most similar keys. The first token stays as it is.

    Returns:
        The remaining tokens, and (batch, tokens, 1) the number of original tokens in each.
    """
    sizes = torch.ones_like(x[:, :, :1]) if sizes is None else sizes
    directions = torch.nn.functional.normalize(key.detach().unflatten(2, (-1, head_size)).sum(2), dim=2)
    similarities, partners = (directions[:, 2::2] @ directions[:, 1::2].transpose(1, 2)).max(2)
    order = similarities.topk(similarities.shape[1]).indices
    sources, kept = 2 * order[:, :count, None] + 2, 2 * order[:, count:, None] + 2
    # A product with a one-hot matrix has kernels on every provider, unlike a scatter with a reduction.
    is_partner = (
        partners.gather(1, order[:, :count])[:, None] == torch.arange(x.shape[1] // 2, device=x.device)[:, None]
    )
    weights = is_partner.to(x.dtype) * sizes.gather(1, sources).transpose(1, 2)
    merged_sizes = sizes[:, 1::2] + weights.sum(2, keepdim=True)
    merged = (x[:, 1::2] * sizes[:, 1::2] + weights @ x.gather(1, sources.expand(-1, -1, x.shape[2]))) / merged_sizes
    return (
        torch.cat([x[:, :1], x.gather(1, kept.expand(-1, -1, x.shape[2])), merged], 1),
        torch.cat([sizes[:, :1], sizes.gather(1, kept), merged_sizes], 1),
    )


def pad_implicitly(x: Tensor, pad: Callable[[Tensor], Tensor]) -> Tensor:
    """Zero padding that the file's convolution applies itself, but that ATen's convolutions have no argument for."""
    return pad(x)
