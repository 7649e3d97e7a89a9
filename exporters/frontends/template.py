"""What a frontend produces: an ONNX model without its layers' weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from torch import fx

from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph


@dataclass(frozen=True)
class ModelTemplate:
    """An ONNX model without the weights of `layers`. Exporting it is slow; filling it in is fast.

    Attributes:
        model: Each weight and bias is an extra graph input, after the real inputs, named after its parameter.
        value_names: For selected nodes of `graph`, the name of the same value in `model`.
    """

    graph: ModelGraph
    layers: Sequence[Layer]
    model: ir.Model
    value_names: dict[fx.Node, str]
