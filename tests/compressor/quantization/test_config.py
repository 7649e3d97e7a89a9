from dataclasses import replace

from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.presets import DEFAULT_PRESET, DETECTION_PRESET, TEXT_PRESET
from onnxpress.compressor.quantization.config import (
    CodebookOptions,
    LayerConfig,
    QuantizationOptions,
    resolve_layer_config,
)

LINEAR = Layer("weight", "linear", (64, 64), 1, None, (None,))


def resolve(layer=LINEAR, preset=DEFAULT_PRESET, has_data=True, **options):
    return resolve_layer_config(layer, QuantizationOptions(**options), preset, has_data)


def test_auto_tries_a_transform_only_on_a_large_dense_convolution_with_data():
    conv = replace(LINEAR, kind="conv", shape=(64, 64, 3, 3))
    assert resolve(conv) == LayerConfig(allows_transform=True)
    others = [resolve(), resolve(conv, has_data=False), resolve(conv, method="grid")]
    others += [resolve(replace(conv, is_pruned=True)), resolve(replace(conv, shape=(64, 3, 7, 7)))]
    assert not any(config.allows_transform for config in others)


def test_requested_method_overrides_the_text_preset():
    assert resolve(preset=TEXT_PRESET).is_two_sided
    config = resolve(preset=TEXT_PRESET, method="palette")
    assert (config.codebook.block, config.is_two_sided) == (1, False)


def test_small_layer_is_skipped_unless_the_rate_and_block_are_fixed():
    small = replace(LINEAR, shape=(4, 4))
    assert resolve(small).skip_reason == "too small to gain"
    assert not resolve(small, method="pq", codebook=CodebookOptions(block=4, is_fixed_rate=True)).skip_reason


def test_int8_needs_calibration_data():
    assert [resolve().allows_int8, resolve(has_data=False).allows_int8] == [True, False]


def test_detector_reconstructs_its_convolutions_only():
    assert not resolve(preset=DETECTION_PRESET).reconstructs_weights
    assert resolve(replace(LINEAR, kind="conv"), DETECTION_PRESET).reconstructs_weights
