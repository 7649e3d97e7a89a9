"""SmoothQuant (Xiao et al., 2023): rescales the outlier channels that a transformer's linear layers read.

A few channels are tens of times larger than the rest. Each is scaled down and its weights up, so that one 8-bit range
suits all. Ranges stay static, so a row's output depends on neither its batch nor its padding.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph, Values
from onnxpress.runtime.data.dataset import Dataset

_TARGET_QUANTILE = 0.9  # Outlier channels are scaled down to this quantile of the channel peaks.
_MIN_RANGE_REDUCTION = 1.7  # A smaller reduction does not pay for the extra multiplication.
_MAX_WEIGHT_GROWTH = 2.0  # A weight may grow to this multiple of the largest in its row.


def apply_smoothquant(graph: ModelGraph, layers: Sequence[Layer], dataset: Dataset) -> ModelGraph | None:
    """Smooth the inputs of those `layers` that are linear and read several positions per sample."""
    consumers = defaultdict(list)
    for layer in layers:
        if layer.kind == "linear" and len(graph.shapes[layer.input_node]) > 2:
            consumers[layer.input_node].append(layer)
    peaks: dict[fx.Node, Tensor] = {}

    def record_peaks(node: fx.Node, values: Values) -> None:
        if node in consumers:
            peak = values[node].abs().flatten(0, -2).amax(0)
            peaks[node] = peak.maximum(peaks.get(node, peak))

    with torch.no_grad():
        for inputs in iterate_inputs(dataset, graph) if consumers else ():
            graph(*inputs, hook=record_peaks)

    gains = {}
    for source, peak in peaks.items():
        magnitudes = torch.cat([graph.tensors[layer.name] for layer in consumers[source]]).abs()
        max_gain = _MAX_WEIGHT_GROWTH / (magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)).quantile(
            0.99, dim=0
        )
        target_peak = (peak / max_gain.clamp(min=1)).max().maximum(peak.quantile(_TARGET_QUANTILE))
        if peak.max() > _MIN_RANGE_REDUCTION * target_peak > 0:
            gains[source] = (peak / target_peak).clamp(min=1)
    if not gains:
        return None

    edited, tensors = graph.clone()
    for source, gain in gains.items():
        calls = [edited.nodes_by_name[layer.node.name] for layer in consumers[source]]
        tensors[name := f"{consumers[source][0].name}_evening"] = 1 / gain
        with edited.fx_graph.inserting_before(calls[0]):
            operands = edited.nodes_by_name[source.name], edited.fx_graph.get_attr(name)
            scaled_input = edited.fx_graph.call_function(torch.ops.aten.mul.Tensor, operands)
        for call, layer in zip(calls, consumers[source], strict=True):
            call.replace_input_with(operands[0], scaled_input)
            tensors[layer.name] = tensors[layer.name] * gain
    return edited.eliminate_dead_code()
