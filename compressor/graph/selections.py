"""Finds the values whose positions follow from a discrete choice, such as a top-k or a predicted duration."""

import torch
from torch import Tensor, fx

from onnxpress.compressor.graph.layers import LAYER_KINDS
from onnxpress.compressor.graph.model_graph import ModelGraph, Values
from onnxpress.compressor.graph.operators import merge_tokens

_ELEMENTWISE_NAMES = ("Where", "Cast", "Not", "And", "Or", "to", "_to_copy")  # Those without ATen's pointwise tag.


@torch.no_grad()
def find_selection_dependents(graph: ModelGraph) -> set[fx.Node]:
    """The nodes after an index or a size that a layer's output determines.

    An error in that layer can reorder or resize them, so they cannot be compared by position between two graphs.
    """
    approximate, discrete, dependents = set[fx.Node](), set[fx.Node](), set[fx.Node]()

    def classify(node: fx.Node, values: Values) -> None:
        operands, name = node.all_input_nodes, getattr(node.target, "__name__", "").partition(".")[0]
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or name in _ELEMENTWISE_NAMES
        selects = node.target is merge_tokens or (discrete.intersection(operands) and not is_elementwise)
        if selects or dependents.intersection(operands):
            dependents.add(node)
        reads_size = getattr(node.target, "overloadpacket", None) is torch.ops.aten.sym_size or name.endswith("_like")
        if node.target in LAYER_KINDS or (approximate.intersection(operands) and not reads_size):
            approximate.add(node)
            if isinstance(values[node], Tensor) and not values[node].is_floating_point():
                discrete.add(node)

    graph(*graph.example_inputs, hook=classify)
    return dependents
