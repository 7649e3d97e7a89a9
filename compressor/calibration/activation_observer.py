"""Chooses the uint8 range of an activation, and predicts the loss of quantizing to it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, Values, get_arguments

_UINT8_MAX = 255
# The candidate bounds, relative to the observed extreme. Those above 1 are headroom.
_BOUND_FRACTIONS = 2.0 ** (torch.arange(-24, 4) / 8)
_CLIPPING_WEIGHT = 2.0  # Peaks are heavy-tailed, so a sample underestimates their loss.
_MAX_HEADROOM_LOSS_RATIO = 1.15  # A wider range is preferred while its loss is within this ratio of the least.


@dataclass(frozen=True)
class ActivationQuantizationParams:
    """`value = (code - zero_point) * scale` for a uint8 code. `loss` is the predicted loss."""

    scale: float
    zero_point: int
    loss: float


def run_fake_quantized(
    graph: ModelGraph, activation_params: Mapping[fx.Node, ActivationQuantizationParams], *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Run the graph with simulated Q/DQ at the nodes in `activation_params`."""

    def fake_quantize(node: fx.Node, values: Values) -> None:
        if params := activation_params.get(node):
            values[node] = torch.fake_quantize_per_tensor_affine(
                values[node], params.scale, params.zero_point, 0, _UINT8_MAX
            )

    return graph(*inputs, hook=fake_quantize)


def measure_extremes(
    graph: ModelGraph, nodes: Collection[fx.Node], batches: Iterable[Inputs]
) -> dict[fx.Node, tuple[float, float]]:
    """The smallest and largest finite value of each of `nodes`, extended to include zero."""
    extremes = dict.fromkeys(nodes, (0.0, 0.0))

    def record(node: fx.Node, values: Values) -> None:
        if node in extremes and values[node].numel():
            lower, upper = float(values[node].min()), float(values[node].max())
            if not math.isfinite(upper - lower):
                lower, upper = map(float, values[node].nan_to_num(0.0, 0.0, 0.0).aminmax())
            extremes[node] = min(extremes[node][0], lower), max(extremes[node][1], upper)

    with torch.no_grad():
        for inputs in batches if nodes else ():
            graph(*inputs, hook=record)
    return extremes


class ActivationObserver:
    """Accumulates the output's sensitivity to rounding one activation, and to clipping it at each candidate bound."""

    def __init__(self, node: fx.Node, extremes: tuple[float, float], allows_clipping: bool) -> None:
        fractions = _BOUND_FRACTIONS if allows_clipping else _BOUND_FRACTIONS[_BOUND_FRACTIONS >= 1]
        self._is_clipping = fractions < 1
        # Magnitudes of the lower and upper bounds. A fused ReLU6 needs its range to end at 6 at the latest.
        self._bounds = [-extremes[0] * fractions, (extremes[1] * fractions).clamp(max=_get_upper_limit(node))]
        self._clipping_losses = torch.zeros(2, len(fractions))
        self._sensitivity = 0.0
        self.has_gradient = False
        """Whether any gradient was observed. Without one, the sensitivity is unknown."""

    def observe(self, value: Tensor, gradient: Tensor) -> None:
        self.has_gradient = True
        # Zero is represented exactly, so values that a ReLU has cut off have no error.
        self._sensitivity += float(value.sign().mul_(gradient).square_().sum())
        for side, (sign, bounds) in enumerate(zip((-1, 1), self._bounds, strict=True)):
            if self._is_clipping.any() and bounds.any():
                where = (value > bounds[0] if sign > 0 else value < -bounds[0]).nonzero(as_tuple=True)
                peaks = where[0].cpu(), value[where].abs().cpu(), gradient[where].cpu()
                self._clipping_losses[side] += _compute_clipping_losses(*peaks, len(value), bounds)

    def compute_params(
        self, sample_count: float, allows_clipping: bool, negligible_loss: float
    ) -> ActivationQuantizationParams:
        """The widest range whose predicted rounding and clipping loss is close to the least, or `negligible_loss`."""
        is_allowed = ~self._is_clipping | allows_clipping
        lower, upper = (bounds[is_allowed] for bounds in self._bounds)
        lower_clipping, upper_clipping = _CLIPPING_WEIGHT * self._clipping_losses[:, is_allowed]
        scales = (lower[:, None] + upper) / _UINT8_MAX
        losses = (scales.square() / 12 * self._sensitivity + lower_clipping[:, None] + upper_clipping) / sample_count
        is_affordable = losses <= _MAX_HEADROOM_LOSS_RATIO * losses.min() + negligible_loss
        lower_index, upper_index = divmod(int((scales * is_affordable).argmax()), len(upper))
        scale = float(scales[lower_index, upper_index]) or 1.0
        loss = float(losses[lower_index, upper_index].nan_to_num(math.inf))
        return ActivationQuantizationParams(scale, round(float(lower[lower_index]) / scale), loss)


def _compute_clipping_losses(
    samples: Tensor, magnitudes: Tensor, gradients: Tensor, sample_count: int, bounds: Tensor
) -> Tensor:
    """The loss of clipping at each of `bounds`, from the values beyond the first one.

    Clipping errors all have one sign, so within a sample they are summed before they are squared.
    """
    bins = samples * len(bounds) + (torch.bucketize(magnitudes, bounds) - 1).clamp(min=0)
    gradient_sums, moment_sums = (
        torch.bincount(bins, weights.double(), sample_count * len(bounds))
        .view(sample_count, -1)
        .flip(1)
        .cumsum(1)
        .flip(1)
        for weights in (gradients, gradients * magnitudes)
    )
    return (moment_sums - bounds * gradient_sums).square().sum(0).float()


def _get_upper_limit(node: fx.Node) -> float:
    if node.target is torch.ops.aten.hardtanh.default:
        return max(get_arguments(node)["max_val"], 0.0)
    return 6.0 if node.target is torch.ops.aten.relu6.default else math.inf
