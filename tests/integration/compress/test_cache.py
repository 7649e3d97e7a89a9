import stat

import pytest
import torch

import onnxpress
from onnxpress.compressor.calibration import result_cache
from onnxpress.compressor.calibration.result_cache import ResultCache, open_cache_directory
from onnxpress.compressor.quantization import layerwise
from tests.fixtures.models import build_conv_net, make_smooth_images
from tests.fixtures.texts import make_sentences, save_bert

ANALYSIS_TASK = "Measuring sensitivity"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/onnxpress"


def compress_and_list_tasks(model, path, **options):
    tasks = set()
    onnxpress.compress(model, path, progress=lambda task, *_: tasks.add(task), **options)
    return path.read_bytes(), tasks


@pytest.mark.usefixtures("single_size_trial")
def test_killed_run_resumes_with_the_same_bytes_and_other_inputs_miss(tmp_path, cache_directory, monkeypatch):
    model, x, path = build_conv_net(), make_smooth_images(120), tmp_path / "m.onnx"
    options = {"data": x, "size": "30KB", "activations": "int8"}
    reconstructed, reconstruct = [], layerwise.reconstruct_layer

    def record_layer(layer, *arguments):
        reconstructed.append(layer.name)
        return reconstruct(layer, *arguments)

    def interrupt(task, completed, total):
        if (task, completed) == ("Quantizing layers", 3):
            raise KeyboardInterrupt

    monkeypatch.setattr(layerwise, "reconstruct_layer", record_layer)
    expected, _ = compress_and_list_tasks(model, path, cache=False, **options)
    assert not cache_directory.exists()
    all_layers = reconstructed.copy()
    with pytest.raises(KeyboardInterrupt):
        onnxpress.compress(model, path, progress=interrupt, **options)
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    reconstructed.clear()
    resumed, tasks = compress_and_list_tasks(model, path, **options)
    assert resumed == expected
    assert ANALYSIS_TASK not in tasks
    assert reconstructed[0] == all_layers[3]

    assert ANALYSIS_TASK not in compress_and_list_tasks(model, path, **options | {"size": "1MB"})[1]
    next(model.parameters()).data[0] *= 1.01
    assert ANALYSIS_TASK in compress_and_list_tasks(model, path, **options | {"size": "1MB"})[1]
    assert ANALYSIS_TASK in compress_and_list_tasks(model, path, **options | {"size": "1MB", "data": 1.01 * x})[1]


def test_stored_hessians_give_the_same_bytes(tmp_path):
    save_bert(tmp_path / "bert", num_hidden_layers=1)
    (tmp_path / "data.txt").write_text("\n".join(make_sentences(100)))
    arguments = f"hf:{tmp_path / 'bert'}", tmp_path / "m.onnx"
    first, second = (compress_and_list_tasks(*arguments, data=tmp_path / "data.txt") for _ in range(2))
    assert first[0] == second[0]
    assert ANALYSIS_TASK in first[1] - second[1]


def test_cache_is_bounded_and_ignores_damaged_entries(monkeypatch):
    monkeypatch.setattr(result_cache, "MAX_CACHE_BYTES", 10_000)
    cache = ResultCache(open_cache_directory())
    for index in range(5):
        cache.derive(index).save(torch.full((1000,), float(index)))
    assert sum(path.stat().st_size for path in cache.directory.iterdir()) <= 10_000
    assert cache.derive(0).load() is None
    assert cache.derive(4).load()[0] == 4
    (cache.directory / cache.derive(4).key).write_bytes(b"\x80\x05damaged")
    assert cache.derive(4).get_or_compute(lambda: "recomputed") == "recomputed"


def test_directory_that_others_can_write_is_not_used(cache_directory):
    assert open_cache_directory() == cache_directory
    cache_directory.chmod(0o770)
    assert open_cache_directory() is None
