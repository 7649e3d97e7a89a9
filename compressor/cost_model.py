"""The static latency model behind int8 partitioning and structured pruning. It reads no clock, so results repeat."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from onnxpress.compressor.graph.layers import Layer
    from onnxpress.compressor.graph.model_graph import ModelGraph


class LayerCost(NamedTuple):
    """A layer's latency by what it scales with: rows times columns, rows alone, and nothing."""

    compute: float
    output: float
    call: float


@dataclass(frozen=True)
class CostModel:
    """Latency at batch size 1, in units of one multiply-accumulate (MAC) of a wide layer.

    Attributes:
        per_call: The fixed cost of running one kernel.
        per_weight: Reading one int8 weight.
        per_element: Writing one activation element, or converting its dtype.
        per_transposed_element: Converting both the dtype and the memory layout of one feature map element.
        int8_saving_per_weight: What int8 saves on reading one weight, for which a linear layer waits.
        min_int8_channels: A narrower convolution is no faster in int8.
        min_int8_saving: A smaller saving in the whole graph, of some microseconds, is not worth a clipped input.
    """

    per_call: float
    per_weight: float
    per_element: float
    per_transposed_element: float
    int8_saving_per_weight: float
    min_int8_channels: int
    min_int8_saving: float

    def estimate_layer_cost(self, graph: ModelGraph, layer: Layer) -> LayerCost:
        compute = layer.count_macs(graph) + self.per_weight * layer.weight_count
        return LayerCost(compute, self.per_element * graph.count_elements(layer.node), self.per_call)

    def estimate_int8_saving(self, graph: ModelGraph, layer: Layer) -> float:
        """What an int8 kernel saves over float32, less the extra call that it needs."""
        saving = layer.count_macs(graph)
        if layer.kind == "linear":
            saving = max(saving, self.int8_saving_per_weight * layer.weight_count)
        elif min(layer.shape[1], layer.shape[0] // layer.groups) < self.min_int8_channels:
            saving = 0.0
        return saving - self.per_call

    def estimate_conversion_cost(self, element_count: float, rank: int) -> float:
        """The cost of quantizing or dequantizing an activation. Feature maps also change their layout."""
        return element_count * (self.per_transposed_element if rank > 3 else self.per_element)


ONNXRUNTIME_CPU_COSTS = CostModel(
    per_call=2e5,
    per_weight=8,
    per_element=30,
    per_transposed_element=150,
    int8_saving_per_weight=16,
    min_int8_channels=16,
    min_int8_saving=1e6,
)
