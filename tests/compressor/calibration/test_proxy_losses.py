import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.proxy_losses import make_distillation_loss, make_fisher_probe
from onnxpress.runtime.metrics.evaluation import MetricAccumulator
from onnxpress.runtime.metrics.output_kinds import METRIC_FACTORIES, create_metric
from onnxpress.runtime.metrics.output_metric import MAX_KL
from tests.fixtures.models import make_calibration, trace_graph

FIXED_SHAPE_KINDS = [kind for kind in METRIC_FACTORIES if kind != "integers" and create_metric(kind).has_fixed_shape]


@pytest.mark.parametrize(("kind", "positions"), [*((kind, ()) for kind in FIXED_SHAPE_KINDS), ("scores", (2, 2))])
def test_probe_distillation_loss_and_measurement_agree_on_a_small_error(kind, positions):
    # The worst channel of plain values is measured, and their sum is probed; one channel makes these equal.
    width = 1 if kind.endswith("values") else 32
    logits = torch.randn(4000, 3, width) if kind.startswith("token") else torch.randn(4000, width, *positions)
    activation = nn.Softmax(-1) if kind.endswith("probabilities") else nn.LeakyReLU(1.0)
    activation = nn.Sigmoid() if kind == "binary_probabilities" else activation
    reference, output = activation(logits), activation(logits + 0.03 * torch.randn_like(logits))

    accumulator = MetricAccumulator(kind)
    accumulator.add(output.numpy(), reference.numpy(), None)
    measured = create_metric(kind).compute_mean_loss(accumulator.compute_metrics())
    probe = make_fisher_probe([kind], trace_graph(activation, logits), make_calibration(logits))
    (direction,) = torch.autograd.grad(probe([leaf := reference.clone().requires_grad_()]), leaf)
    probed = (direction * (output - reference)).flatten(1).sum(1).square().mean()
    distillation_loss = make_distillation_loss([kind])([output], [reference])

    assert float(distillation_loss) / MAX_KL == pytest.approx(measured, rel=0.05)
    assert float(probed) == pytest.approx(measured, rel=0.35 if width == 1 else 0.1)


@pytest.mark.parametrize("kind", ["softmax_detections", "sigmoid_detections"])
def test_probe_predicts_the_detection_error_within_a_factor_of_two(kind):
    reference = torch.cat([0.2 + 0.3 * torch.rand(300, 6, 4), 4 * torch.randn(300, 6, 5)], 2)
    error = torch.randn_like(reference) * torch.tensor([0.003] * 4 + [0.02] * 5)
    metric, accumulator = create_metric(kind), MetricAccumulator(kind)
    accumulator.add((reference + error).numpy(), reference.numpy(), None)
    signs = torch.randn_like(error).sign().numpy()
    probed = ((metric.scale_probe(signs, reference.numpy()) * error.numpy()).sum((1, 2)) ** 2).mean()
    assert 0.5 < (probed / metric.compute_mean_loss(accumulator.compute_metrics())) ** 0.5 < 2
