import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

import onnxpress
from onnxpress.options.parameter_types import ProviderList
from onnxpress.runtime.hardware import count_usable_cores
from onnxpress.runtime.inference import providers
from onnxpress.runtime.inference.session import Session
from tests.fixtures.graphs import write_graph

WEBGPU = Path(sys.prefix, "webgpu")  # `make test` installs it.
SOFTWARE_GPU = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
SPLIT = "(float[N,4] x) => (float[N,4] y, float d) { y = Relu(x) t = Transpose(y) m = MatMul(t, y) d = Det(m) }"


def test_missing_provider_is_rejected(compressed):
    with pytest.raises(ValueError, match=r"no abacus provider; it has .*cpu"):
        Session(compressed[3].path, "abacus")


def test_truncated_file_is_rejected(compressed, tmp_path):
    (tmp_path / "m.onnx").write_bytes(compressed[3].path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="cannot load"):
        Session(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "100000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"slice/cpu.max": "200000 100000", "slice/unit/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_core_count_follows_the_quota_and_the_affinity(tmp_path, monkeypatch, files, cores):
    for name, text in (files | {"own": "0::/slice/unit\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("onnxpress.runtime.hardware._CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("onnxpress.runtime.hardware._PROCESS_CGROUP", tmp_path / "own")
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    for physical_count in (16, 4):
        monkeypatch.setattr("psutil.cpu_count", lambda logical, count=physical_count: count * (1 + logical))
        assert count_usable_cores() == min(cores, physical_count)


def test_provider_options_may_hold_colons_and_commas():
    shapes = "a:1x3x224x224,b:1x8"
    specs = ProviderList().convert(f"cpu:trt_profile_min_shapes={shapes}:device=AUTO:GPU,CPU,cpu,cpu:a=1", None, None)
    expected = [{"trt_profile_min_shapes": shapes, "device": "AUTO:GPU,CPU"}, {}, {"a": "1"}]
    assert [providers.Provider.from_spec(spec).options for spec in specs] == expected


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_does_not_start_is_rejected(compressed, monkeypatch):
    monkeypatch.setattr(providers, "_list_built_in_providers", lambda: ("VitisAIExecutionProvider",))
    with pytest.raises(ValueError, match="did not start"):
        Session(compressed[3].path, "vitisai")


def test_plugin_that_does_not_load_is_named(compressed, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_abacus.py").write_text(f"get_library_path = lambda: {str(tmp_path / 'none.so')!r}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="cannot load the plugin onnxruntime_ep_abacus"):
        Session(compressed[3].path, "abacus")


def test_provider_starts_on_a_device(tmp_path):
    (device,) = (device for device in onnxruntime.get_ep_devices() if device.ep_name == "CPUExecutionProvider")
    provider, settings = providers.Provider(device.ep_name, devices=(device,)), onnxruntime.SessionOptions()
    session = provider.create_session(write_graph(tmp_path / "m.onnx", SPLIT), settings)
    assert settings.has_providers()
    assert session.run(["d"], {"x": 2 * np.eye(4, dtype=np.float32)})[0] == pytest.approx(256)


def test_io_binding_gives_the_same_outputs(compressed, monkeypatch):
    x, plain = compressed[2][:3].numpy(), Session(compressed[3].path)
    monkeypatch.setitem(providers._OUTPUT_DEVICES, "cpu", "cpu")
    binding = Session(compressed[3].path)
    assert binding.bind_inputs([x]).func.__name__ == "run_with_iobinding"
    assert np.array_equal(binding([x])[0], plain([x])[0])


@pytest.mark.skipif(
    not (WEBGPU.is_dir() and SOFTWARE_GPU.exists()), reason="needs onnxruntime-webgpu and Debian's chromium-common"
)
def test_nodes_are_placed_on_a_second_provider(compressed, tmp_path):
    def run_command(*arguments):
        command = [sys.executable, "-m", "onnxpress", *map(str, arguments), "--json"]
        environment = {"PYTHONPATH": str(WEBGPU), "VK_ICD_FILENAMES": str(SOFTWARE_GPU)}
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
        return json.loads(process.stdout)

    path = write_graph(tmp_path / "m.onnx", SPLIT)
    int8_path = write_graph(tmp_path / "int8.onnx", "(uint8[2,2] x) => (int32[2,2] y) { y = MatMulInteger(x, x) }")
    benchmark = run_command("bench", path, int8_path, "--provider", "webgpu", "--threads", 1, "--seconds", 0.01)
    (webgpu, _), (note,) = benchmark["timings"], benchmark["notes"]
    assert "1 int8 nodes of int8.onnx run on the CPU" in note
    assert webgpu["nodes"]["webgpu"] > webgpu["nodes"]["cpu"] == 1  # It has no Det.
    np.savez(tmp_path / "data.npz", **{name: x[:20] for name, x in np.load(compressed[0] / "data.npz").items()})
    accuracy = run_command("eval", compressed[3].path, "--data", tmp_path / "data.npz", "--provider", "webgpu")
    assert accuracy["outputs"]["output"]["top1"]["value"] >= 85


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "TensorrtExecutionProvider"])
def test_gpu_file_runs_wholly_on_the_gpu(compressed, tmp_path, provider):
    if provider not in onnxruntime.get_available_providers():
        pytest.skip(f"needs a GPU, and onnxruntime-gpu's {provider}")
    _, model, x, _ = compressed
    path = onnxpress.compress(model, tmp_path / "m.onnx", data=x, target="gpu").path
    (timing,) = onnxpress.bench(path, providers=provider, seconds=0.1).timings
    assert "cpu" not in timing.nodes
    assert np.allclose(Session(path, provider)([x.numpy()])[0], Session(path)([x.numpy()])[0], atol=0.05)


def test_release_memory_returns_the_arena(tmp_path):
    graph = """(float[N,1] x) => (float y)
        { t = Transpose(x) square = Add(x, t) y = ReduceSum <keepdims = 0> (square) }"""
    session = Session(write_graph(tmp_path / "m.onnx", graph))
    session([np.ones((6000, 1), np.float32)])
    before = psutil.Process().memory_info().rss
    session.release_memory()
    assert before - psutil.Process().memory_info().rss > 10**8
    assert session([np.ones((2, 1), np.float32)]) == [8]
