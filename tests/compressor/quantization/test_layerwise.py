import pytest
import torch
from torch import nn

from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.presets import DEFAULT_PRESET, TEXT_PRESET
from onnxpress.compressor.quantization.bit_allocation import MAX_DISTORTION, MIN_DISTORTION, BitAllocation
from onnxpress.compressor.quantization.config import LayerConfig
from onnxpress.compressor.quantization.encodings import dequantize_weights
from onnxpress.compressor.quantization.layerwise import quantize_layers
from onnxpress.compressor.quantization.sensitivity import analyze_sensitivity
from onnxpress.compressor.quantization.uniform import UniformQuantizer
from tests.fixtures.models import (
    analyze_squared_error,
    compute_relative_error,
    make_calibration,
    probe_squared_error,
    trace_graph,
)


def make_table():
    return nn.Embedding.from_pretrained(torch.randn(400, 64))


def quantize_first_layer_at_low_rate(model, x, names, reconstructs_weights=True):
    """Quantize layer 0 at the largest distortion and the other `names` at the smallest."""
    graph = trace_graph(model, x)
    allocation = BitAllocation(analyze_squared_error(graph, x).rate_distortion, dict.fromkeys(names, 127))
    quantizers = dict.fromkeys(names, UniformQuantizer(reconstructs_weights))

    def choose_distortion(name, quantize):
        return quantize(MAX_DISTORTION if name == "0.weight" else MIN_DISTORTION)

    return dequantize_weights(quantize_layers(graph, allocation, quantizers, choose_distortion, make_calibration(x)))


def test_embedding_errors_move_to_insensitive_directions():
    model, x = nn.Sequential(make_table(), nn.Linear(64, 2, bias=False)), torch.randint(400, (200, 5))
    head = model[1].weight.detach()
    errors = quantize_first_layer_at_low_rate(model, x, ["0.weight"])["0.weight"] - model[0].weight
    assert (errors @ head.T).square().mean() < 0.3 * errors.square().mean() * head.square().sum(1).mean()


@pytest.mark.parametrize("preset", [TEXT_PRESET, DEFAULT_PRESET], ids=["text", "default"])
def test_only_the_text_preset_leaves_weights_unadapted_to_embedding_errors(preset):
    model, x = nn.Sequential(make_table(), nn.Linear(64, 64)), torch.randint(20, (400, 5))
    tensors = quantize_first_layer_at_low_rate(model, x, ["0.weight", "1.weight"], not preset.unreconstructed_kinds)
    assert compute_relative_error(tensors["0.weight"], model[0].weight) > 0.3
    change = compute_relative_error(tensors["1.weight"], model[1].weight)
    assert change < 0.02 if preset is TEXT_PRESET else change > 0.1


def test_regression_on_fewer_samples_than_columns_takes_half_its_step():
    model, x = nn.Sequential(make_table(), nn.Linear(64, 64)), torch.randint(20, (400, 5))
    changes = [
        quantize_first_layer_at_low_rate(model, x.view(count, -1), ["0.weight", "1.weight"])["1.weight"]
        - model[1].weight
        for count in (400, 40)
    ]
    assert (changes[1].norm() / changes[0].norm()).item() == pytest.approx(0.5, abs=0.1)


def test_stored_hessians_still_let_biases_correct_earlier_layers():
    model, x = nn.Sequential(make_table(), nn.Linear(64, 64)), torch.randint(3, (400, 5))
    graph, calibration = trace_graph(model, x), make_calibration(x)
    configs = dict.fromkeys(find_layers(graph)[0], LayerConfig())
    analysis = analyze_sensitivity(graph, configs, {}, calibration, probe_squared_error, lambda _: 0.0, False, True)
    names = ["0.weight", "1.weight"]
    tensors = quantize_layers(
        graph,
        BitAllocation(analysis.rate_distortion, dict.fromkeys(names, 127)),
        dict.fromkeys(names, UniformQuantizer(False)),
        lambda name, quantize: quantize(MAX_DISTORTION if name == "0.weight" else MIN_DISTORTION),
        calibration,
        stored=analysis.reconstructions,
    )
    errors = (graph.with_tensors(dequantize_weights(tensors))(x)[0] - model(x)).flatten(0, 1)
    assert errors.mean(0).square().mean() < 0.01 * errors.square().mean()
