"""What a file costs to load, and the standard ways to avoid its decoders."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.compressor.quantization import config
from onnxpress.reports.formatting import format_comparison_rows
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.inference.session import Session

TOKEN_COUNT, WIDTH = 3000, 64


def compress_embedding(path, **options):
    model = nn.Sequential(nn.Embedding(TOKEN_COUNT, WIDTH), nn.Linear(WIDTH, 8))
    return model, onnxpress.compress(model, path, data=torch.randint(TOKEN_COUNT, (64, 12)), **options)


@pytest.mark.parametrize("options", [{"size": "150KB"}, {"size": "450KB"}, {"size": "150KB", "target": "gpu"}])
def test_embedding_stays_codes_in_memory(options, tmp_path):
    model, result = compress_embedding(tmp_path / "m.onnx", **options)
    assert load_optimized_graph(result.path).weight_bytes < 2.2 * TOKEN_COUNT * WIDTH
    x = torch.randint(TOKEN_COUNT, (5, 12))
    np.testing.assert_allclose(Session(result.path)([x.numpy()])[0], model(x).detach(), atol=0.2)


def test_only_a_weight_that_cannot_fold_stays_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "_MAX_FOLDED_BYTES", TOKEN_COUNT * WIDTH + 1024)
    model = nn.Sequential(nn.Embedding(TOKEN_COUNT, WIDTH), nn.Linear(WIDTH, 1000))
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=torch.randint(TOKEN_COUNT, (64, 12)), size="450KB")
    assert [(layer.form, layer.note) for layer in result.layers] == [("grid", ""), ("exact", config.TOO_LARGE_REASON)]


def test_result_shows_load_time_and_peak_memory(measures_load_cost, tmp_path):
    _, result = compress_embedding(tmp_path / "m.onnx", size="150KB")
    rows = {label: cells for label, *cells in format_comparison_rows(result)}
    assert min(result.load.load_ms, result.original_load.load_ms) > 0
    assert rows["load time"] == [f"{x.load_ms:,.0f} ms" for x in (result.original_load, result.load)]
    if Path("/proc/self/status").exists():
        assert all(20 < int(cell.removesuffix(" MB")) < 200 for cell in rows["peak memory"])


def test_file_is_written_if_no_subprocess_starts(measures_load_cost, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    _, result = compress_embedding(tmp_path / "m.onnx", size="150KB")
    assert result.path.exists()
    assert result.load is None


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_model_that_onnxruntime_saves_has_plain_weights_and_equal_outputs(name, compressed, tmp_path):
    _, _, x, result = compressed
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / name)
    onnxruntime.InferenceSession(result.path, options)
    saved = onnxruntime.InferenceSession(tmp_path / name)
    inputs = [x[:4].numpy()]
    np.testing.assert_array_equal(
        saved.run(None, {saved.get_inputs()[0].name: inputs[0]}), Session(result.path)(inputs)
    )
    assert (tmp_path / name).stat().st_size > sum(layer.weights for layer in result.layers)
    if name.endswith(".onnx"):
        assert not {"Gather", "Cast"} & {node.op_type for node in onnx.load(tmp_path / name).graph.node}
