"""A finished model as bytes. Weights past protobuf's size limit go into an external data file."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxpress.runtime.temporary_files import create_temporary_directory

MAX_PROTOBUF_BYTES = 2**31 - 2**20  # Protobuf's limit, less a reserve for the graph.
EXTERNAL_DATA_PATTERN = "weights-*.data"
MIN_EXTERNAL_BYTES = 1024  # Smaller tensors, such as shapes, stay inline, where shape inference reads them.


@dataclass(frozen=True)
class SerializedModel:
    """The content of an `.onnx` file, and that of its external data files by name."""

    model_bytes: bytes
    external_data: dict[str, bytes]

    def __len__(self) -> int:
        return len(self.model_bytes) + sum(map(len, self.external_data.values()))

    def list_files(self, path: Path) -> dict[Path, bytes]:
        """The files to write for a model at `path`, with the model last."""
        return {**{path.parent / name: data for name, data in self.external_data.items()}, path: self.model_bytes}

    def write_temporary(self, path: Path) -> Path:
        """Write to a private directory, where no atomicity is needed."""
        for file, content in self.list_files(path).items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)  # A session may have the old one mapped.
            file.write_bytes(content)
        return path


def serialize_model(model: ir.Model) -> SerializedModel:
    """Serialize `model`. If it exceeds protobuf's limit, its weights become external in place."""
    external_data = move_to_external_data(model)
    return SerializedModel(encode_model(model), external_data)


def encode_model(model: ir.Model) -> bytes:
    """The protobuf message, without the shapes that onnxruntime does not need."""
    proto = ir.to_proto(model)
    # onnxruntime infers all other shapes itself; a Reshape's can depend on the batch size.
    reshaped = {node.output[0] for node in proto.graph.node if node.op_type == "Reshape"}
    hints = [info for info in proto.graph.value_info if info.name in reshaped]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(hints)
    return proto.SerializeToString()


def name_external_data(chunks: Iterable[bytes]) -> str:
    """A file name from the content, which never overwrites another model's weights."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return EXTERNAL_DATA_PATTERN.replace("*", digest.hexdigest()[:16])


def move_to_external_data(model: ir.Model) -> dict[str, bytes]:
    """If `model` exceeds protobuf's limit, move its weights out in place, and return that file's content by name."""
    tensors = [value.const_value for value in model.graph.initializers.values() if value.const_value]
    if sum(tensor.nbytes for tensor in tensors) <= MAX_PROTOBUF_BYTES:
        return {}
    name = name_external_data(tensor.tobytes() for tensor in tensors)
    with create_temporary_directory() as directory:
        ir.external_data.unload_from_model(model, directory, name, size_threshold_bytes=MIN_EXTERNAL_BYTES)
        return {name: (directory / name).read_bytes()}
