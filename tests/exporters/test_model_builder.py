import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.server.batch_independence import find_row_coupling
from tests.fixtures.models import FunctionModel, compute_relative_error, run_file


def test_optimized_graph_has_only_int8_kernels(compressed):
    loaded = load_optimized_graph(compressed[3].path)
    kernels = Counter(QLinearConv=5, QLinearAdd=2, QLinearGlobalAveragePool=1, QGemm=1, QuantizeLinear=1)
    assert kernels <= loaded.operators
    assert set(loaded.operators - kernels) <= {"Pad", "Transpose", "Reshape", "MaxPool", "NhwcMaxPool"}


def test_int8_weights_cannot_saturate_without_vnni(compressed, tmp_path):
    Session(compressed[3].path, optimized_path=tmp_path / "loaded.onnx")
    stored = [numpy_helper.to_array(t) for t in onnx.load(tmp_path / "loaded.onnx").graph.initializer]
    weights = [w for w in stored if w.dtype == np.int8 and w.ndim > 1]
    assert len(weights) == 6
    assert 2 * 255 * max(np.abs(w.astype(int)).max() for w in weights) < 2**15


def test_file_is_standard_and_holds_no_source_path(compressed):
    model = onnx.load(compressed[3].path)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (10, [("", 21)])
    assert not model.functions
    assert all(b".py" not in (compressed[0] / name).read_bytes()[:2000] for name in ("small.onnx", "exact.onnx"))
    assert not any(node.metadata_props or node.doc_string for node in model.graph.node)


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_copied_file_runs_at_any_batch_size(compressed, tmp_path, batch):
    _, model, x, result = compressed
    (y,) = run_file(shutil.copy(result.path, tmp_path), x[:batch])
    assert compute_relative_error(y, model(x[:batch])) < 0.15


def test_row_is_independent_of_its_batch(compressed):
    _, _, x, result = compressed
    (alone,), (with_neighbour,) = run_file(result.path, x[:1]), run_file(result.path, torch.cat([x[:1], 1000 * x[1:2]]))
    np.testing.assert_array_equal(alone[0], with_neighbour[0])


def test_outputs_agree_with_optimization_on_and_off(compressed):
    _, _, x, result = compressed
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert compute_relative_error(run_file(result.path, x, options=options)[0], run_file(result.path, x)[0]) < 0.01


def test_float_layer_between_int8_layers_stays_float(tmp_path):
    def forward(self, x):
        return self.tied(self.last(self.tied(self.first(x))).tanh())

    model = FunctionModel(forward, **{name: nn.Conv2d(16, 16, 1) for name in ("first", "tied", "last")})
    result = onnxpress.compress(
        model, tmp_path / "m.onnx", data=torch.randn(64, 16, 4, 4), size="1MB", activations="int8"
    )
    assert [layer.arithmetic for layer in result.layers] == ["int8", "float", "int8"]
    assert load_optimized_graph(result.path).operators["QLinearConv"] == 2


def test_int32_bias_does_not_overflow_with_tiny_weights(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(200, 32)
    with torch.no_grad():
        model[0].weight[0] *= 1e-12
        model[0].bias[0] = 50.0
    onnxpress.compress(model, tmp_path / "m.onnx", data=x, size="1MB", activations="int8", output_kind="embedding")
    np.testing.assert_allclose(run_file(tmp_path / "m.onnx", x)[0], model(x).detach(), atol=0.1)


def test_weights_past_the_protobuf_limit_become_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpress.exporters.serialization.MAX_PROTOBUF_BYTES", 20_000)
    model, x = nn.Linear(128, 64), torch.randn(100, 128)
    onnxpress.compress(model, tmp_path / "small.onnx", data=x, size="12KB")
    result = onnxpress.export(model, tmp_path / "m.onnx", data=x)
    (external_file,) = set(tmp_path.iterdir()) - {result.path, tmp_path / "small.onnx"}
    assert external_file.name in result.notes[-1]
    assert (
        result.bytes
        == external_file.stat().st_size + result.path.stat().st_size
        == onnxpress.inspect(result.path).bytes
    )
    np.testing.assert_allclose(run_file(result.path, x)[0], model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("shape", [(64, 32), (64, 3, 32)])
def test_int8_layer_fuses_when_its_relu_stays_float(tmp_path, activation, shape):
    model = nn.Sequential(nn.Linear(32, 32), activation(), nn.Tanh())
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=torch.randn(shape), size="1MB", activations="int8")
    assert {"QGemm", "MatMulIntegerToFloat"} & set(load_optimized_graph(result.path).operators)


@pytest.mark.parametrize("options", [{"activations": "int8"}, {"activations": "float"}, {"target": "gpu"}])
@pytest.mark.usefixtures("single_size_trial")
def test_staged_decoders_fold_to_the_same_graph_and_unpack(tmp_path, monkeypatch, options):
    model = nn.Sequential(nn.Conv2d(32, 96, 3), nn.ReLU(), nn.Conv2d(96, 96, 3), nn.Flatten(), nn.Linear(384, 64))
    model[2].weight.data[:, 0, 0, 0] = 0.2  # Its codes are then smaller than the others, and form a second class.
    x, paths = torch.randn(100, 32, 6, 6), [tmp_path / f"{name}.onnx" for name in ("plain", "staged", "unpacked")]
    onnxpress.compress(model, paths[0], data=x, size="1MB", **options)
    monkeypatch.setattr("onnxpress.exporters.encoding.folding_stages._STAGE_BYTES", 1)
    monkeypatch.setattr("onnxpress.exporters.encoding.code_pool._CLASS_BYTES", 0)
    onnxpress.compress(model, paths[1], data=x, size="1MB", **options)
    onnxpress.unpack(paths[1], paths[2])
    assert ["If" in {node.op_type for node in onnx.load(path).graph.node} for path in paths] == [False, True, False]
    assert load_optimized_graph(paths[1]) == load_optimized_graph(paths[0])
    assert find_row_coupling(Session(paths[1]), 8) is None
    for path in paths[1:]:
        np.testing.assert_array_equal(run_file(path, x)[0], run_file(paths[0], x)[0])
