import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch import nn

import onnxpress
from onnxpress.compressor.quantization.encodings import FloatEncoding
from onnxpress.pipeline.time_budget import TimeBudget
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.validation import parse_time
from tests.fixtures.models import (
    FunctionModel,
    build_mlp,
    compute_relative_error,
    make_blobs,
    make_smooth_images,
    prune_by_magnitude,
    run_file,
)
from tests.fixtures.texts import make_sentences, save_bert


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model, (x, y) = build_mlp(16, 128, 12), make_blobs(6000, classes=12)
    x += 1.3 * torch.randn_like(x)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(3000, (200, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model, (x[:3000], y[:3000]), (x[3000:], y[3000:])


@pytest.mark.parametrize("labelled", [True, False])
def test_max_drop_holds_on_unseen_data_and_trades_against_size(classifier, tmp_path, labelled):
    model, (x, y), _ = classifier
    unseen_x, unseen_y = make_blobs(40_000, classes=12, seed=1)  # Enough to measure a drop to 0.15 points.
    unseen = unseen_x + 1.3 * torch.randn_like(unseen_x), unseen_y
    options = {"data": (x, y) if labelled else x, "eval_data": unseen, "output_kind": "scores"}
    results = {
        points: onnxpress.compress(model, tmp_path / "m.onnx", max_drop=points, **options) for points in (0.3, 3)
    }
    assert all(result.accuracy.outputs["output"]["drop"].value <= points for points, result in results.items())
    assert results[3].bytes < 0.9 * results[0.3].bytes


def test_conflicting_goals_write_nothing(classifier, tmp_path, mac_based_speedup):
    model, data, _ = classifier
    with pytest.raises(onnxpress.GoalNotMet, match=r"the smallest found within 0\.1 has"):
        onnxpress.compress(model, tmp_path / "m.onnx", data=data, max_drop=0.1, size="9KB")
    with pytest.raises(onnxpress.GoalNotMet, match="at that speed the model loses"):
        onnxpress.compress(model, tmp_path / "m.onnx", data=data, max_drop=0.02, speedup=12)
    with pytest.raises(ValueError, match="needs class scores"):
        onnxpress.compress(model, tmp_path / "m.onnx", data=data[0], max_drop=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("single_size_trial")
def test_sweep_writes_the_same_files_as_compress(classifier, tmp_path):
    model, data, _ = classifier
    sweep = onnxpress.sweep(model, tmp_path / "sizes", sizes=["16KB", 100, "10KB"], data=data)
    assert ([result.path.name for result in sweep.results], [*sweep.refused]) == (["10KB.onnx", "16KB.onnx"], ["100"])
    single = onnxpress.compress(model, tmp_path / "m.onnx", data=data, size="16KB")
    assert single.path.read_bytes() == sweep.results[1].path.read_bytes()
    assert Image.open(sweep.picture).size == (770, 462)


def test_time_determines_the_calibration_sample_count(classifier, tmp_path, monkeypatch):
    model, data, _ = classifier
    counts = []
    monkeypatch.setattr(
        "onnxpress.pipeline.candidate_builder.CandidateBuilder.build_quantized",
        lambda self, *_: counts.append(self.context.calibration.dataset.sample_count) or self.build_reference(),
    )
    for time in ("0.01s", "1h"):
        result = onnxpress.compress(model, tmp_path / "m.onnx", data=data, time=time)
        assert any("took more than" in note for note in result.notes) == (time == "0.01s")
    assert (counts[0], counts[-1]) == (132, 2100)
    assert json.loads(Session(result.path).metadata["onnxpress"])["settings"]["time"] == 3600


def test_time_budget_reads_no_clock_without_a_limit(monkeypatch):
    monkeypatch.delattr("onnxpress.pipeline.time_budget.time")
    budget = TimeBudget(None, 0.0)
    budget.measure_throughput(None, None)
    assert (budget.choose_sample_fraction(None, 100, 1), budget.is_expired()) == (1, False)


def test_parse_time_requires_a_unit():
    assert list(map(parse_time, ["90s", "10 min", "1.5H", 3])) == [90, 600, 5400, 3]
    with pytest.raises(ValueError, match="with a unit"):
        parse_time("10")


@pytest.mark.usefixtures("single_size_trial")
def test_speedup_prunes_heads_and_neurons_of_a_transformer(tmp_path, mac_based_speedup):
    model, tokenizer = save_bert(tmp_path, "BertModel")
    (tmp_path / "data.txt").write_text("\n".join(make_sentences(400)))
    with torch.no_grad():
        for layer in model.encoder.layer:
            layer.attention.output.dense.weight[:, :32] *= 0.01
            layer.output.dense.weight[:, 96:] *= 0.01
    result = onnxpress.compress(
        model,
        tmp_path / "m.onnx",
        data=tmp_path / "data.txt",
        speedup=1.9,
        size="1MB",
        inputs=onnxpress.InputOptions(tokenizer=str(tmp_path)),
    )
    assert "4 of 8 attention heads were removed" in result.notes
    encoded = tokenizer(make_sentences(5, seed=1), padding=True, return_tensors="pt")
    actual = run_file(result.path, *(encoded[spec.name] for spec in Session(result.path).inputs))
    assert compute_relative_error(actual[0], model(**encoded)[0]) < 0.1


def test_heavily_pruned_model_is_quantized_in_one_trial(classifier, tmp_path, mac_based_speedup, monkeypatch):
    model, (x, _), _ = classifier
    monkeypatch.delattr("onnxpress.pipeline.goals.search_for_accuracy")
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x[:400], speedup=8, output_kind="scores")
    assert {layer.form for layer in result.layers} & {"grid"}
    assert result.accuracy.outputs["output"]["agreement"].value > 50


def test_speedup_lowers_the_internal_resolution(tmp_path, mac_based_speedup):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 9))
    x = make_smooth_images(64, size=64)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x, speedup=1.6, size="1MB")
    assert "resizes them to 48 x 48 inside" in result.notes[1]
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.03


def test_remaining_time_reduces_the_error_at_the_same_size(classifier, tmp_path):
    model, data, unseen = classifier
    options = {"data": data, "eval_data": unseen, "size": "6KB"}
    default, extended = (onnxpress.compress(model, tmp_path / "m.onnx", time=time, **options) for time in (None, "1h"))
    assert extended.bytes <= 6000
    assert extended.accuracy.outputs["output"]["kl"].value < default.accuracy.outputs["output"]["kl"].value


def test_distillation_never_exceeds_max_drop(classifier, tmp_path, monkeypatch):
    def corrupt_biases(self, graph, tensors, budget):
        biases = {name: weight for name, weight in tensors.items() if name.endswith("bias")}
        return tensors | {
            name: replace(x, encoding=FloatEncoding(x.encoding.values.flip(0) * 30)) for name, x in biases.items()
        }

    monkeypatch.setattr("onnxpress.compressor.training.distillation.Distiller.finetune", corrupt_biases)
    model, data, unseen = classifier
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=data, eval_data=unseen, max_drop=1, time="1h")
    assert result.accuracy.outputs["output"]["drop"].value <= 1


@pytest.mark.parametrize(("width", "is_pruned"), [(16, False), (128, False), (128, True)])
def test_layer_that_is_too_sensitive_for_8_bits_gets_wider_codes(tmp_path, width, is_pruned):
    layer = prune_by_magnitude(nn.Linear(width, 64), 0.3) if is_pruned else nn.Linear(width, 64)
    model, x = FunctionModel(lambda self, x: (40 * self.layer(x)).sin(), layer=layer), torch.randn(600, width)
    result = onnxpress.compress(model, tmp_path / "m.onnx", data=x)
    assert result.layers[0].form.endswith("grid")
    assert 9 < result.layers[0].bits_per_weight < 20
    assert compute_relative_error(run_file(result.path, x)[0], model(x)) < 0.03
