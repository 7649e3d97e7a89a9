import math
from functools import partial

import pytest

from onnxpress.compressor.quantization.rate_control import RateController

LAYER_COUNT, BUDGET = 10, 100_000


class FakeAllocation:
    """Equal layers, each predicted to take 10,000 bytes at a distortion of 1 and 2,000 fewer per doubling."""

    def __init__(self):
        self.qmax = {str(index): 127 for index in range(LAYER_COUNT)}

    def predict_code_bytes(self, name, distortion):
        return max(10_000 - 2000 * math.log2(distortion), 0.0)


def run_controller(size_ratios, table_bytes=0):
    """Each layer's (distortion, bytes), where it really takes its ratio of the predicted size."""
    allocation = FakeAllocation()

    def measure_remaining_bytes(results):
        return BUDGET - table_bytes - sum(size for _, size in results.values())

    controller = RateController(
        allocation, BUDGET, lambda result: next(iter(result.values()))[1], measure_remaining_bytes
    )

    def quantize(name, ratio, distortion):
        return {name: (distortion, round(ratio * allocation.predict_code_bytes(name, distortion)))}

    return [
        controller(name, partial(quantize, name, ratio))[name]
        for name, ratio in zip(allocation.qmax, size_ratios, strict=True)
    ]


@pytest.mark.parametrize("size_ratio", [0.8, 1.0, 1.2])
def test_controller_fills_the_budget_despite_biased_predictions(size_ratio):
    total_bytes = sum(size for _, size in run_controller([size_ratio] * LAYER_COUNT))
    assert 0.99 * BUDGET < total_bytes <= BUDGET


def test_controller_pays_for_shared_bytes_that_no_layer_estimates():
    total_bytes = 3000 + sum(size for _, size in run_controller([1.0] * LAYER_COUNT, table_bytes=3000))
    assert 0.99 * BUDGET < total_bytes <= BUDGET


def test_controller_keeps_the_distortion_even_when_predictions_hold():
    distortions = [distortion for distortion, _ in run_controller([1.0] * LAYER_COUNT)]
    assert max(distortions) < 1.15 * min(distortions)


def test_controller_exceeds_the_budget_rather_than_starving_the_last_layer():
    results = run_controller([1.0] * (LAYER_COUNT - 1) + [5.0])
    assert results[-1][0] < 3.3 * results[0][0]
    assert sum(size for _, size in results) > BUDGET
