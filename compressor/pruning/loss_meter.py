"""Measures the loss of many modified copies of one graph, without recomputing what they share with it."""

import numpy as np
import torch
from torch import fx

from onnxpress.compressor.calibration.proxy_losses import DistillationLoss
from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, Values
from onnxpress.runtime.data.dataset import Dataset

_MIN_LOSS, _MAX_LOSS = 1e-12, 1e10  # Losses are divided and compared, so they must be positive and finite.


class LossMeter:
    """Measures modified graphs against `graph`, reusing its activations up to the first node that differs."""

    def __init__(self, graph: ModelGraph, dataset: Dataset, distillation_loss: DistillationLoss) -> None:
        self._graph = graph
        self._distillation_loss = distillation_loss
        self._batches = list(iterate_inputs(dataset, graph))
        with torch.no_grad():
            self._expected = [graph(*inputs) for inputs in self._batches]
        self._values: list[Values] = []
        self._position = len(graph.nodes)

    @torch.no_grad()
    def measure_loss(self, modified: ModelGraph, start: fx.Node | None = None) -> float:
        """The mean distillation loss of `modified`, which differs from node `start` on. Ascending order is fastest."""
        if start is None or start.op != "call_function":
            outputs = (modified(*inputs) for inputs in self._batches)
        else:
            outputs = (_run_from(modified, start, values) for values in self._advance_to(start))
        losses = [float(self._distillation_loss(*pair)) for pair in zip(outputs, self._expected, strict=True)]
        mean = np.average(losses, weights=[len(inputs[0]) for inputs in self._batches])
        return float(np.clip(np.nan_to_num(mean, nan=_MAX_LOSS), _MIN_LOSS, _MAX_LOSS))

    def _advance_to(self, node: fx.Node) -> list[Values]:
        graph = self._graph
        stop = graph.nodes.index(node)
        if stop < self._position:
            self._values = [graph.bind_inputs(inputs) for inputs in self._batches]
            self._position = 0
        for values in self._values:
            graph.run_nodes(values, graph.nodes[self._position : stop])
        self._position = stop
        return self._values


def _run_from(graph: ModelGraph, start: fx.Node, cached_values: Values) -> Inputs:
    nodes = graph.nodes_by_name
    values = {nodes[node.name]: value for node, value in cached_values.items() if node.name in nodes}
    graph.run_nodes(values, graph.nodes[graph.nodes.index(nodes[start.name]) :])
    return tuple(graph.get_value(node, values) for node in graph.outputs)
