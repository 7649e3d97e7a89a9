"""The search for `--speedup`: int8 kernels first, then as much structured pruning as timings show is needed."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.pruning.plans import PruningPlan
from onnxpress.compressor.pruning.structured_pruner import StructuredPruner
from onnxpress.pipeline.candidate_builder import Candidate
from onnxpress.pipeline.config import GoalNotMet
from onnxpress.runtime.messages import format_names

_SPEEDUP_MARGIN = 1.08  # Timings vary, and the goal should still hold when the user measures it.
_PROXY_TIMINGS, _MAX_TRIALS, _MAX_RETIMINGS = 4, 3, 3  # A proxy timing takes seconds; a trial takes minutes.
_NEARBY_RATIO = 1.2  # Timings within this ratio of the target are pooled.
_LATENCY_TOLERANCE = 0.03  # A proxy this close to the target ends the timings.
_MAX_COST = 0.99  # Relative to the unpruned graph, so that something is always pruned.


def search_for_latency(
    goal: float,
    create_pruner: Callable[[float], StructuredPruner],
    measure_speedup: Callable[[Candidate], float],
    build_latency_proxy: Callable[[ModelGraph | None], Candidate],
    build_candidate: Callable[[ModelGraph | None], Candidate],
) -> Candidate:
    """A file whose measured speed-up is at least `goal`, with as little pruning as that allows.

    Args:
        create_pruner: Given the approximate fraction of the cost to keep, measures what can be pruned.
        build_latency_proxy: Quickly builds a file with the latency of the finished one, from a pruned graph.
        build_candidate: Distils and compresses a pruned graph. Both take None for the unpruned graph.
    """

    def confirm_speedup(candidate: Candidate) -> float:
        """A miss costs minutes and may be due to machine load, so it is timed again."""
        for _ in range(_MAX_RETIMINGS):
            if (measured := measure_speedup(candidate)) >= goal:
                break
        return measured

    if (reached := measure_speedup(build_latency_proxy(None))) >= goal:
        candidate = build_candidate(None)
        if (reached := confirm_speedup(candidate)) >= goal:
            return candidate
    pruner = create_pruner(reached / goal)
    blocked_notes = [
        f"kept at full width, being tied to {cause}: {format_names(names)}"
        for cause, names in pruner.blocked_layers.items()
    ]
    if (cheapest := pruner.get_cheapest_plan()).cost >= 1:
        cause = "; ".join(["the model has no blocks, channels or heads that can be pruned", *blocked_notes])
        raise GoalNotMet(f"the fastest file is {reached:.2f}x as fast as float32, not {goal:g}x: {cause}")

    def measure_proxy(plan: PruningPlan) -> float:
        if plan.cost not in latencies:
            latencies[plan.cost] = 1 / measure_speedup(build_latency_proxy(pruner.apply_plan(plan, reconstructs=False)))
        return latencies[plan.cost]

    # Latencies relative to float32, by cost. Caches and kernels make the relation nonlinear, so it is sampled.
    latencies, target_latency = {1.0: 1 / reached}, 1 / (goal * _SPEEDUP_MARGIN)
    if (max_speedup := 1 / measure_proxy(cheapest)) < goal:
        raise GoalNotMet(f"with maximal pruning, the model is {max_speedup:.1f}x as fast, not {goal:g}x")
    for _ in range(_PROXY_TIMINGS):
        latency = measure_proxy(pruner.select_plan(_interpolate_cost(target_latency, latencies)))
        if abs(latency / target_latency - 1) < _LATENCY_TOLERANCE:
            break
    cost = _interpolate_cost(target_latency, latencies)
    for _ in range(_MAX_TRIALS):
        plan = pruner.select_plan(cost)
        pruned = pruner.apply_plan(plan, reconstructs=True)
        candidate = build_candidate(replace(pruned, notes=(*pruned.notes, *blocked_notes)))
        if (measured := confirm_speedup(candidate)) >= goal:
            return candidate
        if plan is cheapest:
            break
        cost = plan.cost * (measured * target_latency) ** 1.5
    raise GoalNotMet(f"with {1 - plan.cost:.0%} of its work removed the file is {measured:.2f}x as fast, not {goal:g}x")


def _interpolate_cost(target_latency: float, latencies: Mapping[float, float]) -> float:
    """The cost for `target_latency`: the median over nearby timings if there are several, else interpolated."""
    costs = sorted(latencies)
    interpolated = float(np.interp(target_latency, np.maximum.accumulate([latencies[cost] for cost in costs]), costs))
    nearby = [
        cost * target_latency / latency
        for cost, latency in latencies.items()
        if 1 / _NEARBY_RATIO < latency / target_latency < _NEARBY_RATIO
    ]
    return min(float(np.median(nearby)) if len(nearby) > 1 else interpolated, _MAX_COST)
