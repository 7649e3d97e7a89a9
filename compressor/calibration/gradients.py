"""One backward pass from a random output direction, which samples the Fisher information of every value."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.graph.layers import LAYER_KINDS, count_macs
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, Values
from onnxpress.runtime.data.dataset import Dataset

FisherProbe = Callable[[Sequence[Tensor]], Tensor | None]
"""Projects a batch of outputs onto a random direction v per sample, such that the mean of (v . e)^2 is the loss of a
small error e in them. None if no output has a gradient.
"""

# The sample count is chosen so that one forward pass takes this many MACs, within the bounds below.
_SENSITIVITY_MACS = 4e11
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 96, 2048


def count_sensitivity_samples(graph: ModelGraph, calibration: CalibrationContext) -> int:
    """The number of calibration samples to measure sensitivity on."""
    count = min(max(_SENSITIVITY_MACS / max(count_macs(graph), 1.0), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
    count = min(count, calibration.max_sensitivity_count or count)
    return max(int(count * calibration.sample_fraction), 16, len(graph.example_inputs[0]))


def split_sensitivity_data(graph: ModelGraph, calibration: CalibrationContext) -> tuple[Dataset, Dataset]:
    """Disjoint samples for Hessians and for gradients, so that overfitting to one shows its cost on the other."""
    dataset, sample_count = calibration.dataset, count_sensitivity_samples(graph, calibration)
    gradient_data = dataset.select_last(min(sample_count, dataset.sample_count // 2))
    return dataset.select_first(min(sample_count, dataset.sample_count - gradient_data.sample_count)), gradient_data


def backpropagate(
    graph: ModelGraph,
    inputs: Inputs,
    nodes: Container[fx.Node],
    probe: FisherProbe,
    observe: Callable[[fx.Node, Values, Tensor], None],
    weight_observers: Mapping[str, Callable[[Tensor], None]] | None = None,
    normalizes_gradient: bool = False,
) -> float:
    """Run one batch forward and backward. `observe` gets each of `nodes`, its value and operands, and its gradient.

    Args:
        weight_observers: Callbacks for the gradients of stored tensors, by tensor name.
        normalizes_gradient: Scale all gradients so that those of the earliest values have a norm of 1.

    Returns:
        The number that the gradients were divided by.
    """
    tensors = {name: graph.tensors[name].detach().requires_grad_() for name in weight_observers or ()}
    hooks = [(tensors[name], observer) for name, observer in (weight_observers or {}).items()]
    leaves = list(tensors.values())

    def track_node(node: fx.Node, values: Values) -> None:
        if node not in nodes:
            return
        if not values[node].requires_grad:
            values[node] = values[node].detach().requires_grad_()
            leaves.append(values[node])
        operands = node.all_input_nodes if node.target in LAYER_KINDS else []
        saved = {n: values[n].detach() for n in [node, *operands] if n in values}
        hooks.append((values[node], partial(observe, node, saved)))

    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN's RNNs have no backward in eval mode.
        if (projection := probe(graph(*inputs, hook=track_node, tensors=tensors))) is None:
            return 1.0
        norm = 1.0
        if normalizes_gradient:
            gradients = torch.autograd.grad(projection, leaves, retain_graph=True, materialize_grads=True)
            norm = float(torch.nn.utils.get_total_norm(gradients)) or 1.0
        while hooks:  # Only the graph may hold the values, so that each is freed after its gradient.
            Tensor.register_hook(*hooks.pop(0))
        torch.autograd.grad(projection / norm, leaves, allow_unused=True)
    return norm
