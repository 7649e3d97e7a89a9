"""The trainable form of a compressed graph: its codes are frozen, and its continuous parameters are learned."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from onnxpress.compressor.graph.layers import Layer, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, Values
from onnxpress.compressor.quantization.encodings import (
    CodebookEncoding,
    CompressedWeight,
    CompressedWeights,
    FloatEncoding,
    TunableEncoding,
)

# With a larger fan-in, the same step per weight moves the outputs further, so the step is reduced.
_REFERENCE_FAN_IN = 64
_MIN_GAIN_COLUMNS = 128  # A tuned scale takes two more bits, which a channel with fewer weights does not repay.
# Step sizes: of the logarithm of a layer's gain and of a channel's, and of a quantized layer's bias and table relative
# to their spread.
_LAYER_GAIN_STEP, _CHANNEL_GAIN_STEP, _BIAS_STEP, _TABLE_STEP, _BASIS_STEP = 0.5, 0.5, 0.5, 1.0, 10.0


class _TunableWeight(nn.Module):
    """One tensor as a function of deltas, which start at zero and are in units of their step sizes."""

    def __init__(self, weight: CompressedWeight, step_size: float, has_channel_gains: bool, device: str) -> None:
        super().__init__()
        self._weight, self._step_size = weight, step_size
        self._values = weight.encoding.decode().to(device)
        encoding, scales = weight.encoding, weight.scales
        self.delta = nn.Parameter(
            torch.zeros(encoding.parameters.shape if isinstance(encoding, TunableEncoding) else 0)
        )
        self.layer_gain = nn.Parameter(torch.zeros(()))
        self.channel_gains = nn.Parameter(
            torch.zeros(scales.log_scale_codes.shape if scales else ()), has_channel_gains
        )
        self._has_channel_gains = has_channel_gains

    def forward(self) -> Tensor:
        values, encoding = self._values.float(), self._weight.encoding
        if isinstance(encoding, TunableEncoding):
            values = values + encoding.expand(self._step_size * self.delta)
        return self._weight.expand(values, self._compute_gains())

    @torch.no_grad()
    def encode(self) -> CompressedWeight:
        weight, encoding, unit = self._weight, self._weight.encoding, 1.0
        if isinstance(encoding, TunableEncoding):
            encoding, unit = encoding.with_parameters(encoding.parameters + self._step_size * self.delta.cpu())
        return replace(
            weight, encoding=encoding, scales=weight.scales and weight.scales.multiply(unit * self._compute_gains())
        )

    def _compute_gains(self) -> Tensor:
        channel_gains = _CHANNEL_GAIN_STEP * self.channel_gains if self._has_channel_gains else 0.0
        return (_LAYER_GAIN_STEP * self.layer_gain + channel_gains).exp()


class Student(nn.Module):
    """`graph`, in which `tensors` are trainable. It returns its outputs and the values of `feature_names`.

    Embeddings and gate biases are frozen: the data lacks most tokens, and a gate's bias must stay exact.
    """

    def __init__(self, graph: ModelGraph, tensors: CompressedWeights, feature_names: Sequence[str]) -> None:
        super().__init__()
        self._graph, self._feature_names = graph, feature_names
        tunable = {}
        for layer in (layer for layer in find_layers(graph)[0] if layer.kind != "embedding"):
            for name, step_size in _choose_step_sizes(graph, layer, tensors).items():
                scales = tensors[name].scales
                has_channel_gains = (
                    bool(scales and scales.supports_channel_gains) and layer.column_count >= _MIN_GAIN_COLUMNS
                )
                tunable[name] = _TunableWeight(tensors[name], step_size, has_channel_gains, graph.device)
        self._names, self.weights = list(tunable), nn.ModuleList(tunable.values())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        move = self._graph.move_to_device
        tensors = {name: move(weight()) for name, weight in zip(self._names, self.weights, strict=True)}
        return run_with_features(self._graph, inputs, self._feature_names, tensors)

    def encode(self) -> CompressedWeights:
        """The trainable tensors as a file would store them."""
        return {name: weight.encode() for name, weight in zip(self._names, self.weights, strict=True)}  # type: ignore[operator]


def run_with_features(
    graph: ModelGraph, inputs: Sequence[Tensor], feature_names: Sequence[str], tensors: dict[str, Tensor] | None = None
) -> tuple[Tensor, ...]:
    """The outputs, and then the values of the nodes with `feature_names`."""
    features = {}

    def record_feature(node: fx.Node, values: Values) -> None:
        if node.name in feature_names:
            features[node.name] = values[node]

    return *graph(*inputs, hook=record_feature, tensors=tensors), *(features[name] for name in feature_names)


def encode_float_layers(graph: ModelGraph) -> CompressedWeights:
    """The weights and biases of an unquantized graph. Pruned weights are masked, so that they stay zero."""
    tensors = {}
    for layer in find_layers(graph)[0]:
        weight = graph.tensors[layer.name].cpu()
        mask = layer.compute_mask(weight)
        tensors[layer.name] = CompressedWeight(FloatEncoding(weight if mask is None else weight[mask]), mask=mask)
        if layer.bias:
            tensors[layer.bias] = CompressedWeight(FloatEncoding(graph.tensors[layer.bias].cpu()))
    return tensors


def _choose_step_sizes(graph: ModelGraph, layer: Layer, tensors: CompressedWeights) -> dict[str, float]:
    """For each of the layer's tensors among `tensors`, the step size of its encoding's parameters."""
    if layer.name not in tensors:
        return {}
    encoding, bias_name = tensors[layer.name].encoding, layer.adjustable_bias
    bias = graph.tensors[bias_name] if bias_name in tensors else torch.zeros(1)
    if isinstance(encoding, FloatEncoding):
        weight = graph.tensors[layer.name]
        fan_in_factor = min(_REFERENCE_FAN_IN / weight[0].numel(), 1.0) ** 0.75
        weight_step = fan_in_factor * _compute_rms(weight)
        bias_step = max(weight_step, fan_in_factor * _compute_rms(bias))
    else:
        is_codebook = isinstance(encoding, CodebookEncoding)
        weight_step = _TABLE_STEP * _compute_rms(encoding.decode().float()) if is_codebook else _BASIS_STEP
        bias_step = _BIAS_STEP * _compute_rms(bias - bias.mean())
    return {layer.name: weight_step} | ({bias_name: bias_step} if bias_name and bias_name in tensors else {})


def _compute_rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())
