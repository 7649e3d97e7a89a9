"""Converts `--time` to a budget of MACs. Without `--time`, no clock is read."""

import math
import time

import torch

from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.layers import count_macs, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, count_length
from onnxpress.runtime.data.dataset import Dataset

# The measured cost of one quantization pass, in forward-pass MACs.
_COST_PER_MAC, _COST_PER_WEIGHT = 4.5, 4e5  # These scale with the sample count.
_FIXED_COST_PER_WEIGHT = 2.5e5
_MIN_SAMPLE_FRACTION = 1 / 16  # Below this, the fixed cost dominates.
_COST_PER_PATH = 1.5e4  # Per weight and path of a beam search. Most layers are quantized two or three times.
_MIN_BEAM_WIDTH, _MAX_BEAM_WIDTH = 4, 256  # Each doubling lowers the output error by about 1%.
_DEFAULT_DISTILLATION_MACS = 1.5e13  # A few minutes on two cores.


class TimeBudget:
    """The remaining time, expressed as work."""

    def __init__(self, seconds: float | None, start_time: float) -> None:
        self._deadline = math.inf if seconds is None else start_time + seconds
        self._macs_per_second = math.inf

    def measure_throughput(self, graph: ModelGraph, dataset: Dataset) -> None:
        """Measure this machine's MACs per second on `graph`."""
        if self._deadline < math.inf:
            inputs = next(iterate_inputs(dataset, graph))
            best = math.inf
            for _ in range(3):
                start_time = time.perf_counter()
                with torch.no_grad():
                    graph(*inputs)[0].cpu()
                best = min(best, time.perf_counter() - start_time)
            length_ratio = count_length(inputs) / count_length(graph.example_inputs)
            self._macs_per_second = max(count_macs(graph), 1.0) * len(inputs[0]) * length_ratio / best

    def choose_sample_fraction(self, graph: ModelGraph, sample_count: int, pass_count: float) -> float:
        """The multiple of `sample_count` calibration samples that leaves time for `pass_count` passes."""
        if self._deadline == math.inf:
            return 1.0
        fixed, scalable = _estimate_pass_macs(graph, sample_count)
        return max((self._get_remaining_macs() / pass_count - fixed) / scalable, _MIN_SAMPLE_FRACTION)

    def choose_beam_width(self, graph: ModelGraph, sample_count: int, pass_count: float) -> int:
        """The widest beam, a power of two, that leaves time for `pass_count` passes over `sample_count` samples."""
        if self._deadline == math.inf:
            return 1
        spare_macs = self._get_remaining_macs() / pass_count - sum(_estimate_pass_macs(graph, sample_count))
        width = min(spare_macs / (_COST_PER_PATH * max(_count_weights(graph), 1)), _MAX_BEAM_WIDTH)
        return 2 ** int(math.log2(width)) if width >= _MIN_BEAM_WIDTH else 1

    def get_distillation_macs(self, graph: ModelGraph, sample_count: int, pass_count: float) -> float:
        """The MACs that distillation may use, if `pass_count` quantization passes are still to come."""
        if self._deadline == math.inf:
            return _DEFAULT_DISTILLATION_MACS
        return (
            max(
                self._get_remaining_macs() - pass_count * sum(_estimate_pass_macs(graph, sample_count)),
                0.25 * self._get_remaining_macs(),
            )
            / 2
        )

    def is_expired(self) -> bool:
        return self._deadline < math.inf and self._get_remaining_macs() <= 0

    def _get_remaining_macs(self) -> float:
        return max(self._deadline - time.perf_counter(), 0.0) * self._macs_per_second


def _count_weights(graph: ModelGraph) -> int:
    return sum(layer.weight_count for layer in find_layers(graph)[0] if layer.has_input_hessian)


def _estimate_pass_macs(graph: ModelGraph, sample_count: int) -> tuple[float, float]:
    """The fixed MACs of one quantization pass, and those that scale with the samples."""
    weight_count = _count_weights(graph)
    scalable = _COST_PER_MAC * count_macs(graph) * sample_count + _COST_PER_WEIGHT * weight_count + 1
    return _FIXED_COST_PER_WEIGHT * weight_count, scalable
