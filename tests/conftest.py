import copy
import functools
import gc
import os
from unittest import mock

import numpy as np
import platformdirs
import pytest
import torch
from hypothesis import settings
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

import onnxpress
from onnxpress.compressor.graph.layers import count_macs
from onnxpress.runtime.benchmark.memory import LoadCost
from tests.fixtures.applications import compress_colour_classifier
from tests.fixtures.models import build_conv_net, make_smooth_images

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cached_onnx_registry():
    """The exporter parses all its operators' source on every call, which would take a third of the tests' time."""
    build_registry = functools.cache(ONNXRegistry.from_torchlib)

    def copy_registry(*arguments, **options):
        """An export registers its custom translations in the registry that it gets."""
        registry = copy.copy(build_registry(*arguments, **options))
        registry.functions = {target: list(functions) for target, functions in registry.functions.items()}
        return registry

    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(copy_registry)):
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_operator_lookup():
    """Every trace would import all of torch's operators again, once for each namespace."""
    with mock.patch.object(
        export_utils, "_materialize_cpp_cia_ops", functools.cache(export_utils._materialize_cpp_cia_ops)
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def infrequent_garbage_collection():
    """torch and transformers create millions of objects, which each full collection would visit."""
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_user_state(tmp_path_factory):
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def disabled_result_cache(tmp_path_factory):
    """Tests patch constants that the cache's keys do not cover. A directory that others can read is never used."""
    directory = tmp_path_factory.mktemp("cache")
    (directory / "onnxpress").mkdir()
    (directory / "onnxpress").chmod(0o755)
    hub_directory = os.environ.get("HF_HOME", str(platformdirs.user_cache_path("huggingface")))
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(directory), HF_HOME=hub_directory):
        yield


@pytest.fixture(autouse=True)
def seeded_and_fast(monkeypatch, request):
    torch.manual_seed(0)
    monkeypatch.setattr("onnxpress.pipeline.candidate_evaluator._TIMING_SECONDS", 0.01)
    if "measures_load_cost" not in request.fixturenames:  # It starts two processes for every file.
        for name in ("pipeline.candidate_evaluator.measure_load_cost", "generative.evaluator.measure_generation_cost"):
            monkeypatch.setattr(f"onnxpress.{name}", lambda *_: LoadCost(1.0, 1, 1))


@pytest.fixture
def measures_load_cost():
    """Keeps the real measurement of load time and memory."""


@pytest.fixture
def single_size_trial(monkeypatch):
    """Accept the first file within a size, as for a large model. A small one would be built up to four times."""
    monkeypatch.setattr("onnxpress.pipeline.size_search._MAX_RETRIED_WEIGHTS", 0)


@pytest.fixture
def mac_based_speedup(monkeypatch):
    """Replace timing by the ratio of MACs, which is deterministic."""

    def measure_speedup(evaluator, candidate):
        return count_macs(evaluator.original.graph) / count_macs(candidate.graph)

    monkeypatch.setattr("onnxpress.pipeline.candidate_evaluator.CandidateEvaluator.measure_speedup", measure_speedup)


@pytest.fixture(scope="session")
def compressed(tmp_path_factory):
    """A residual network in 30 KB on int8 kernels, its lossless export, and data labelled by the network itself."""
    directory = tmp_path_factory.mktemp("compressed")
    torch.manual_seed(0)
    model, x = build_conv_net(), make_smooth_images(400)
    with torch.no_grad():
        np.savez(directory / "data.npz", x=x, y=model(x).argmax(1))
    options = {"data": directory / "data.npz"}
    result = onnxpress.compress(model, directory / "small.onnx", size="30KB", activations="int8", **options)
    onnxpress.export(model, directory / "exact.onnx", **options)
    return directory, model, x, result


@pytest.fixture(scope="session")
def embedded_classifier(tmp_path_factory):
    return compress_colour_classifier(tmp_path_factory.mktemp("colours"), "embedded.onnx", embed_preprocessing=True)
