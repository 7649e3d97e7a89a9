"""Resolution pruning: an image model with a global pool resizes its input internally."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.graph.operators import POOLS

aten = torch.ops.aten
_MIN_INPUT_SIDE = 64  # Smaller images lose too much when downsampled.
_STEPS_PER_SIDE = 14  # The step is rounded down to a power of two: 16 for a side of 224.
_MIN_AREA_RATIO = 0.7  # Resolutions are tried until their relative area is this far below the target cost.
_MIN_LOSS_FRACTION = 0.25  # At least this fraction of the measured changes counts as loss.
_LOSS_EXPONENT = 1.5  # The loss grows with this power of the logarithm of the scale.


def list_lower_resolutions(graph: ModelGraph) -> list[tuple[int, int]]:
    """The (height, width) sizes, down to half the side, at which the output shapes are unchanged."""
    shapes, sides = graph.shapes, graph.example_inputs[0].shape[2:]
    has_global_pool = any(
        (node.target in POOLS or node.target is aten.mean.dim) and node in shapes and shapes[node][2:].numel() == 1
        for node in graph.nodes
    )
    if not (has_global_pool and len(graph.inputs) == 1 and graph.inputs[0] in shapes and len(sides) == 2):
        return []
    if min(sides) < _MIN_INPUT_SIDE or graph.sample_axes:
        return []
    height_step, width_step = (2 ** (side // _STEPS_PER_SIDE).bit_length() // 2 for side in sides)
    counts = range(1, min(sides[0] // height_step, sides[1] // width_step) // 2 + 1)
    return [
        size
        for n in counts
        if supports_resolution(graph, size := (sides[0] - n * height_step, sides[1] - n * width_step))
    ]


def measure_resolutions(
    graph: ModelGraph,
    resolutions: Sequence[tuple[int, int]],
    cost_fraction: float,
    measure_loss: Callable[[ModelGraph], float],
) -> dict[tuple[int, int], float]:
    """The losses of the descending `resolutions` that `cost_fraction` may need.

    Any rescaling changes predictions without making them worse. Upscaling loses no detail, so it measures that
    baseline. Each difference is mostly noise, so one curve is fitted to all of them.
    """
    sides = np.array(graph.example_inputs[0].shape[2:])
    shapes, total_change, total_baseline = {}, 0.0, 0.0
    for resolution in resolutions:
        shapes[resolution] = float(np.log(sides / resolution).mean()) ** _LOSS_EXPONENT
        total_change += measure_loss(insert_input_resize(graph, resolution))
        if supports_resolution(graph, upscaled := (2 * sides - resolution).tolist()):
            total_baseline += measure_loss(insert_input_resize(graph, upscaled))
        if np.prod(resolution) < _MIN_AREA_RATIO * cost_fraction * sides.prod():
            break
    total_loss = max(total_change - total_baseline, _MIN_LOSS_FRACTION * total_change)
    return {resolution: total_loss * shape / sum(shapes.values()) for resolution, shape in shapes.items()}


def supports_resolution(graph: ModelGraph, size: Sequence[int]) -> bool:
    resized = insert_input_resize(graph, size)
    try:
        return [resized.shapes.get(n) for n in resized.outputs] == [graph.shapes.get(n) for n in graph.outputs]
    except RuntimeError:  # An operator has the input size built in.
        return False


def insert_input_resize(graph: ModelGraph, size: Sequence[int]) -> ModelGraph:
    edited, _ = graph.clone()
    (x,) = edited.inputs
    with edited.fx_graph.inserting_after(x):
        scaled = edited.fx_graph.call_function(aten.upsample_bilinear2d.vec, (x, list(size), False, None))
    x.replace_all_uses_with(scaled, lambda user: user is not scaled and user.args != (x, 0))
    return edited.eliminate_dead_code()
