"""An existing `.onnx` file as the model."""

from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import onnxpress
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from onnxpress.runtime.inference.session import Session
from tests.fixtures.models import (
    FunctionModel,
    build_mlp,
    compute_relative_error,
    make_smooth_images,
    prune_by_magnitude,
    run_file,
)


def write_model(path, text, opset=13, **shapes):
    """A model from ONNX's text form, with random weights of these `shapes`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}], producer_name: "other"> g {text}')
    generator = np.random.default_rng(0)
    dtype = np.float16 if "float16" in text else np.float32
    for name, shape in shapes.items():
        values = generator.normal(size=shape) / np.sqrt(np.prod(shape) / min(shape[0], shape[-1]) ** (len(shape) > 1))
        values = np.abs(values) + 1 if name.startswith("positive") else values
        model.graph.initializer.append(numpy_helper.from_array(values.astype(dtype), name))
    onnx.helper.set_model_props(model, {"characters": "abc"})
    onnx.save(model, path)
    return path


def describe_interface(path):
    model = onnx.load(path)
    return [*model.graph.input, *model.graph.output], model.producer_name, Session(path).metadata["characters"]


def compare_files(path, reference, *inputs):
    return compute_relative_error(run_file(path, *inputs)[0], run_file(reference, *inputs)[0])


CONV_NET = """(float[N,3,H,W] image) => (float[N,10] scores) {
    a = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (image, stem)
    b = BatchNormalization(a, positive, offset, offset, positive) c = Relu(b)
    same = Identity(kernel) d = Conv <pads = [1, 1, 1, 1]> (c, same) e = Relu(d)
    f = Conv <pads = [1, 1, 1, 1]> (e, last) sum = Add(f, c) pooled = GlobalAveragePool(sum) flat = Flatten(pooled)
    scores = Gemm(flat, head, bias) }"""
CONV_SHAPES = {"stem": (32, 3, 3, 3), "positive": (32,), "offset": (32,), "kernel": (64, 32, 3, 3)}
CONV_SHAPES |= {"last": (32, 64, 3, 3), "head": (32, 10), "bias": (10,)}


def test_conv_net_keeps_its_interface_and_runs_on_int8_kernels(tmp_path):
    source = write_model(tmp_path / "in.onnx", CONV_NET, 11, **CONV_SHAPES)
    result = onnxpress.compress(
        source, tmp_path / "m.onnx", data=make_smooth_images(200), size="45KB", activations="int8"
    )
    assert describe_interface(result.path) == describe_interface(source)
    assert result.original_bytes == source.stat().st_size
    operators = load_optimized_graph(result.path).operators
    assert (operators["QLinearConv"], operators["BatchNormalization"], operators["Mul"]) == (3, 0, 0)
    assert compare_files(result.path, source, make_smooth_images(5, (21, 14))) < 0.05


def test_speedup_prunes_channels(tmp_path, mac_based_speedup):
    source = write_model(tmp_path / "in.onnx", CONV_NET, **CONV_SHAPES)
    result = onnxpress.compress(source, tmp_path / "m.onnx", data=make_smooth_images(40), speedup=1.3, size="45KB")
    assert any("were removed" in note or "were dropped" in note for note in result.notes)


def test_without_data_and_from_external_data_the_file_is_a_quarter(tmp_path):
    source = write_model(
        tmp_path / "in.onnx", "(float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=(256, 256)
    )
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights")
    result = onnxpress.compress(source, tmp_path / "m.onnx")
    assert result.bytes < 0.26 * 4 * 256**2
    assert compare_files(result.path, source, torch.randn(3, 256)) < 0.02
    with pytest.raises(ValueError, match="already quantized: onnxpress compressed it"):
        onnxpress.compress(result.path, tmp_path / "again.onnx")


def test_export_is_lossless_and_stores_zeros_sparsely(tmp_path):
    dense = tmp_path / "dense.onnx"
    torch.onnx.export(prune_by_magnitude(build_mlp(), 0.9).eval(), torch.zeros(1, 32), dense, external_data=False)
    sparse = onnxpress.export(dense, tmp_path / "sparse.onnx")
    assert sparse.bytes < 0.3 * sparse.original_bytes
    assert compare_files(sparse.path, dense, torch.randn(1, 32)) < 1e-6
    assert onnxpress.compress(sparse.path, tmp_path / "m.onnx").bytes <= sparse.bytes + 200


BRANCH = "g () => (float[N,64] {0}) {{ {0} = MatMul(x, {1}) }}"
GRAPHS = {
    "branches": (
        "{ total = ReduceSum <keepdims = 0> (x) flag = Equal(total, total)"
        f" y = If <then_branch = {BRANCH.format('a', 'w')}, else_branch = {BRANCH.format('b', 'v')}> (flag) }}"
    ),
    "loop": """<int64 count = {2}> { y = Loop <body = g (int64 i, bool go, float[N,64] h) => (bool on, float[N,64] next)
        { on = Identity(go) p = MatMul(h, w) next = MatMul(p, v) }> (count, "", x) }""",
    "operator without a gradient": "{ a = MatMul(x, w) b = Softsign(a) y = MatMul(b, v) }",
    "shared and transposed": "{ a = MatMul(x, w) t = Transpose(w) b = MatMul(a, t) y = Gemm <transB = 1> (b, v) }",
    "float16": "{ a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_weights_are_quantized_wherever_they_are(tmp_path, name):
    element = "float16" if name == "float16" else "float"
    text = f"({element}[N,64] x) => ({element}[N,64] y) {GRAPHS[name]}"
    source, x = write_model(tmp_path / "in.onnx", text, w=(64, 64), v=(64, 64)), torch.randn(100, 64)
    result = onnxpress.compress(source, tmp_path / "m.onnx", data=x)
    assert [layer.form for layer in result.layers] == ["grid"] * 2
    assert describe_interface(result.path) == describe_interface(source)
    x = x.half() if name == "float16" else x
    assert compare_files(result.path, source, x) < 0.03


def test_random_operator_stays_random(tmp_path):
    text = "(float[N,64] x) => (float[N,64] y) { noise = RandomNormalLike(x) a = Add(x, noise) y = MatMul(a, w) }"
    source = write_model(tmp_path / "in.onnx", text, w=(64, 64))
    result = onnxpress.compress(source, tmp_path / "m.onnx", data=torch.randn(100, 64))
    session, x = Session(result.path), np.zeros((1, 64), np.float32)
    assert result.bytes < 0.5 * result.original_bytes
    assert not np.allclose(session([x]), session([x]))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_operator_has_gradients_and_is_quantized(tmp_path, kind):
    model, x = (
        FunctionModel(lambda self, x: self.rnn(x)[0], rnn=kind(16, 48, batch_first=True)),
        torch.randn(100, 5, 16),
    )
    source = onnxpress.export(model, tmp_path / "in.onnx", data=x).path
    with mock.patch(
        "onnxpress.compressor.quantization.sensitivity._measure_by_perturbation", side_effect=AssertionError
    ):
        result = onnxpress.compress(source, tmp_path / "m.onnx", data=x)
    assert result.bytes < 0.45 * result.original_bytes
    assert compare_files(result.path, source, x) < 0.03


def test_written_out_attention_is_fused(tmp_path):
    heads = "".join(f"{n}1 = MatMul(x, {n}) {n}2 = Reshape({n}1, split) " for n in "qkv")
    text = f"""(float[N,T,32] x) => (float[N,T,32] y) <int64[4] split = {{0, 0, 2, 16}}, int64[3] merge = {{0, 0, 32}},
        float root = {{4}}> {{ {heads}
        q3 = Transpose <perm = [0, 2, 1, 3]> (q2) k3 = Transpose <perm = [0, 2, 3, 1]> (k2)
        v3 = Transpose <perm = [0, 2, 1, 3]> (v2) s = MatMul(q3, k3) scaled = Div(s, root) p = Softmax(scaled)
        c = MatMul(p, v3) t = Transpose <perm = [0, 2, 1, 3]> (c) y = Reshape(t, merge) }}"""
    source = write_model(tmp_path / "in.onnx", text, **dict.fromkeys("qkv", (32, 32)))
    result = onnxpress.compress(source, tmp_path / "m.onnx", data=torch.randn(60, 6, 32))
    assert load_optimized_graph(result.path).operators["MultiHeadAttention"] == 1
    assert compare_files(result.path, source, torch.randn(2, 9, 32)) < 0.05


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2] x) => (uint8[2] y) { y, s, z = DynamicQuantizeLinear(x) }", "quantized: it has DynamicQuantize"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "must be a tensor of numbers"),
    ],
)
def test_unsupported_file_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        onnxpress.compress(write_model(tmp_path / "in.onnx", text), tmp_path / "m.onnx")


def test_signal_of_a_predicted_length_gets_8_bits(tmp_path):
    text = """(float[1,T,64] x) => (float[1,L] y) <int64[1] axes = {1}, int64[1] zero = {0}, int64[2] flat = {1, -1}> {
        a = MatMul(x, w) b = Abs(a) longest = ReduceMax <axes = [1, 2], keepdims = 0> (b) scaled = Mul(longest, longest)
        length = Cast <to = 7> (scaled) frames = Slice(a, zero, length, axes)
        c = MatMul(frames, v) y = Reshape(c, flat) }"""
    source = write_model(tmp_path / "in.onnx", text, w=(64, 64), v=(64, 64))
    result = onnxpress.compress(source, tmp_path / "m.onnx", data=torch.randn(100, 40, 64))
    assert [int(layer.bits_per_weight) for layer in result.layers] == [8, 8]
    assert 0 < result.accuracy.outputs["y"]["spectrum_error"].value < 1
    assert any("cannot be bounded" in note for note in result.notes)


def test_size_that_only_onnxruntime_accepts_is_not_checked(tmp_path):
    text = """(float[N,8,H,4] x) => (float[N,16,A,B] y) {
        a = Conv(x, w) y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a) }"""
    source, x = write_model(tmp_path / "in.onnx", text, w=(16, 8, 1, 1)), torch.randn(40, 8, 2, 4)
    assert compare_files(onnxpress.compress(source, tmp_path / "m.onnx", data=x).path, source, x) < 0.03
