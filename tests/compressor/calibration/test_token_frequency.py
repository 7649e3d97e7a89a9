import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.token_frequency import estimate_token_weights
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.layers import find_layers
from tests.fixtures.models import trace_graph


def test_token_weights_favour_unseen_tokens_near_rare_ones():
    x = torch.cat([torch.zeros(400, dtype=torch.long), torch.arange(2, 802, 2)]).view(-1, 8)
    graph = trace_graph(nn.Embedding(20_000, 64), x)
    weights = estimate_token_weights(graph, find_layers(graph)[0][0], make_tensor_dataset([x]))
    assert float(weights.sum()) == pytest.approx(1)
    assert weights[0] > 10 * weights[401] > 40 * weights[5000] > 0
