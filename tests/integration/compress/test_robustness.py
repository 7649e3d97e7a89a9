"""Default files on inputs outside the calibration data, on rare rows, and on classifiers of every form."""

import contextlib
import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.cli.console import show_result
from tests.fixtures.models import FunctionModel, build_conv_net, build_mlp, run_file


def train_classifier(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(600):
        batch = torch.randint(len(x), (512,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


@pytest.mark.usefixtures("single_size_trial")
def test_int8_ranges_cover_twice_the_amplitude(tmp_path):
    model, x = build_mlp(64, 512, 1), torch.rand(1000, 64)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, size="200KB", activations="int8")
    assert "int8" in {layer.arithmetic for layer in result.layers}
    expected = model(2 * x).detach().numpy()
    assert np.sqrt(np.square(run_file(result.path, 2 * x)[0] - expected).mean()) < 0.2 * expected.std()


def test_int8_input_covers_the_whole_pixel_range(tmp_path):
    model, dark = build_conv_net(), torch.randint(40, (200, 3, 16, 16), dtype=torch.uint8)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=dark, size="60KB", activations="int8")
    graph = onnx.load(result.path).graph
    scale_name = next(node.input[1] for node in graph.node if node.op_type == "QuantizeLinear")
    assert 255 * next(onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name == scale_name) >= 0.999


def test_perturbation_that_the_model_cannot_take_is_left_out(tmp_path):
    model, x = FunctionModel(lambda self, x: self.mlp((1 - x).sqrt()), mlp=build_mlp()), torch.rand(300, 32)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x)
    assert result.bytes < 0.4 * result.original_bytes


def test_rare_class_keeps_its_recall(tmp_path):
    x = torch.randn(100_000, 16)
    y = (x[:, :4].sum(1) / 2 + 0.1 * torch.randn(len(x)) > 2.8).long()
    model = train_classifier(build_mlp(16, 128, 2), x, y)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=(x[:2000], y[:2000]))
    positives = x[model(x).argmax(1) == 1]
    assert len(positives) > 50
    assert run_file(result.path, positives)[0].argmax(1).mean() >= 0.85


def test_placeholder_rows_do_not_loosen_the_bound(tmp_path):
    model, x, ordinary = build_mlp(), torch.randn(1000, 32), torch.randn(500, 32)
    x[::50, 0] = -9999
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x)
    expected = model(ordinary).detach().numpy()
    assert (np.sqrt(np.square(run_file(result.path, ordinary)[0] - expected).mean(0)) / expected.std(0)).max() < 0.04


def test_fewer_samples_give_a_larger_file(tmp_path):
    model, x = build_mlp(), torch.randn(1000, 32)
    few, many = (
        onnxpress.compress(model, tmp_path / "m.onnx", data=x[:n], output_kind="embedding") for n in (10, 1000)
    )
    assert few.bytes > 1.15 * many.bytes


@pytest.mark.parametrize(
    ("build_model", "shape", "make_labels"),
    [
        (lambda: build_mlp(32, 128, 1), (32,), lambda y: (y[:, 0] > 0).long()),
        (lambda: build_mlp(32, 128, 5), (32,), lambda y: (y > 0).float()),
        (lambda: nn.Sequential(nn.Conv2d(8, 64, 3), nn.ReLU(), nn.Conv2d(64, 4, 3)), (8, 8, 8), lambda y: y.argmax(1)),
        (lambda: nn.Sequential(build_mlp(32, 128, 12), nn.LogSoftmax(2)), (6, 32), lambda y: y.argmax(2)),
    ],
    ids=["single logit", "multi-label", "segmentation", "per frame"],
)
def test_classifier_of_any_form_takes_max_drop(tmp_path, build_model, shape, make_labels):
    model, x = build_model(), 10 * torch.randn(1600, *shape)
    labels = make_labels(model(x))
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=(x[:800], labels[:800]), max_drop=3)
    assert result.bytes < 0.4 * result.original_bytes
    assert 93 < onnxpress.evaluate(result.path, (x[800:], labels[800:])).outputs["output"]["top1"].value < 100


def test_large_drop_is_the_first_line(tmp_path):
    model, x = build_mlp(32, 128, 10), 10 * torch.randn(600, 32)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=(x, model(x).argmax(1)), size="10KB")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        show_result(result)
    drop = result.accuracy.outputs["output"]["drop"].value
    assert output.getvalue().startswith(f"Warning: this file loses {drop:.1f} points")
    assert result.notes[0] == result.warning


def test_eval_casts_the_inputs_for_each_file(tmp_path):
    for name, dtype in (("half", "float16"), ("single", "float")):
        text = f"g ({dtype}[N, 2] x) => (float[N, 2] y) {{ y = Cast <to = 1> (x) }}"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'), tmp_path / name)
    accuracy = onnxpress.evaluate(tmp_path / "half", torch.randn(64, 2), against=tmp_path / "single")
    assert 0 < accuracy.outputs["y"]["relative_error"].value < 0.1


def test_classes_that_the_data_lacks_stay_reachable(tmp_path):
    model = nn.Linear(64, 600, bias=False)
    prototypes = nn.functional.normalize(model.weight.detach())
    model.weight.data = 25 * prototypes
    x = prototypes[torch.arange(3000) % 8] + 0.3 * prototypes[torch.randint(8, (3000,))] + 0.02 * torch.randn(3000, 64)
    x[::4] = 0.7 * (prototypes[:8].repeat(94, 1)[:750] + prototypes[torch.randint(8, (750,))])
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, output_kind="scores", activations="float")
    assert (run_file(result.path, prototypes)[0].argmax(1) == np.arange(600)).mean() > 0.99
