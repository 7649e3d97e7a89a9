"""Closed-loop rate control: each layer's distortion follows from the bytes that earlier layers really took."""

import math
from collections.abc import Callable

from onnxpress.compressor.quantization.bit_allocation import BitAllocation, bisect_distortion
from onnxpress.compressor.quantization.encodings import CompressedWeights
from onnxpress.compressor.quantization.layerwise import QuantizeAt

_MAX_ATTEMPTS = 6  # Quantizations of one layer.
_DISTORTION_TOLERANCE = 1.12  # A smaller distortion ratio does not justify quantizing a layer again.
_FINAL_DISTORTION_TOLERANCE = 1.02  # No later layer can use the bytes that the last one leaves.
# Unused bytes cost little, but a starved layer ruins the model. So the estimate for later layers has a margin, and no
# layer's distortion goes far above the initial one; the file exceeds its size instead.
_RESERVE_MARGIN = 0.01
_MAX_DISTORTION_RATIO = 3.0
_SMALL_FRACTION = 0.02  # Of the budget.
_MEASUREMENT_RATIO = 0.5  # The remaining budget is measured whenever it has fallen by this factor.


class RateController:
    """Chooses a distortion for each layer in turn.

    Args:
        remaining_bytes: The budget beyond the size of the file with all codes zero.
        count_extra_bytes: The estimated size of a layer's tensors beyond their size with all codes zero.
        measure_remaining_bytes: The same budget once these tensors are in the file. It is exact, but slow.
        decoder_bytes: The typical size of the decoder and tables that a layer does not share.
    """

    def __init__(
        self,
        allocation: BitAllocation,
        remaining_bytes: int,
        count_extra_bytes: Callable[[CompressedWeights], int],
        measure_remaining_bytes: Callable[[CompressedWeights], int],
        decoder_bytes: int = 0,
    ) -> None:
        self._decoder_bytes = decoder_bytes
        self._allocation, self._remaining_bytes = allocation, remaining_bytes
        self._count_extra_bytes, self._measure_remaining_bytes = count_extra_bytes, measure_remaining_bytes
        self._tensors: CompressedWeights = {}
        self._measurement_threshold = _MEASUREMENT_RATIO * remaining_bytes
        self._small_bytes = _SMALL_FRACTION * remaining_bytes
        self._pending = dict.fromkeys(allocation.qmax)
        # A prior, so that the first layers do not dominate the ratio.
        self._actual_bytes = self._predicted_bytes = 0.05 * max(remaining_bytes, 1)
        self._max_distortion = _MAX_DISTORTION_RATIO * bisect_distortion(
            lambda distortion: self._predict_reserve(distortion) <= remaining_bytes
        )

    def __call__(self, name: str, quantize: QuantizeAt) -> CompressedWeights:
        if self._remaining_bytes < self._measurement_threshold and self._tensors:
            self._remaining_bytes = self._measure_remaining_bytes(self._tensors)
            self._measurement_threshold = _MEASUREMENT_RATIO * self._remaining_bytes
        del self._pending[name]
        distortion = self._solve_distortion(name, self._actual_bytes / self._predicted_bytes)
        # No later layer could make up for a wrong estimate of the last large one.
        is_measured = self._predict_reserve(distortion) < self._small_bytes <= self._predict_bytes(name, distortion)
        attempts = []
        for _ in range(_MAX_ATTEMPTS):
            tensors = quantize(distortion)
            if is_measured:
                actual = self._remaining_bytes - self._measure_remaining_bytes(self._tensors | tensors)
            else:
                actual = self._count_extra_bytes(tensors)
            predicted = self._predict_bytes(name, distortion)
            fits = actual + self._predict_reserve(_DISTORTION_TOLERANCE * distortion) <= self._remaining_bytes
            attempts.append((not fits, distortion if fits else actual, actual, predicted, tensors))
            corrected = self._solve_distortion(name, 1.002 * max(actual, 1) / max(predicted, 1))
            if distortion >= self._max_distortion and not fits:
                break
            tolerance = _DISTORTION_TOLERANCE if self._pending else _FINAL_DISTORTION_TOLERANCE
            if fits and abs(math.log(corrected / distortion)) < math.log(tolerance):
                break
            distortion = (
                corrected
                if fits
                else min(max(corrected, distortion * (1 + 0.01 * len(attempts) ** 2)), self._max_distortion)
            )
        *_, actual, predicted, tensors = min(attempts, key=lambda attempt: attempt[:2])
        self._tensors |= tensors
        self._remaining_bytes -= actual
        self._actual_bytes += actual
        self._predicted_bytes += predicted
        return tensors

    def _predict_bytes(self, name: str, distortion: float) -> float:
        codes = self._allocation.predict_code_bytes(name, distortion)
        if not (codes and self._decoder_bytes):
            return codes
        return min(codes + self._decoder_bytes, max(self._allocation.rate_distortion[name].layer.weight_count, codes))

    def _predict_reserve(self, distortion: float) -> float:
        """The bytes to reserve for the pending layers, corrected by the prediction error so far."""
        predicted = sum(self._predict_bytes(name, distortion) for name in self._pending)
        return predicted * (self._actual_bytes / self._predicted_bytes + _RESERVE_MARGIN)

    def _solve_distortion(self, name: str, ratio: float) -> float:
        """The distortion at which this layer, at `ratio` times its prediction, and the reserve fill the budget."""
        solution = bisect_distortion(
            lambda c: ratio * self._predict_bytes(name, c) + self._predict_reserve(c) <= self._remaining_bytes
        )
        return min(solution, self._max_distortion)
