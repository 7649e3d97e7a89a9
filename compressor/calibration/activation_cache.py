"""Layer-sequential execution of calibration batches, in bounded memory."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from onnxpress.compressor.data.batching import split_batches
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, Values, count_length
from onnxpress.runtime.data.dataset import Dataset

_MAX_CACHED_BYTES = 1.5e9  # Keeps the peak memory of compressing ResNet-50 under 6 GB.


class ActivationCache:
    """The activations of the same batches at the same node, in one or more graphs that share node names.

    Early layers have large activations but many positions per sample, so few samples suffice. Only as many batches are
    cached as fit in memory; the others are run from the inputs once the activations are smaller.
    """

    def __init__(self, graph: ModelGraph, dataset: Dataset, graph_count: int) -> None:
        self._dataset = dataset
        self._batches = split_batches(dataset, graph)
        self._values: list[list[Values]] = []
        self._positions = [0] * graph_count
        self._node_indices = {node: i for i, node in enumerate(graph.nodes)}
        live_elements = itertools.accumulate(
            (graph.count_elements(n) - sum(map(graph.count_elements, graph.last_uses[n])) for n in graph.nodes),
            initial=sum(map(graph.count_elements, graph.inputs)),
        )
        # The last layer's output, such as a vocabulary's logits, is never cached, and nothing after it is run.
        layer_nodes = [layer.node for layer in find_layers(graph)[0] if layer.has_input_hessian]
        self._last_node = (layer_nodes or graph.nodes)[-1]
        # Capacity follows the largest requirement still ahead, so that no batch is ever evicted.
        required = [
            graph_count * element_count + graph.count_elements(node) * (node is not self._last_node)
            for element_count, node in zip(
                live_elements, graph.nodes[: self._node_indices[self._last_node] + 1], strict=False
            )
        ]
        peak_ahead = list(itertools.accumulate(reversed(required), max))[::-1]
        batch_size: float = len(self._batches[0])
        if dataset.lengths is not None:  # The mean, in samples of the example's length.
            batch_size = dataset.lengths.sum() / count_length(graph.example_inputs) / len(self._batches)
        batch_bytes = 4 * batch_size
        self._capacities = [
            max(1, int(_MAX_CACHED_BYTES / (batch_bytes * max(element_count, 1.0)))) for element_count in peak_ahead
        ]

    def count_batches(self, node: fx.Node) -> int:
        """The number of batches that `advance_to(node)` yields."""
        return min(len(self._batches), self._capacities[self._node_indices[node]])

    def advance_to(self, node: fx.Node, *graphs: ModelGraph) -> Iterator[Sequence[Values]]:
        """Run up to `node`, which must not precede the last one, and yield each batch's values in each graph.

        The first graph is the float reference, and also evaluates `node` itself.
        """
        stops = [graph.nodes.index(graph.nodes_by_name[node.name]) for graph in graphs]
        for index in range(self.count_batches(node)):
            starts = self._positions
            if index == len(self._values):
                inputs = self._dataset.read(self._batches[index]).inputs
                starts = [0] * len(graphs)
                self._values.append([graph.bind_inputs(inputs) for graph in graphs])
            with torch.no_grad():
                for graph, values, start, stop in zip(graphs, self._values[index], starts, stops, strict=True):
                    graph.run_nodes(values, graph.nodes[start:stop])
                self._values[index][0][node] = graphs[0].evaluate_node(node, self._values[index][0])
            yield self._values[index]
            if node is self._last_node:
                del self._values[index][0][node]
        self._positions = stops
