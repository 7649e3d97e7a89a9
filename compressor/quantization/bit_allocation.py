"""Mixed-precision bit allocation: one distortion, shared by all layers, divides a loss or byte budget."""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxpress.compressor.quantization.rate_distortion import INT8_QMAX, RateDistortionModel
from onnxpress.compressor.root_finding import bisect_log_scale

MIN_DISTORTION, MAX_DISTORTION = 1e-30, 1e10  # The search range. At the minimum, `qmax` limits every scale.
_BISECTION_STEPS = 18  # This resolves that range to 0.04%.
LOSS_PER_BIT = 2 * math.log(2)  # The loss that one more bit per weight saves, in units of the distortion.
_FLOAT32_LOSS_PER_WEIGHT = 26 * LOSS_PER_BIT  # A float32 weight takes about 26 bits more than a quantized one.
# A smaller fraction of the allowed loss never justifies a float32 layer, which is also slower.
_NEGLIGIBLE_LOSS_FRACTION = 0.02
# The first of at least this many layers has its sensitivity lowered by these octaves, in full below the first rate.
_MIN_REPAIR_DEPTH, _REPAIR_OCTAVES, _REPAIR_BITS = 20, 1.0, (1.5, 3.5)
_MIN_LOSS_RATIO = 1.25  # Relative to the loss at full precision.
_MAX_NARROWING_LOSS = 1.25  # The coarser rows also take fewer bits, so the loss at equal size rises by far less.


@dataclass(frozen=True)
class BitAllocation:
    """The layers to quantize are the keys of `qmax`, which holds each one's largest absolute code."""

    rate_distortion: Mapping[str, RateDistortionModel]
    qmax: Mapping[str, int]

    def predict_loss(self, distortion: float) -> float:
        return sum(self.rate_distortion[name].predict_loss(distortion, qmax) for name, qmax in self.qmax.items())

    def predict_code_bytes(self, name: str, distortion: float) -> float:
        model = self.rate_distortion[name]
        return model.predict_bits(distortion, self.qmax[name]) * model.layer.weight_count / 8

    def find_distortion_for_loss(self, loss: float) -> float:
        """Near the least loss that `qmax` allows, a little less of it would cost the other layers many bits."""
        loss = max(loss, _MIN_LOSS_RATIO * sum(self._min_losses.values()))
        return bisect_distortion(lambda distortion: self.predict_loss(distortion) > loss)

    def find_distortion_for_bytes(self, byte_budget: float) -> float:
        """The distortion at which the codes, and the layers that stay in float32, take `byte_budget` bytes."""

        def fits(distortion: float) -> bool:
            quantized = self.exclude_sensitive(distortion, _NEGLIGIBLE_LOSS_FRACTION).qmax
            sizes = (
                self.predict_code_bytes(n, distortion) if n in quantized else 4 * self._get_weight_count(n)
                for n in self.qmax
            )
            return sum(sizes) <= byte_budget

        return bisect_distortion(fits)

    def select_for_loss(self, loss: float, is_variable_rate: bool) -> BitAllocation:
        """The layers to quantize within `loss`. Unless `is_variable_rate`, each is taken at its full `qmax`."""

        def exceeds_loss(distortion: float) -> bool:
            return (
                self.exclude_sensitive(distortion, _NEGLIGIBLE_LOSS_FRACTION * loss).predict_loss(
                    distortion if is_variable_rate else MIN_DISTORTION
                )
                > loss
            )

        return self.exclude_sensitive(0.99 * bisect_distortion(exceeds_loss), _NEGLIGIBLE_LOSS_FRACTION * loss)

    def exclude_sensitive(self, distortion: float, negligible_loss: float = _NEGLIGIBLE_LOSS_FRACTION) -> BitAllocation:
        """Drop the layers whose minimal quantization loss exceeds the value of the bits that float32 costs."""
        return self.select(
            name
            for name, loss in self._min_losses.items()
            if loss <= max(_FLOAT32_LOSS_PER_WEIGHT * distortion * self._get_weight_count(name), negligible_loss)
        )

    def widen_smallest(self, fraction: float, qmax: int) -> BitAllocation:
        """Give `qmax` to the smallest layers, up to `fraction` of all weights."""
        ascending = sorted(self.qmax, key=self._get_weight_count)
        totals = list(itertools.accumulate(map(self._get_weight_count, ascending)))
        widened = {name: qmax for name, total in zip(ascending, totals, strict=True) if total <= fraction * totals[-1]}
        return BitAllocation(self.rate_distortion, {**self.qmax, **widened})

    def discount_repairable(self, distortion: float, reconstructed: Container[str]) -> BitAllocation:
        """Lower each layer's sensitivity by the part of its error that later `reconstructed` layers repair.

        Ridge regression repairs only errors that are large beside the signal, so the discount vanishes at high rates.
        """
        names = list(self.qmax)
        byte_count = sum(self.predict_code_bytes(name, distortion) for name in names)
        bits = 8 * byte_count / max(sum(map(self._get_weight_count, names)), 1)
        octaves = float(np.interp(bits, _REPAIR_BITS, (_REPAIR_OCTAVES, 0)))
        models = dict(self.rate_distortion)
        for index, name in enumerate(names):
            later_count = sum(later in reconstructed for later in names[index + 1 :])
            # A classifier reads pooled features, and so repairs nothing of the last convolution.
            is_last_convolution = later_count == 1 and models[name].layer.kind == "conv" != models[names[-1]].layer.kind
            depth = -1.0 if is_last_convolution else later_count / max(len(names), _MIN_REPAIR_DEPTH)
            models[name] = models[name].scale_sensitivity(2 ** -(octaves * depth))
        return BitAllocation(models, self.qmax)

    def narrow_where_cheap(self, names: Container[str], qmax: int, distortion: float) -> BitAllocation:
        """Give `qmax` to those of `names` in which few rows need larger codes at `distortion`."""

        def is_cheap(name: str) -> bool:
            narrow, wide = (self.rate_distortion[name].predict_loss(distortion, x) for x in (qmax, self.qmax[name]))
            return narrow <= _MAX_NARROWING_LOSS * wide

        narrowed = {name: qmax for name in self.qmax if name in names and is_cheap(name)}
        return BitAllocation(self.rate_distortion, {**self.qmax, **narrowed})

    def limit_to_int8(self) -> BitAllocation:
        return BitAllocation(self.rate_distortion, {name: min(qmax, INT8_QMAX) for name, qmax in self.qmax.items()})

    def select(self, names: Iterable[str]) -> BitAllocation:
        kept = set(names)
        return BitAllocation(self.rate_distortion, {name: qmax for name, qmax in self.qmax.items() if name in kept})

    @cached_property
    def _min_losses(self) -> dict[str, float]:
        return {name: self.rate_distortion[name].predict_loss(MIN_DISTORTION, qmax) for name, qmax in self.qmax.items()}

    def _get_weight_count(self, name: str) -> int:
        return self.rate_distortion[name].layer.weight_count


def bisect_distortion(predicate: Callable[[float], bool]) -> float:
    """The smallest distortion at which the monotonic `predicate` holds."""
    return bisect_log_scale(predicate, MIN_DISTORTION, MAX_DISTORTION, _BISECTION_STEPS)
