"""onnxruntime's own int8 quantization of a float32 file: what a user would otherwise ship."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from onnxpress.compressor.graph.tracing import silence_torch
from onnxpress.runtime.data.calls import convert_to_calls
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.inference.session import Session

_CALIBRATION_COUNT = 128
_MIN_PER_CHANNEL_OPSET = 13
_LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Relu", "MaxPool")
_DYNAMIC_OPERATORS = ("MatMul", "Attention", "Gather", "EmbedLayerNormalization", "LSTM")  # Conv would be slower.


def list_int8_recipes(source: Path, calibration: Dataset | None) -> dict[str, Callable[[Path], None]]:
    """By label, the functions that write each form of int8. They raise any type on a model that they fail on."""
    recipes: dict[str, Callable[[Path], None]] = {"dynamic int8": lambda path: quantize_dynamic(source, path)}
    if calibration:
        recipes["static int8"] = lambda path: quantize_static(source, path, calibration)
        recipes["static int8, layers only"] = lambda path: quantize_static(source, path, calibration, _LAYER_OPERATORS)
    return recipes


def quantize_dynamic(source: Path, path: Path) -> None:
    with silence_torch():
        quantization.quantize_dynamic(_preprocess(source, path), path, list(_DYNAMIC_OPERATORS), **_make_options())


def quantize_static(source: Path, path: Path, calibration: Dataset, operators: Sequence[str] | None = None) -> None:
    """Per channel and with uint8 activations, which is the fastest form on x86. By default, of every operator."""
    session = Session(source)
    count = min(_CALIBRATION_COUNT, calibration.sample_count)
    calls = convert_to_calls(calibration.select(np.linspace(0, calibration.sample_count - 1, count).astype(int)))
    repeat_count = 1 if calibration.is_per_call else session.fixed_batch_size or 1

    def read_call(index: int) -> dict[str, np.ndarray]:
        arrays = (
            x[0, ...] if repeat_count == 1 else x[0].repeat(repeat_count, 0)
            for x in calls.read(np.array([index])).inputs
        )
        return {spec.name: np.asarray(x, spec.dtype) for spec, x in zip(session.inputs, arrays, strict=True)}

    feeds = map(read_call, range(count))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": operators and list(operators)}
    with silence_torch():
        quantization.quantize_static(_preprocess(source, path), path, Reader(), **options, **_make_options())


def _preprocess(source: Path, path: Path) -> onnx.ModelProto:
    model = onnx.load(source)
    if next(x.version for x in model.opset_import if not x.domain) < _MIN_PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _MIN_PER_CHANNEL_OPSET)
    onnx.save(model, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantizer transposes weights, and then fails on their old shapes.
    return model


def _make_options() -> dict[str, Any]:
    extra_options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    return {"per_channel": True, "reduce_range": _saturates_8_bit_weights(), "extra_options": extra_options}


def _saturates_8_bit_weights() -> bool:
    """Whether this CPU, like x86 without VNNI, needs weights of 7 bits."""
    text = """<ir_version: 10, opset_import: ["": 21]>
        product (uint8[8, 4] x, int8[4, 1] weight) => (int32[8, 1] y) { y = MatMulInteger(x, weight) }"""
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    (y,) = session.run(None, {"x": np.full((8, 4), 255, np.uint8), "weight": np.full((4, 1), 127, np.int8)})
    return bool((y != 4 * 255 * 127).any())
