import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.proxy_losses import make_distillation_loss
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.quantization.encodings import (
    CodebookEncoding,
    CompressedWeight,
    FloatEncoding,
    Scales,
    TransformEncoding,
    UniformEncoding,
    dequantize_weights,
)
from onnxpress.compressor.training.distillation import Distiller
from onnxpress.compressor.training.student import encode_float_layers
from onnxpress.compressor.training.temperature import fit_output_gain
from onnxpress.runtime.progress import ignore_progress
from tests.fixtures.models import build_mlp, compute_relative_error, prune_by_magnitude, trace_graph


def create_distiller(teacher, x, loss=None):
    datasets = make_tensor_dataset([x[64:]]), make_tensor_dataset([x[:64]])
    return Distiller(teacher, *datasets, x.ndim == 4, loss or make_distillation_loss(["values"]), 0, ignore_progress)


def measure_error(student, teacher):
    x = torch.randn(500, 16)
    return compute_relative_error(student(x)[0], teacher(x)[0])


@pytest.fixture
def problem():
    """A teacher, a student that is its copy with half of the weights pruned, and inputs."""
    model, x = build_mlp(16, 32), torch.randn(4000, 16)
    teacher = trace_graph(model, x)
    return teacher, trace_graph(prune_by_magnitude(model, 0.5), x), x


def test_float_weights_improve_and_pruned_ones_stay_zero(problem):
    teacher, student, x = problem
    tensors = create_distiller(teacher, x).finetune(student, encode_float_layers(student), epochs=8)
    distilled = student.with_tensors(dequantize_weights(tensors))
    assert measure_error(distilled, teacher) < 0.8 * measure_error(student, teacher)
    assert torch.equal(distilled.tensors["2.weight"] == 0, student.tensors["2.weight"] == 0)


@pytest.mark.parametrize(("mac_budget", "min_loss"), [(1e4, 0.0), (1e12, 1e6)], ids=["no budget", "close enough"])
def test_distillation_is_skipped(problem, mac_budget, min_loss):
    teacher, student, x = problem
    distiller, tensors = create_distiller(teacher, x), encode_float_layers(student)
    assert distiller.finetune(student, tensors, distiller.count_epochs(student, mac_budget), min_loss) is tensors


def test_distillation_that_raises_the_held_out_loss_is_discarded(problem):
    def loss_with_reversed_gradient(outputs, references):
        loss = (outputs[0] - references[0]).square().mean()
        return 2 * loss.detach() - loss

    teacher, student, x = problem
    tensors = encode_float_layers(student)
    assert create_distiller(teacher, x, loss_with_reversed_gradient).finetune(student, tensors, 1) is tensors


def make_encoding(form, generator):
    """Equal codes on every call, with tables from `generator`."""
    codes = torch.randint(-3, 4, (8, 16, 9), generator=torch.Generator().manual_seed(0)).char()
    noise = torch.randint(-6, 7, (9, 9), generator=generator)
    if form == "grid":
        return UniformEncoding(codes.view(8, 16, 3, 3))
    if form == "transform":
        return TransformEncoding.from_codes(codes, (50 * torch.eye(9) + noise).char(), 63, (8, 16, 3, 3))
    centroids = 8 * torch.arange(-3, 4)[:, None] + noise[:7, :2]
    return CodebookEncoding(centroids.char(), codes.flatten()[::2].int() + 3, (8, 16, 3, 3))


@pytest.mark.parametrize("form", ["grid", "transform", "codebook"])
def test_scales_biases_and_tables_are_recovered_with_frozen_codes(form):
    def make_tensors(seed):
        generator = torch.Generator().manual_seed(seed)
        encoding = make_encoding(form, generator)
        gains = 1 + 0.3 * torch.rand(8, generator=generator)
        bias = torch.linspace(-1, 1, 8) + 0.1 * torch.rand(8, generator=generator)
        scales = Scales.from_lower_bounds(0.1 * gains / encoding.decode().float().std(), 0)
        return {"0.weight": CompressedWeight(encoding, scales), "0.bias": CompressedWeight(FloatEncoding(bias.half()))}

    x = torch.randn(600, 16, 4, 4)
    teacher = trace_graph(nn.Sequential(nn.Conv2d(16, 8, 3)), x).with_tensors(dequantize_weights(make_tensors(0)))
    initial = make_tensors(1)
    tuned = create_distiller(teacher, x).finetune(teacher, initial, epochs=60)
    before, after = (teacher.with_tensors(dequantize_weights(tensors))(x)[0] for tensors in (initial, tuned))
    assert compute_relative_error(after, teacher(x)[0]) < 0.6 * compute_relative_error(before, teacher(x)[0])
    assert [x.encoding.decode().dtype for x in tuned.values()] == [torch.int8, torch.float16]
    old, new = (tensors["0.weight"].encoding for tensors in (initial, tuned))
    assert new.indices is old.indices if form == "codebook" else new.codes is old.codes
    assert new.decode().abs().max() <= old.decode().abs().max()


@pytest.mark.parametrize("shrinkage", [1.0, 1.04**5])
def test_output_gain_undoes_shrunken_scores(shrinkage):
    x, codes = torch.randn(64, 16), UniformEncoding(torch.randint(-60, 61, (10, 16)).char())
    exact, shrunken = (
        {"0.weight": CompressedWeight(codes, Scales(0.01 / s, torch.zeros(10).byte(), 0))} for s in (1, shrinkage)
    )
    teacher = trace_graph(nn.Sequential(nn.Linear(16, 10, bias=False)), x).with_tensors(dequantize_weights(exact))
    fitted = fit_output_gain(teacher, teacher, shrunken, make_tensor_dataset([x]), make_distillation_loss(["scores"]))
    assert fitted["0.weight"].scales.min_scale == pytest.approx(0.01)


def test_output_gain_keeps_the_mean_of_offset_scores():
    x, codes = torch.randn(64, 16), UniformEncoding(torch.randint(-60, 61, (10, 16)).char())
    bias = {"0.bias": CompressedWeight(FloatEncoding(torch.full((10,), -20.0)))}
    exact, shrunken = (
        {"0.weight": CompressedWeight(codes, Scales(0.01 / s, torch.zeros(10).byte(), 0))} | bias for s in (1, 1.04**8)
    )
    teacher = trace_graph(nn.Sequential(nn.Linear(16, 10)), x).with_tensors(dequantize_weights(exact))
    fitted = fit_output_gain(teacher, teacher, shrunken, make_tensor_dataset([x]), make_distillation_loss(["scores"]))
    torch.testing.assert_close(teacher.with_tensors(dequantize_weights(fitted))(x), teacher(x), atol=0.3, rtol=0)


def test_distillation_keeps_the_ratios_of_scales_that_span_many_octaves():
    """A dead channel's tiny scale leaves too few codes per octave to store tuned gains."""
    x, codes = torch.randn(300, 128), UniformEncoding(torch.randint(-60, 61, (4, 128)).char())
    scales = Scales.from_lower_bounds(torch.tensor([1e-9, 0.0103, 0.0125, 0.0147]), 0)
    exact, shrunken = ({"0.weight": CompressedWeight(codes, scales.multiply(gain))} for gain in (1.0, 0.7))
    teacher = trace_graph(nn.Sequential(nn.Linear(128, 4, bias=False)), x).with_tensors(dequantize_weights(exact))
    tuned = create_distiller(teacher, x).finetune(teacher, shrunken, epochs=8)["0.weight"].scales
    assert tuned.min_scale > shrunken["0.weight"].scales.min_scale
    assert torch.equal(tuned.log_scale_codes, scales.log_scale_codes)
