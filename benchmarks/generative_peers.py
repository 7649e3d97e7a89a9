"""onnxruntime's own int4 and dynamic int8 of a generative model's directory."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from onnxpress.runtime.generation.directory import ModelDirectory

Quantize = Callable[[Path, Path], None]

logging.getLogger().setLevel(logging.ERROR)  # Importing the int4 quantizer turns on a log line for every tensor.


def load_with_transposed_weights(path: Path, unties_embedding: bool) -> onnx.ModelProto:
    """The quantizers see only weights that a MatMul reads directly. An untied embedding is stored twice."""
    model = ir.load(path)
    for node in model.graph:
        weight = node.inputs[0] if node.op_type == "Transpose" else None
        if weight and weight.is_initializer() and (unties_embedding or len(weight.consumers()) == 1):
            name = f"{weight.name}.transposed"
            transposed = ir.val(name, const_value=ir.tensor(weight.const_value.numpy().T.copy(), name=name))
            model.graph.register_initializer(transposed)
            node.outputs[0].replace_all_uses_with(transposed)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return ir.to_proto(model)


def quantize_dynamic_int8(source: Path, path: Path) -> None:
    """Per channel and to 7 bits, since 8 saturate without VNNI. The output head runs on an int8 kernel too."""
    model, options = load_with_transposed_weights(source, True), {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        model, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True, extra_options=options
    )


def quantize_int4(source: Path, path: Path, includes_embedding: bool) -> None:
    """In blocks of 32, with int8 arithmetic. By default the quantizer leaves a tied embedding in float32."""
    quantizer = MatMulNBitsQuantizer(
        load_with_transposed_weights(source, includes_embedding),
        block_size=32,
        accuracy_level=4,
        op_types_to_quantize=("MatMul", "Gather") if includes_embedding else ("MatMul",),
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def write_peer(source: Path, destination: Path, quantize: Quantize) -> Path:
    """Copy the directory `source` with each graph quantized, unless `destination` exists."""
    if not destination.exists():
        staged = destination.with_name(f"{destination.name}.partial")
        shutil.copytree(source, staged, ignore=shutil.ignore_patterns("*.onnx"), dirs_exist_ok=True)
        for path in ModelDirectory.open(source).graph_paths:
            quantize(path, staged / path.relative_to(source))
        staged.rename(destination)
    return destination
