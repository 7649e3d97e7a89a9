import copy

import torch
from torch import nn

from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.passes.stages import COMPRESSION_PASSES, EXPORT_PASSES, PassResult, list_calibrated_passes
from onnxpress.compressor.presets import TEXT_PRESET
from tests.fixtures.models import compute_relative_error, trace_graph


def test_pass_result_chains_passes_and_remembers_any_modification():
    def append_b(graph):
        return graph + "b"

    def do_nothing(graph):
        return None

    assert PassResult("a").run([do_nothing]) == ("a", False)
    assert PassResult("a").run([append_b, do_nothing]).run([do_nothing]) == ("ab", True)
    assert PassResult("a").run([append_b, append_b]).graph == "abb"


def test_passes_do_not_mutate_their_argument():
    model = nn.Sequential(nn.Embedding(400, 64), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))
    model[0].weight.data += 3 * torch.randn(64)
    model[3].weight.data[:, :4] = 0
    x = torch.randint(400, (16, 5))
    graph = trace_graph(model, x)
    code, tensors = str(graph.fx_graph), copy.deepcopy(graph.tensors)
    calibrated = list_calibrated_passes(make_tensor_dataset([x]), TEXT_PRESET, lambda graph: find_layers(graph)[0])
    result = PassResult(graph).run([*EXPORT_PASSES, *COMPRESSION_PASSES, *calibrated])
    assert result.graph.tensors["1.weight"].shape == (28, 64)
    assert compute_relative_error(result.graph(x)[0], model(x)) < 1e-5
    assert str(graph.fx_graph) == code
    torch.testing.assert_close(graph.tensors, tensors, rtol=0, atol=0)
