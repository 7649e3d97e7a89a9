"""Temperature scaling of a quantized classifier, whose scores shrink on samples that calibration has not seen."""

from dataclasses import replace

import torch
from torch import fx

from onnxpress.compressor.calibration.proxy_losses import DistillationLoss
from onnxpress.compressor.data.batching import split_batches
from onnxpress.compressor.graph.layers import find_layers, find_output_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, Values
from onnxpress.compressor.quantization.encodings import (
    CompressedWeight,
    CompressedWeights,
    FloatEncoding,
    dequantize_weights,
)
from onnxpress.runtime.data.dataset import Dataset

_GAINS = [1.04**power for power in range(-3, 13)]
_MIN_Z_SCORE = 2.0  # Of the paired improvement. A smaller one may be chance.
_MIN_BATCH_COUNT, _BATCH_COUNT = 4, 16  # Each batch gives one observation of the improvement.


@torch.no_grad()
def fit_output_gain(
    teacher: ModelGraph, graph: ModelGraph, tensors: CompressedWeights, held_out: Dataset, loss: DistillationLoss
) -> CompressedWeights:
    """`tensors`, with the quantized output layers multiplied by the gain that has the least `loss` on `held_out`.

    Scores are scaled around their mean, which is far from zero after training with a sigmoid loss.
    """
    layers = [
        layer
        for layer in find_output_layers(graph, find_layers(graph)[0])
        if layer.has_input_hessian and layer.name in tensors and tensors[layer.name].scales
    ]
    index_batches = split_batches(held_out, graph, max(held_out.sample_count // _BATCH_COUNT, 4))
    if not layers or len(index_batches) < _MIN_BATCH_COUNT:
        return tensors
    names = [name for layer in layers for name in (layer.name, layer.bias) if name in tensors]
    graph = graph.with_tensors(dequantize_weights(tensors))
    start = min(graph.nodes.index(layer.node) for layer in layers)
    centers: dict[str, float] = {}

    def record_center(node: fx.Node, values: Values) -> None:
        centers.update(
            {layer.bias: float(values[node].mean()) for layer in layers if layer.node is node and layer.bias}
        )

    graph(*held_out.read(index_batches[0]).inputs, hook=record_center)
    batches = []
    for indices in index_batches:
        inputs = held_out.read(indices).inputs
        targets, prefix = teacher(*inputs), graph.bind_inputs(inputs)
        graph.run_nodes(prefix, graph.nodes[:start])
        losses = []
        for gain in _GAINS:
            scaled = {name: gain * graph.tensors[name] + (1 - gain) * centers.get(name, 0.0) for name in names}
            values = prefix | graph.bind_tensors(scaled)
            graph.run_nodes(values, graph.nodes[start:])
            losses.append(float(loss([graph.get_value(node, values) for node in graph.outputs], targets)))
        batches.append(losses)
    changes = torch.tensor(batches) - torch.tensor(batches)[:, _GAINS.index(1.0), None]
    upper_bounds = changes.mean(0) + _MIN_Z_SCORE * changes.std(0) / len(batches) ** 0.5
    gain = _GAINS[int(changes.mean(0).argmin())] if upper_bounds.min() < 0 else 1.0
    return tensors | {name: _scale_around(tensors[name], gain, centers.get(name, 0.0)) for name in names}


def _scale_around(weight: CompressedWeight, gain: float, center: float) -> CompressedWeight:
    if weight.scales:
        return replace(weight, scales=weight.scales.multiply(gain))
    return replace(weight, encoding=FloatEncoding(gain * weight.encoding.decode() + (1 - gain) * center))
