"""`--metric`, `--exclude` and `--float-activations`."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import onnxpress
from onnxpress.pipeline.compression import CompressionPipeline
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from tests.fixtures.applications import compress_colour_classifier
from tests.fixtures.models import build_mlp, run_file

METRIC = "def score(outputs, labels):\n    return -abs(outputs - labels).mean()\n"


def test_max_drop_counts_in_the_units_of_the_metric(tmp_path):
    (tmp_path / "quality.py").write_text(METRIC)
    model, x = build_mlp(), 1000 * torch.randn(1500, 32)
    y, metric = model(x).detach(), f"{tmp_path}/quality.py:score"
    options = {"data": (x[:1000], y[:1000]), "eval_data": (x[1000:], y[1000:]), "metric": metric}
    tight, loose = (onnxpress.compress(model, tmp_path / f"{n}.onnx", max_drop=n, **options) for n in (1, 10))
    assert loose.bytes < 0.8 * tight.bytes
    assert tight.accuracy.metric["drop"].value < 1.1 < loose.accuracy.metric["drop"].value < 11
    expected = -np.abs(run_file(loose.path, x[1000:])[0] - y[1000:].numpy()).mean()
    evaluated = onnxpress.evaluate(loose.path, options["eval_data"], metric=metric)
    assert [a.metric["value"].value for a in (loose.accuracy, evaluated)] == pytest.approx([expected] * 2, rel=1e-4)
    assert str(tmp_path).encode() not in loose.path.read_bytes()


def test_faulty_metric_fails_before_quantization(tmp_path):
    tasks = []
    with pytest.raises(ValueError, match="the metric failed: TypeError"):
        onnxpress.compress(
            build_mlp(),
            tmp_path / "m.onnx",
            data=torch.randn(100, 32),
            metric=lambda y, labels: y - labels,
            progress=lambda task, *_: tasks.append(task),
        )
    assert "Quantizing layers" not in tasks


def test_patterns_select_layers_by_module_or_weight(tmp_path):
    model = nn.Sequential(
        collections.OrderedDict(stem=nn.Linear(32, 32), body=build_mlp(32, 128, 32), head=nn.Linear(32, 8))
    )
    options = {"exclude": "head.*", "float_activations": ["stem", "body.0.weight"], "report": tmp_path / "r.html"}
    result = onnxpress.compress(
        model, tmp_path / "m.onnx", data=torch.randn(300, 32), size="40KB", activations="int8", method="grid", **options
    )
    expected = [("grid", "float")] * 2 + [("grid", "int8")] * 2 + [("exact", "float")]
    assert [(layer.form, layer.arithmetic) for layer in result.layers] == expected
    assert "kept in float32 (excluded): head.weight" in result.notes
    assert "--float-activations stem --float-activations body.0.weight" in (tmp_path / "r.html").read_text()


def test_pattern_that_matches_nothing_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"--exclude haed\.\* matches no layer; the layers are 0\.weight"):
        onnxpress.compress(build_mlp(), tmp_path / "m.onnx", data=torch.randn(100, 32), exclude="haed.*")


def test_metric_without_data_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="--metric needs --data or --eval"):
        onnxpress.compress(build_mlp(), tmp_path / "m.onnx", metric=min)


def test_size_covers_labels_that_only_the_embedded_file_has(tmp_path, monkeypatch):
    labels = tuple(letter * 5000 for letter in "rgb")
    monkeypatch.setattr("onnxpress.compressor.models.preparation.PreparedModel.labels", labels)
    monkeypatch.setattr("onnxpress.pipeline.context._MIN_LABELLED_BYTES", 20_000)
    sizes, compress = [], CompressionPipeline.compress
    monkeypatch.setattr(CompressionPipeline, "compress", lambda self, size: compress(self, sizes.append(size) or size))
    result = compress_colour_classifier(tmp_path, "m.onnx", embed_preprocessing=True)
    assert Metadata.from_properties(Session(result.path).metadata).labels == labels
    assert result.path.stat().st_size <= 20_000
    assert sizes[0] < 5000
