import copy

import numpy as np
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.exporters.encoding.entropy_encoder import pack_codes
from tests.fixtures.models import (
    FunctionModel,
    build_conv_net,
    build_mlp,
    compute_relative_error,
    make_smooth_images,
    run_file,
)


def compute_worst_channel_error(actual, reference):
    reference = reference.detach().numpy()
    return (np.sqrt(np.square(actual - reference).mean(0)) / reference.std(0)).max()


def test_size_goal_is_met_and_used(compressed):
    result = compressed[3]
    assert 28_000 < result.bytes == result.path.stat().st_size <= 30_000
    assert result.original_bytes == pytest.approx((compressed[0] / "exact.onnx").stat().st_size, rel=0.01)
    assert result.accuracy.samples == 40
    assert result.accuracy.outputs["output"]["kl"].value < 0.005


def test_more_bytes_and_calibration_data_each_reduce_the_error(tmp_path):
    model, x = build_mlp(), torch.randn(2000, 8) @ torch.randn(8, 32)

    def measure_error(**options):
        result = onnxpress.compress(model, tmp_path / "m.onnx", **options)
        assert result.bytes <= options["size"]
        return compute_relative_error(run_file(result.path, x[1500:])[0], model(x[1500:]))

    data_free = measure_error(size=12_000, inputs=onnxpress.InputOptions(shape=(1, 32)))
    assert 2 * measure_error(size=17_000, data=x[:1500]) < measure_error(size=12_000, data=x[:1500]) < data_free / 2


@pytest.mark.parametrize("size", [14_000, 20_000, 30_000])
def test_small_last_layer_is_not_starved(tmp_path, size):
    model = nn.Sequential(nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 4))
    x = torch.randn(1500, 8) @ torch.randn(8, 512)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, size=size)
    assert 0.9 * size < result.bytes <= size
    assert result.accuracy.outputs["output"]["relative_error"].value < 15


def test_default_goal_keeps_every_channel_within_three_percent(tmp_path):
    model, x = build_mlp(), torch.randn(3000, 32)
    with torch.no_grad():
        model[-1].weight[0] *= 1e-3
        model[-1].bias[1] = 30.0
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x[:2000])
    assert compute_worst_channel_error(run_file(result.path, x[2000:])[0], model(x[2000:])) < 0.033
    assert result.bytes < result.original_bytes / 3


def test_too_sensitive_layer_stays_in_float32(tmp_path):
    def forward(self, x):
        return (2000 * self.sensitive(x)).sin() + self.robust(x)

    model, x = FunctionModel(forward, sensitive=nn.Linear(32, 8), robust=build_mlp(outputs=8)), torch.randn(1000, 32)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x)
    assert [layer.name for layer in result.layers if layer.form == "exact"] == ["sensitive.weight"]
    assert any("sensitive.weight" in note for note in result.notes)
    assert compute_worst_channel_error(run_file(result.path, x)[0], model(x)) < 0.033


def test_data_free_quantization_stays_close(tmp_path):
    model, x = build_conv_net(), make_smooth_images(20)
    result = onnxpress.compress(model, tmp_path / "m.onnx", inputs=onnxpress.InputOptions(shape=(1, 3, 16, 16)))
    assert result.bytes < result.original_bytes / 3
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.03
    assert result.accuracy is None
    assert any("without --data" in note for note in result.notes)


def test_callers_model_and_random_state_are_unchanged(tmp_path):
    model, x = build_conv_net().train(), make_smooth_images(64)
    model[1].eval()
    before, modes = copy.deepcopy(model.state_dict()), [part.training for part in model.modules()]
    random_state, data = torch.get_rng_state(), x.clone()
    onnxpress.compress(model, tmp_path / "m.onnx", data=x, method="int8", output_kind="scores")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [part.training for part in model.modules()] == modes
    assert all(p.requires_grad and p.grad is None and p.is_contiguous() for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(x, data)
    assert compute_relative_error(run_file(tmp_path / "m.onnx", x)[0], model.eval()(x)) < 0.1


def test_eval_data_does_not_change_the_file(compressed, tmp_path):
    directory, model, x, result = compressed
    options = {"data": directory / "data.npz", "size": "30KB", "activations": "int8"}
    repeated = onnxpress.compress(model, tmp_path / "m.onnx", eval_data=x[:7], **options)
    assert repeated.path.read_bytes() == result.path.read_bytes()
    assert repeated.accuracy.samples == 7


def test_file_that_fails_verification_is_never_written(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "onnxpress.exporters.encoding.code_pool.pack_codes",
        lambda codes, memory_cost_weight=1: pack_codes(np.roll(codes, 1)),
    )
    (tmp_path / "m.onnx").write_bytes(b"earlier")
    with pytest.raises(onnxpress.CheckFailed):
        onnxpress.compress(build_mlp(), tmp_path / "m.onnx", inputs=onnxpress.InputOptions(shape=(1, 32)))
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("m.onnx", b"earlier")]


def test_int8_activations_that_miss_the_goal_raise(tmp_path):
    x = torch.randn(300, 32)
    model = nn.Sequential(nn.Linear(32, 8))
    x[:, 0] *= 1e4
    model[0].weight.data[:, 0] = 0
    with pytest.raises(onnxpress.GoalNotMet, match="--activations auto"):
        onnxpress.compress(model, tmp_path / "m.onnx", data=x, activations="int8")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_file_is_as_accurate_as_the_cpu_file(tmp_path):
    model, x = build_conv_net(), make_smooth_images(400)
    errors = []
    for device in ("cpu", "cuda"):
        onnxpress.compress(model.to(device), tmp_path / "m.onnx", data=x.to(device), size="25KB", device=device)
        errors.append(compute_relative_error(run_file(tmp_path / "m.onnx", x)[0], model.cpu()(x)))
    assert errors[1] < 1.3 * errors[0]


def test_shared_bias_is_not_counted_twice(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(400, 32) + 3
    model[1].bias = model[0].bias = nn.Parameter(torch.ones(32))
    onnxpress.compress(model, tmp_path / "m.onnx", data=x, size="6KB")
    assert compute_relative_error(run_file(tmp_path / "m.onnx", x)[0], model(x)) < 0.02
