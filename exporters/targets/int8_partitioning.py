"""Partitions a graph into int8 and float regions: which layers run on int8 kernels, and where Q/DQ pairs go."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams
from onnxpress.compressor.cost_model import CostModel
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments
from onnxpress.compressor.graph.operators import pad_implicitly

aten = torch.ops.aten
# Their output reuses the quantization parameters of their input.
_RANGE_PRESERVING_OPERATORS = (aten.max_pool2d.default, aten.view.default, pad_implicitly)
_REQUANTIZING_OPERATORS = (aten.add.Tensor, aten.cat.default, aten.adaptive_avg_pool2d.default, aten.avg_pool2d.default)


@dataclass(frozen=True)
class Int8Plan:
    """The `layers` that run on int8 kernels, the activations that are quantized for them, and the predicted `loss`.

    Attributes:
        range_sources: Those activations that have parameters of their own, in execution order.
    """

    layers: frozenset[str] = frozenset()
    activation_params: Mapping[fx.Node, ActivationQuantizationParams] = field(default_factory=dict)
    loss: float = 0.0
    range_sources: Sequence[fx.Node] = ()


class Int8Partitioner:
    """Partitions one graph.

    Args:
        requires_speedup: Leave a region in float if int8 would not make it faster.
    """

    def __init__(
        self, graph: ModelGraph, layers: Sequence[Layer], cost_model: CostModel, requires_speedup: bool
    ) -> None:
        self._graph, self._cost_model, self._requires_speedup = graph, cost_model, requires_speedup
        capable = [layer for layer in layers if _has_int8_kernel(graph, layer)]
        self.layers = self._select_profitable(capable, ())
        self.quantization_points = self._find_quantization_points(self.layers, ())
        """Each value that a plan may quantize, mapped to the value whose parameters it uses."""

    @property
    def range_sources(self) -> list[fx.Node]:
        """The activations whose parameters `make_plan` needs."""
        return list(dict.fromkeys(self.quantization_points.values()))

    def make_plan(
        self,
        activation_params: Mapping[fx.Node, ActivationQuantizationParams],
        quantized_layers: Collection[str],
        max_loss: float,
    ) -> Int8Plan:
        """The plan with the most int8 arithmetic among `quantized_layers` whose predicted loss is within `max_loss`."""
        excluded_values = set(self.quantization_points.values()) - set(activation_params)
        layers = [layer for layer in self.layers if layer.name in quantized_layers]
        while True:
            layers = [
                layer
                for layer in layers
                if not any(_find_range_source(node) in excluded_values for node in _list_quantized_values(layer))
            ]
            layers = self._select_profitable(layers, excluded_values)
            points = self._find_quantization_points(layers, excluded_values)
            sources = list(dict.fromkeys(points.values()))
            if unknown := {source for source in sources if source not in activation_params}:
                excluded_values |= unknown
                continue
            loss = sum(activation_params[source].loss for source in sources)
            if loss <= max_loss:
                chosen = {node: activation_params[source] for node, source in points.items()}
                return Int8Plan(frozenset(layer.name for layer in layers), chosen, loss, sorted(sources))
            savings: dict[fx.Node, float] = defaultdict(lambda: self._cost_model.per_call)
            for layer in layers:
                for node in _list_quantized_values(layer):
                    savings[points[node]] += max(self._cost_model.estimate_int8_saving(self._graph, layer), 0.0)
            excluded_values.add(max(sources, key=lambda source: activation_params[source].loss / savings[source]))

    def _find_quantization_points(
        self, layers: Sequence[Layer], excluded_values: Collection[fx.Node]
    ) -> dict[fx.Node, fx.Node]:
        """The values that `layers` need in uint8, and the outputs of the cheap operators between them."""
        points = {}

        def add_point(node: fx.Node) -> None:
            points[node] = _find_range_source(node)
            if node.target in _RANGE_PRESERVING_OPERATORS:
                add_point(node.all_input_nodes[0])

        for layer in layers:
            for node in _list_quantized_values(layer):
                add_point(node)
        shapes = self._graph.shapes
        for node in self._graph.nodes:
            if node not in shapes or _skip_fused_activation(node) in self._graph.outputs:
                continue
            if node.target in _RANGE_PRESERVING_OPERATORS and node.all_input_nodes[0] in points:
                add_point(node)
            elif node.target in _REQUANTIZING_OPERATORS and _has_int8_form(node, shapes):
                result = _skip_fused_activation(node)
                is_quantized = [operand in points for operand in node.all_input_nodes]
                stays_int8 = all(is_quantized) or (
                    any(is_quantized) and result in points and node.target is aten.add.Tensor
                )
                if stays_int8 and not any(
                    _find_range_source(n) in excluded_values for n in [result, *node.all_input_nodes]
                ):
                    for value in [*node.all_input_nodes, result]:
                        add_point(value)
        return points

    def _select_profitable(self, layers: list[Layer], excluded_values: Collection[fx.Node]) -> list[Layer]:
        """The layers whose connected int8 region saves more than the conversions at its boundary cost."""
        if not self._requires_speedup:
            return layers
        points = self._find_quantization_points(layers, excluded_values)
        layer_nodes = {layer.node: layer for layer in layers}
        connecting_nodes = {
            node
            for node in self._graph.nodes
            if node.target in _RANGE_PRESERVING_OPERATORS + _REQUANTIZING_OPERATORS
            and _skip_fused_activation(node) in points
            and all(n in points for n in node.all_input_nodes if n in self._graph.shapes)
        }
        parent: dict[fx.Node, fx.Node] = {}

        def find_region(node: fx.Node) -> fx.Node:
            while parent.setdefault(node, node) is not node:
                parent[node] = node = parent[parent[node]]
            return node

        produced = set()
        for node in [*layer_nodes, *connecting_nodes]:
            for operand in node.all_input_nodes:
                if operand in points:
                    parent[find_region(operand)] = find_region(node)
            if _skip_fused_activation(node) in points:
                parent[find_region(_skip_fused_activation(node))] = find_region(node)
                produced.add(_skip_fused_activation(node))

        net_savings: dict[fx.Node, float] = defaultdict(float)
        for layer in layers:
            net_savings[find_region(layer.node)] += self._cost_model.estimate_int8_saving(self._graph, layer)
        for node in points:
            consumers = [user for user in node.users if user.target is not aten.sym_size.int]
            conversion_count = (node not in produced) + any(
                user not in layer_nodes and user not in connecting_nodes for user in consumers
            )
            cost = self._cost_model.estimate_conversion_cost(
                self._graph.count_elements(node), len(self._graph.shapes[node])
            )
            net_savings[find_region(node)] -= conversion_count * cost
        if sum(max(saving, 0.0) for saving in net_savings.values()) < self._cost_model.min_int8_saving:
            return []
        return [layer for layer in layers if net_savings[find_region(layer.node)] > 0]


def _has_int8_kernel(graph: ModelGraph, layer: Layer) -> bool:
    if layer.kind not in ("conv", "linear") or not layer.has_input_hessian or layer.input_node not in graph.shapes:
        return False
    return layer.has_sliceable_bias


def _list_quantized_values(layer: Layer) -> list[fx.Node]:
    """An int8 convolution needs a quantized input and output; a linear layer can produce floats."""
    return [layer.input_node, _skip_fused_activation(layer.node)] if layer.kind == "conv" else [layer.input_node]


def _skip_fused_activation(node: fx.Node) -> fx.Node:
    """`node`, or the ReLU or ReLU6 that is its only user: quantizing to a range from zero applies that for free."""
    if len(node.users) == 1:
        user = next(iter(node.users))
        if user.target in (aten.relu.default, aten.relu6.default):
            return user
        if user.target is aten.hardtanh.default and get_arguments(user)["min_val"] == 0:
            return user
    return node


def _find_range_source(node: fx.Node) -> fx.Node:
    return _find_range_source(node.all_input_nodes[0]) if node.target in _RANGE_PRESERVING_OPERATORS else node


def _has_int8_form(node: fx.Node, shapes: Mapping[fx.Node, torch.Size]) -> bool:
    operands = node.all_input_nodes
    if node.target is aten.add.Tensor:
        return len(operands) == 2 and not node.kwargs and all(shapes.get(n) == shapes[node] for n in operands)
    return all(operand in shapes for operand in operands)
