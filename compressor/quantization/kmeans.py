"""Entropy-constrained k-means for blocks of weights, as plain tensor functions.

The distance from block v to centroid c is `(v - c) M (v - c)^T`, where each block may have its own d x d metric M.
"""

import torch
from torch import Tensor

from onnxpress.compressor.calibration.factorization import HessianFactorization

_MAX_DISTANCE_COUNT = 2**20  # Distances are computed in chunks that fit in the CPU cache.
_COLUMN_BLOCK_SIZE = 128  # Compensation is applied lazily per panel of columns, as matrix products.


def assign_nearest(blocks: Tensor, metrics: Tensor, centroids: Tensor, penalties: Tensor) -> Tensor:
    """For (groups, n, d) blocks and (groups, d, d) metrics: the centroid that minimizes distance plus penalty."""
    projected = metrics @ centroids.T
    norms = (projected * centroids.T).sum(1, keepdim=True).add_(penalties)
    parts = blocks.split(max(_MAX_DISTANCE_COUNT // norms.numel(), 1), 1)
    return torch.cat([torch.baddbmm(norms, part, projected, alpha=-2).min(2).indices for part in parts], 1)


def assign_with_compensation(
    values: Tensor, centroids: Tensor, penalties: Tensor, factorization: HessianFactorization
) -> tuple[Tensor, Tensor]:
    """Assign (groups, rows, columns) values block by block, with GPTQ error compensation between blocks.

    Returns:
        The centroid indices, and the compensated blocks that were assigned, both in the order of `values`.
    """
    d = centroids.shape[1]
    residuals = values[:, :, factorization.permutation]
    targets = residuals.clone()
    metrics = factorization.compute_block_metrics(d).unbind(1)
    assignments = []
    panel_width = d * max(_COLUMN_BLOCK_SIZE // d, 1)
    for start in range(0, residuals.shape[2], panel_width):
        stop = min(start + panel_width, residuals.shape[2])
        # `residuals` holds the errors of the assigned columns.
        pending = targets[:, :, start:stop].baddbmm(
            residuals[:, :, :start], factorization.unit_triangular[:, :start, start:stop]
        )
        for first in range(start, stop, d):
            block = slice(first, first + d)
            after = first + d - start
            assignments.append(
                assign_nearest(pending[:, :, after - d : after], metrics[first // d], centroids, penalties)
            )
            errors = residuals[:, :, block].sub_(centroids[assignments[-1]])
            pending[:, :, after:] += errors @ factorization.unit_triangular[:, block, first + d : stop]
        targets[:, :, start:stop] = pending
    inverse_permutation = factorization.permutation.argsort()
    return torch.stack(assignments, 2)[:, :, inverse_permutation[::d] // d], targets[:, :, inverse_permutation]


def run_kmeans(
    blocks: Tensor,
    metrics: Tensor,
    counts: Tensor,
    centroids: Tensor,
    step_count: int,
    rate_penalty: float,
    centroid_bits: float,
) -> tuple[Tensor, Tensor]:
    """Refine `centroids` by Lloyd iterations, for (n, d) blocks with sample weights `counts`.

    With a `rate_penalty`, a block also pays for its index's code length and its part of `centroid_bits` (Chou,
    Lookabaugh and Gray, 1989), so unprofitable clusters become empty. In the first half of the steps an empty cluster
    is reseeded at one of the blocks with the largest error; later it is dropped.

    Returns:
        The centroids in use, and the penalty of each.
    """
    d = blocks.shape[1]
    projected = (blocks[:, None] @ metrics)[:, 0]
    terms = torch.cat([metrics.flatten(1), projected], 1)
    block_norms = (projected * blocks).sum(1)
    weighted = torch.cat([terms, torch.ones_like(block_norms)[:, None]], 1) * counts[:, None]
    penalties = centroids.new_zeros(len(centroids))
    eye = torch.eye(d, device=centroids.device)
    for step in range(step_count):
        centroid_terms = torch.cat([(centroids[:, :, None] * centroids[:, None]).flatten(1), -2 * centroids], 1).T
        best = [
            torch.addmm(penalties, part, centroid_terms).min(1)
            for part in terms.split(max(_MAX_DISTANCE_COUNT // len(centroids), 1))
        ]
        costs, indices = (torch.cat(parts) for parts in zip(*best, strict=True))
        sums = weighted.new_zeros(len(centroids), weighted.shape[1]).index_add_(0, indices, weighted)
        metric_sums = sums[:, : d * d].view(-1, d, d)
        projected_sums = sums[:, d * d : -1]
        member_counts = sums[:, -1]
        # The ridge keeps a centroid fixed along directions in which its metric is zero.
        ridge = 1e-4 * metric_sums.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-20
        centroids = torch.linalg.solve(metric_sums + ridge[:, :, None] * eye, projected_sums + ridge * centroids)

        empty = (member_counts == 0).nonzero()[:, 0]
        if 2 * step < step_count - 1:
            worst = (costs + block_norms - penalties[indices]).topk(min(len(empty), len(blocks))).indices
            centroids[empty[: len(worst)]], member_counts[empty[: len(worst)]] = blocks[worst], counts[worst]
        centroids, member_counts = centroids[member_counts > 0], member_counts[member_counts > 0]
        penalties = rate_penalty * (torch.log2(member_counts.sum() / member_counts) + centroid_bits / member_counts)
    return centroids, penalties
