import math

import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.regression import LayerReconstruction
from onnxpress.compressor.quantization.quantizer import QuantizationProblem
from onnxpress.compressor.quantization.uniform import UniformQuantizer
from tests.fixtures.models import FunctionModel, analyze_squared_error, trace_graph


def analyze_with_squared_error(model, x):
    graph = trace_graph(model, x)
    return graph, analyze_squared_error(graph, x)


def test_sensitive_layer_gets_more_bits():
    model = FunctionModel(
        lambda self, x: 8 * self.amplified(x) + self.plain(x), amplified=nn.Linear(64, 64), plain=nn.Linear(64, 64)
    )
    _, analysis = analyze_with_squared_error(model, torch.randn(1000, 64))
    amplified, plain = analysis.rate_distortion["amplified.weight"], analysis.rate_distortion["plain.weight"]
    assert float(amplified.sensitivity.mean() / plain.sensitivity.mean()) == pytest.approx(64, rel=0.2)
    assert amplified.predict_bits(1e-4, 127) - plain.predict_bits(1e-4, 127) == pytest.approx(3, abs=0.4)


def test_predicted_loss_holds_before_a_global_pool():
    model = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.AdaptiveAvgPool2d(1))
    x = torch.randn(500, 64, 1, 1).expand(-1, -1, 6, 6).contiguous()  # Errors at all 36 positions add up.
    graph, analysis = analyze_with_squared_error(model, x)
    rate_distortion = analysis.rate_distortion["0.weight"]
    reconstruction = LayerReconstruction.from_weight(rate_distortion.layer, graph.tensors["0.weight"])
    weight = UniformQuantizer().quantize(QuantizationProblem(rate_distortion, reconstruction, 127), 1e-5)["0.weight"]
    error = graph.with_tensors({"0.weight": weight.dequantize()})(x)[0] - graph(x)[0]
    assert float(error.square().sum() / len(x)) == pytest.approx(rate_distortion.predict_loss(1e-5, 127), rel=0.25)


def test_activation_range_covers_the_data_and_predicts_its_loss():
    model, x = nn.Linear(64, 64), torch.rand(1000, 64) * 4 - 1
    graph, analysis = analyze_with_squared_error(model, x)
    params = analysis.activation_params[graph.inputs[0]]
    assert 4 <= 255 * params.scale < 5.3 and params.zero_point == 64
    error = model(torch.fake_quantize_per_tensor_affine(x, params.scale, params.zero_point, 0, 255)) - model(x)
    assert error.square().sum().item() / len(x) == pytest.approx(params.loss, rel=0.15)


def test_unseen_tokens_never_quantize_to_zero():
    model, x = torch.nn.Embedding(200, 64), torch.randint(20, (64, 5))
    _, analysis = analyze_with_squared_error(model, x)
    rate_distortion = analysis.rate_distortion["weight"]
    small_scales, large_scales = (
        rate_distortion.compute_scales(rate_distortion.peaks, distortion, 127)[0] for distortion in (1e-4, 1e6)
    )
    assert small_scales[:20].mean() < 0.5 * small_scales[20:].mean()
    assert torch.allclose(large_scales, 2 * model.weight.square().mean(1).sqrt())


@pytest.mark.parametrize(("has_heavy_tails", "expected_range"), [(False, (100, math.inf)), (True, (0.5, 2))])
def test_sample_with_a_huge_gradient_is_outweighed_if_tails_are_heavy(has_heavy_tails, expected_range):
    model = FunctionModel(lambda self, x: self.layer(x[:, 1:]) * x[:, :1], layer=nn.Linear(32, 32))
    typical = torch.cat([torch.ones(256, 1), torch.randn(256, 32)], 1)
    unstable = typical.clone()
    unstable[-1, 0] = 1000
    results = [analyze_squared_error(trace_graph(model, x), x, has_heavy_tails) for x in (unstable, typical)]
    actual, expected = (x.rate_distortion["layer.weight"].sensitivity.sum() for x in results)
    assert expected_range[0] < actual / expected < expected_range[1]
