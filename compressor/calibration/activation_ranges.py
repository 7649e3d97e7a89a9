"""Measures what the planned int8 activations really lose on held-out samples, and repairs those that lose more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import fx

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams

ActivationParams = Mapping[fx.Node, ActivationQuantizationParams]
LossFunction = Callable[[ActivationParams], float]

_MAX_LOSS_RATIO = 1.1  # A measured loss within this ratio of the predicted one confirms it.
_MIN_SEARCHED_RATIO = 2.5  # A smaller excess is the predictions' ordinary error, and no single tensor's fault.
_NEGLIGIBLE_LOSS = 0.05
_MIN_EXCESS_FRACTION = 0.25  # The search descends into the tensors that cause at least this much of the excess.
_MAX_SEARCH_COUNT = 2  # A search runs the graph many times. Later excesses are spread over all tensors.
_MAX_LOSS = 1e10  # Stands for a loss that is not finite.


class ActivationRanges:
    """Each activation's current `params`, whose ranges and losses are corrected as plans are measured.

    Args:
        unclipped: The parameters to fall back on, whose ranges cover every observed value.
        is_continuous: False if any small error can cause a large loss, so that no tensor is to blame for it.
    """

    def __init__(
        self,
        params: ActivationParams,
        unclipped: ActivationParams,
        measure_loss: LossFunction,
        is_continuous: bool = True,
    ) -> None:
        self.params, self._unclipped, self._measure_loss = dict(params), unclipped, measure_loss
        self._measured_losses: dict[frozenset[tuple[fx.Node, float, int]], float] = {}
        self._remaining_searches = _MAX_SEARCH_COUNT * is_continuous

    def confirm_or_repair(self, nodes: Sequence[fx.Node]) -> bool:
        """Whether quantizing `nodes` loses about what is predicted. If not, `params` change; plan again."""
        measured, predicted = self._measure(nodes), self._predict(nodes)
        if measured <= _MAX_LOSS_RATIO * predicted + _NEGLIGIBLE_LOSS:
            return True
        responsible = []
        if measured > _MIN_SEARCHED_RATIO * predicted and self._remaining_searches:
            self._remaining_searches -= 1
            responsible = self._find_responsible(nodes, _MIN_EXCESS_FRACTION * (measured - predicted))
        for node in responsible:
            options = (
                replace(x, loss=self._measure_params({node: x})) for x in (self._unclipped[node], self.params[node])
            )
            self.params[node] = min(options, key=lambda params: params.loss)
        for node in [] if responsible else nodes:
            fraction = self.params[node].loss / predicted if predicted else 1 / len(nodes)
            self.params[node] = replace(self.params[node], loss=fraction * measured)
        return False

    def _find_responsible(self, nodes: Sequence[fx.Node], min_excess: float) -> list[fx.Node]:
        """By bisection, the single tensors whose loss exceeds their prediction by `min_excess`."""
        if self._measure(nodes) - self._predict(nodes) < min_excess:
            return []
        if len(nodes) == 1:
            return list(nodes)
        halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        return [node for half in halves for node in self._find_responsible(half, min_excess)]

    def _predict(self, nodes: Sequence[fx.Node]) -> float:
        return sum(self.params[node].loss for node in nodes)

    def _measure(self, nodes: Sequence[fx.Node]) -> float:
        return self._measure_params({node: self.params[node] for node in nodes}) if nodes else 0.0

    def _measure_params(self, params: ActivationParams) -> float:
        key = frozenset((node, x.scale, x.zero_point) for node, x in params.items())
        if key not in self._measured_losses:
            loss = self._measure_loss(params)
            self._measured_losses[key] = loss if loss < _MAX_LOSS else _MAX_LOSS
        return self._measured_losses[key]
