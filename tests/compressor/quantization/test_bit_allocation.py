import pytest
import torch
from torch import nn

from onnxpress.compressor.quantization.bit_allocation import MIN_DISTORTION, BitAllocation
from onnxpress.compressor.quantization.rate_distortion import WIDE_QMAX
from tests.fixtures.models import FunctionModel, analyze_squared_error, trace_graph


@pytest.fixture(scope="module")
def allocation():
    torch.manual_seed(0)
    parts = {"amplified": nn.Linear(128, 64), "plain": nn.Linear(128, 64), "tiny": nn.Linear(128, 1)}
    model = FunctionModel(lambda self, x: 8 * self.amplified(x) + self.plain(x) + 1000 * self.tiny(x), **parts)
    x = torch.randn(2000, 128)
    models = analyze_squared_error(trace_graph(model, x), x).rate_distortion
    return BitAllocation(models, dict.fromkeys(models, 127))


def test_distortion_equalizes_the_loss_per_weight(allocation):
    for name in ("amplified.weight", "plain.weight"):
        assert allocation.select([name]).predict_loss(1e-4) == pytest.approx(1e-4 * 128 * 64, rel=1e-3)


def test_distortion_for_a_loss_predicts_that_loss(allocation):
    large = allocation.select(["amplified.weight", "plain.weight"])
    assert large.predict_loss(large.find_distortion_for_loss(2.0)) == pytest.approx(2.0, rel=0.01)


def test_unreachable_loss_does_not_give_other_layers_every_bit(allocation):
    mixed = BitAllocation(allocation.rate_distortion, {"tiny.weight": 127, "plain.weight": WIDE_QMAX})
    distortion = mixed.find_distortion_for_loss(1e-6)
    assert mixed.predict_loss(distortion) < 1.3 * mixed.predict_loss(MIN_DISTORTION)
    assert mixed.predict_code_bytes("plain.weight", distortion) < 128 * 64


def test_distortion_for_bytes_predicts_those_bytes(allocation):
    large = allocation.select(["amplified.weight", "plain.weight"])
    distortion = large.find_distortion_for_bytes(8000)
    assert sum(large.predict_code_bytes(name, distortion) for name in large.qmax) == pytest.approx(8000, rel=0.01)


def test_layer_that_alone_exceeds_the_loss_is_excluded(allocation):
    assert allocation.select(["tiny.weight"]).predict_loss(MIN_DISTORTION) > 10
    assert list(allocation.select_for_loss(1.0, is_variable_rate=True).qmax) == ["amplified.weight", "plain.weight"]


def test_only_the_smallest_layers_are_widened(allocation):
    assert list(allocation.widen_smallest(0.01, 2000).qmax.values()) == [127, 127, 2000]


def test_wide_codes_cost_a_bit_for_each_quarter_of_the_loss(allocation):
    model = allocation.rate_distortion["amplified.weight"]
    distortion = model.predict_loss(MIN_DISTORTION, 127) / model.layer.weight_count
    assert model.limit_qmax(distortion / 2, WIDE_QMAX) == 127
    assert model.predict_loss(distortion / 64, WIDE_QMAX) == pytest.approx(
        model.predict_loss(distortion, 127) / 64, 0.1
    )
    extra_bits = model.predict_bits(distortion / 64, WIDE_QMAX) - model.predict_bits(distortion / 64, 127)
    assert extra_bits == pytest.approx(3, abs=0.1)
