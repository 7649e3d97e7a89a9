"""Loads an `.onnx` file, and brings it to one form: float32, at least opset 18, with every constant at the top."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxpress.exporters.encoding.decoder_folding import fold_decoders
from onnxpress.exporters.frontends.onnx_model.fixed_noise import has_random_operators
from onnxpress.exporters.frontends.onnx_model.protos import iterate_nodes, list_subgraphs
from onnxpress.exporters.serialization import MAX_PROTOBUF_BYTES, SerializedModel
from onnxpress.runtime.messages import format_names, summarize_error
from onnxpress.runtime.metadata import METADATA_KEY, Metadata

MIN_OPSET, _MIN_IR_VERSION = 18, 8  # The decoders' bitwise operators need these.
_QUANTIZED_OPERATOR = re.compile(r"uantize|^QLinear|Integer|NBits|Bnb4|^Q[A-Z]")
_FLOAT, _FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


@dataclass(frozen=True)
class OnnxSource:
    """The user's file as it is on disk, and its `model` in the standard form."""

    path: Path
    serialized: SerializedModel
    model: onnx.ModelProto

    @cached_property
    def is_random(self) -> bool:
        return has_random_operators(self.model.graph)


def load_source(path: Path, outputs: Sequence[str] = ()) -> OnnxSource:
    """With `outputs`, only those are kept. Raises `ValueError` if the file is quantized or cannot be converted."""
    stored = onnx.load(path, format="protobuf", load_external_data=False)
    settings = Metadata.from_properties({entry.key: entry.value for entry in stored.metadata_props}).settings
    quantized = sorted(
        {node.op_type for node in iterate_nodes(stored.graph) if _QUANTIZED_OPERATOR.search(node.op_type)}
    )
    if quantized or settings.get("method", "lossless") != "lossless":
        evidence = f"it has {format_names(quantized)}" if quantized else "onnxpress compressed it"
        raise ValueError(f"{path} is already quantized: {evidence}; give the float model that it was made from")
    locations = {x.value for tensor in _list_tensors(stored.graph) for x in tensor.external_data if x.key == "location"}
    serialized = SerializedModel(path.read_bytes(), {name: (path.parent / name).read_bytes() for name in locations})
    if len(serialized) > MAX_PROTOBUF_BYTES:
        raise ValueError(f"{path} takes {len(serialized):,} bytes, and the limit for an .onnx input is 2 GB")
    proto = onnx.load(path, format="protobuf") if locations else stored
    if outputs:
        by_name = {value.name: copy.deepcopy(value) for value in proto.graph.output}
        if unknown := [name for name in outputs if name not in by_name]:
            raise ValueError(f"--outputs names {unknown[0]}, but the model gives {format_names(list(by_name), 20)}")
        del proto.graph.output[:]
        proto.graph.output.extend(by_name[name] for name in outputs)
        serialized = SerializedModel(proto.SerializeToString(), {})
    try:
        model = _normalize(proto, folds_decoders=bool(settings))
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(
            f"cannot bring {path} to opset {MIN_OPSET}: {summarize_error(error.__cause__ or error)}"
        ) from error
    return OnnxSource(path, serialized, model)


def _normalize(proto: onnx.ModelProto, folds_decoders: bool) -> onnx.ModelProto:
    model = ir.from_proto(proto)
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    if folds_decoders:
        fold_decoders(model)
    model.graph.sort()
    converted = ir.to_proto(model)
    if model.opset_imports.get("", MIN_OPSET) < MIN_OPSET:
        converted = onnx.version_converter.convert_version(converted, MIN_OPSET)
    model = ir.from_proto(converted)
    model.opset_imports.setdefault("", MIN_OPSET)
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.NameFixPass(),
    )(model)
    normalized = ir.to_proto(model)
    # The converter rewrites declared shapes, and drops metadata.
    del normalized.graph.output[:], normalized.metadata_props[:]
    normalized.graph.output.extend(proto.graph.output)
    normalized.metadata_props.extend(entry for entry in proto.metadata_props if entry.key != METADATA_KEY)
    _widen_float16(normalized.graph)
    return normalized


def _widen_float16(graph: onnx.GraphProto) -> None:
    """Compute in float32, as the CPU provider does. The inputs and outputs keep their declared types."""
    for tensor in _list_tensors(graph):
        if tensor.data_type == _FLOAT16:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    del graph.value_info[:]
    for node in iterate_nodes(graph):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == _FLOAT16:
                attribute.i = _FLOAT
        for subgraph in list_subgraphs(node):
            del subgraph.value_info[:]
            for value in [*subgraph.input, *subgraph.output]:
                if is_float16(value):
                    value.type.tensor_type.elem_type = _FLOAT


def _list_tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    graphs = [graph, *(subgraph for node in iterate_nodes(graph) for subgraph in list_subgraphs(node))]
    attributes = [x.t for node in iterate_nodes(graph) for x in node.attribute if x.HasField("t")]
    return [*attributes, *(tensor for inner in graphs for tensor in inner.initializer)]


def is_float16(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == _FLOAT16
