"""Token merging (Bolya et al., 2023): after attention, the most similar tokens of a vision transformer are averaged."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import fx

from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.graph.operators import merge_tokens, multi_head_attention
from onnxpress.compressor.pruning.depth import SkippableBlock

TRIAL_FRACTION = 0.4  # Of the tokens, to measure a site's loss with.
MERGING_SHARES = (0.5, 0.8, 1.1, 1.5)  # The parts of the requested reduction, in octaves, to try by merging.
_SCHEDULE_COUNT = 16  # Over that range.
_COST_MARGIN = 0.9  # The search ends below the requested cost, since it aims above its goal.
_MIN_TOKEN_COUNT = 32
_MAX_MERGED_FRACTION = 0.9
_MAX_SITE_FRACTION = 0.3  # Of the tokens that reach one site. Near a half, even dissimilar tokens must be paired.
_LOSS_EXPONENT = 2.5  # The loss grows with this power of the fraction merged so far.
_MIN_LOSS_DECAY = 0.05  # Each site's loss is taken to exceed the next one's by at least this fraction.


class MergeSite(NamedTuple):
    """By node name: an attention, whose keys measure similarity, and the end of its residual block."""

    attention: str
    exit: str


def find_merge_sites(graph: ModelGraph, blocks: Sequence[SkippableBlock]) -> list[MergeSite]:
    """The self-attention blocks over a fixed number of tokens, after which the graph takes fewer."""
    sites = []
    for node in graph.fx_graph.find_nodes(op="call_function", target=multi_head_attention):
        block = next((x for x in blocks if x.entry < node < x.exit), None)
        if graph.sample_axes or block is None or node.args[3] is not None:
            continue
        token_counts = {graph.shapes[x][1] for x in (block.exit, *node.all_input_nodes)}
        if len(graph.shapes[block.exit]) == 3 and len(token_counts) == 1 and min(token_counts) >= _MIN_TOKEN_COUNT:
            sites.append(MergeSite(node.name, block.exit.name))
    # The usable sites are the last ones, since every later node must accept fewer tokens.
    return next((sites[i:] for i, site in enumerate(sites) if _keeps_output_shapes(graph, site)), [])


def _keeps_output_shapes(graph: ModelGraph, site: MergeSite) -> bool:
    merged = insert_token_merging(graph, {site: TRIAL_FRACTION})
    try:
        return [merged.shapes.get(n) for n in merged.outputs] == [graph.shapes.get(n) for n in graph.outputs]
    except RuntimeError:  # An operator has the token count built in.
        return False


def plan_merging(
    sites: Sequence[MergeSite], trial_losses: Sequence[float], cost_fraction: float
) -> dict[MergeSite, float]:
    """The fraction of the tokens to have merged by each site, for the least loss at `cost_fraction` of the work.

    Merging at one site rather than the next saves one layer's work on those tokens, and costs the difference of the two
    sites' losses. So the fractions follow from equal marginal losses.
    """
    losses = np.maximum.accumulate(np.array(trial_losses)[::-1])[::-1]
    differences = np.maximum(-np.diff(losses, append=0.0), _MIN_LOSS_DECAY * losses)
    shape = np.maximum.accumulate(differences ** (-1 / (_LOSS_EXPONENT - 1)))
    schedules = np.minimum(np.geomspace(0.01 / shape[-1], 1 / shape[0], 256)[:, None] * shape, _MAX_MERGED_FRACTION)
    for index in range(len(sites)):
        remaining = 1 - schedules[:, index - 1] * bool(index)
        schedules[:, index] = schedules[:, index].clip(max=1 - (1 - _MAX_SITE_FRACTION) * remaining)
    costs = 1 - schedules.sum(1) / (len(sites) + 1)
    return dict(zip(sites, schedules[np.abs(costs - cost_fraction).argmin()].tolist(), strict=True))


def measure_schedules(
    graph: ModelGraph,
    sites: Sequence[MergeSite],
    trial_losses: Sequence[float],
    cost_fraction: float,
    measure_loss: Callable[[ModelGraph], float],
) -> Iterator[tuple[dict[MergeSite, float], float]]:
    """Schedules around `cost_fraction`, with their losses. A few are measured, and the others interpolated."""

    def plan_schedule(share: float) -> dict[MergeSite, float]:
        return plan_merging(sites, trial_losses, (_COST_MARGIN * cost_fraction) ** share)

    losses = [measure_loss(insert_token_merging(graph, plan_schedule(share))) for share in MERGING_SHARES]
    log_losses = np.log(np.maximum.accumulate(losses))
    for share in np.linspace(MERGING_SHARES[0], MERGING_SHARES[-1], _SCHEDULE_COUNT):
        yield plan_schedule(share), float(np.exp(np.interp(share, MERGING_SHARES, log_losses)))


def insert_token_merging(graph: ModelGraph, fractions: Mapping[MergeSite, float]) -> ModelGraph:
    """Merge until each site's fraction of the tokens is gone. A site whose block has been removed is skipped.

    Later attentions weigh each key by the number of tokens that it stands for.
    """
    edited, _ = graph.clone()
    add_node, nodes = edited.fx_graph.call_function, edited.nodes_by_name
    attentions = edited.fx_graph.find_nodes(op="call_function", target=multi_head_attention)
    sizes: fx.Node | None = None
    merged_count = 0
    for site, fraction in fractions.items():
        if not (site.attention in nodes and site.exit in nodes):
            continue
        token_count = graph.shapes[graph.nodes_by_name[site.exit]][1]
        count = min(round(fraction * token_count) - merged_count, (token_count - merged_count - 1) // 2)
        if count <= 0:
            continue
        merged_count += count
        x, attention = nodes[site.exit], nodes[site.attention]
        users = list(x.users)
        with edited.fx_graph.inserting_before(x.next):
            result = add_node(merge_tokens, (x, sizes, attention.args[1], attention.args[4], count))
            tokens, sizes = (add_node(operator.getitem, (result, index)) for index in range(2))
        for user in users:
            user.replace_input_with(x, tokens)
        for later in (node for node in attentions if node > x):
            later.args = (*later.args[:6], sizes)
    return edited.eliminate_dead_code()
