import torch

from onnxpress.compressor.calibration.activation_cache import ActivationCache
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.layers import find_layers
from tests.fixtures.models import build_conv_net, make_smooth_images, trace_graph


def test_cache_adds_batches_as_activations_shrink_and_matches_a_plain_run(monkeypatch):
    monkeypatch.setattr("onnxpress.compressor.data.batching._MAX_BATCH_ELEMENTS", 4 * 32 * 16 * 16)
    monkeypatch.setattr("onnxpress.compressor.calibration.activation_cache._MAX_CACHED_BYTES", 300_000)
    model, x = build_conv_net(), make_smooth_images(40)
    graph = trace_graph(model, x)
    layers, _ = find_layers(graph)
    cache = ActivationCache(graph, make_tensor_dataset([x]), graph_count=1)
    cached_outputs = [
        torch.cat([values[layer.node] for (values,) in cache.advance_to(layer.node, graph)]) for layer in layers
    ]
    counts = [len(outputs) for outputs in cached_outputs]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (4, 40)
    torch.testing.assert_close(cached_outputs[-1], model(x), atol=1e-4, rtol=1e-4)
