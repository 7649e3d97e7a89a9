"""Serializes the graphs of a generative model, with each large tensor stored once among them."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxpress.exporters.debug_info import strip_debug_info
from onnxpress.exporters.serialization import (
    MAX_PROTOBUF_BYTES,
    MIN_EXTERNAL_BYTES,
    encode_model,
    name_external_data,
)
from onnxpress.runtime.metadata import Metadata

_ALIGNMENT_BYTES = 64  # onnxruntime computes directly on the mapped file.


def serialize_graphs(
    graphs: Mapping[str, ir.Model], metadata: Mapping[str, Metadata], kept_names: Collection[str] = ()
) -> dict[str, bytes]:
    """The content of `onnx/`, by path in the directory. `graphs` are not changed.

    An initializer whose bytes are in two graphs, such as T5's embedding, goes into an external data file that both
    read. So do the weights of a graph that exceeds protobuf's limit.

    Args:
        metadata: That of each graph.
        kept_names: The initializers that keep their names. Other internal names are shortened.
    """
    models = {name: graph.clone() for name, graph in graphs.items()}
    for name, model in models.items():
        strip_debug_info(model, {value.name for value in [*model.graph.inputs, *model.graph.outputs]} | {*kept_names})
        model.producer_version = metadata[name].version
        model.metadata_props.update(metadata[name].to_properties())
    external_data = _move_to_common_file([model.graph for model in models.values()])
    return external_data | {name: encode_model(model) for name, model in models.items()}


def _move_to_common_file(graphs: list[ir.Graph]) -> dict[str, bytes]:
    copies_by_digest = defaultdict[bytes, list[tuple[ir.Value, ir.TensorProtocol]]](list)
    oversized_graphs = set()
    for graph in graphs:
        tensors = {value: value.const_value for value in graph.initializers.values() if value.const_value is not None}
        if sum(tensor.nbytes for tensor in tensors.values()) > MAX_PROTOBUF_BYTES:
            oversized_graphs.add(graph)
        for value, tensor in tensors.items():
            if tensor.nbytes >= MIN_EXTERNAL_BYTES and (len(graphs) > 1 or oversized_graphs):
                copies_by_digest[hashlib.sha256(tensor.tobytes()).digest()].append((value, tensor))
    moved = {
        digest: copies
        for digest, copies in copies_by_digest.items()
        if len(owners := {value.graph for value, _ in copies}) > 1 or owners & oversized_graphs
    }
    location, chunks, offset = name_external_data(moved), [], 0
    for copies in moved.values():
        content = copies[0][1].tobytes()
        for value, tensor in copies:
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                location, offset, len(content), tensor.dtype, shape=shape, name=str(value.name)
            )
        chunks.append(content + bytes(-len(content) % _ALIGNMENT_BYTES))
        offset += len(chunks[-1])
    return {f"onnx/{location}": b"".join(chunks)} if chunks else {}
