import json
from pathlib import Path

import onnx
import pytest
import torch
from onnxruntime.transformers import float16
from torch import nn

import onnxpress
from onnxpress.exporters.targets.float16 import _FLOAT32_ONLY
from onnxpress.exporters.targets.target import TARGETS
from tests.fixtures.models import (
    FunctionModel,
    build_conv_net,
    build_mlp,
    compute_relative_error,
    make_smooth_images,
    run_file,
)

CUDA_KERNELS = json.loads((Path(__file__).parents[2] / "fixtures/cuda_kernels.json").read_text())


def test_gpu_target_allows_only_operators_in_the_cuda_kernel_registry():
    assert TARGETS["gpu"].opset == CUDA_KERNELS["opset"]
    assert all(types <= {*CUDA_KERNELS["types"][name].split()} for name, types in TARGETS["gpu"].operators.items())


def test_operators_without_a_float16_kernel_stay_in_float32():
    types = {operator: CUDA_KERNELS["types"][operator].split() for operator in TARGETS["gpu"].operators}
    float32_only = {operator for operator in types if "float" in types[operator] and "float16" not in types[operator]}
    assert "GridSample" in float32_only
    assert float32_only <= {*float16.DEFAULT_OP_BLOCK_LIST, *_FLOAT32_ONLY}


def build_attention():
    return nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)).eval()


def build_mobile():
    layers = [nn.Conv2d(3, 16, 3), nn.Hardswish(), nn.Upsample(scale_factor=2), nn.ZeroPad2d(1), nn.Mish()]
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 3)).eval()


@pytest.mark.parametrize("build_model", [build_conv_net, build_mobile, build_attention])
def test_gpu_file_computes_in_float16_with_cuda_operators(tmp_path, build_model):
    model, x = build_model(), torch.randn(200, 6, 32) if build_model is build_attention else make_smooth_images(200)
    path = onnxpress.compress(model, tmp_path / "m.onnx", data=x, target="gpu").path
    (y,) = run_file(path, x)
    assert y.dtype == "float32" and compute_relative_error(y, model(x)) < 0.05

    graph = onnx.shape_inference.infer_shapes(onnx.load(onnxpress.unpack(path, tmp_path / "plain.onnx").path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.value_info, *graph.output]}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        dtype = onnx.TensorProto.DataType.Name(types[node.input[node.op_type == "Where"]]).lower()
        assert dtype in CUDA_KERNELS["types"].get(node.op_type, "").split(), node.op_type
    product_dtypes = [types[node.output[0]] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    assert set(product_dtypes) == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda m, x: m.net(x).atan(), {}, "no kernel for the model's Atan"),
        (lambda m, x: m.net(x).long().argmax(1), {}, "no kernel for the model's ArgMax of int64"),
        (lambda m, x: m.net((1e5 * x).relu() / 1e5), {}, "in float16, the model's output overflows"),
        (lambda m, x: m.net(x), {"activations": "int8"}, "does not go with --target gpu"),
    ],
)
def test_gpu_target_rejects_unsupported_models(tmp_path, function, options, cause):
    with pytest.raises((ValueError, onnxpress.CheckFailed), match=cause):
        onnxpress.compress(
            FunctionModel(function, net=build_mlp()),
            tmp_path / "m.onnx",
            data=torch.randn(64, 32),
            target="gpu",
            **options,
        )
    assert not (tmp_path / "m.onnx").exists()
