"""`unpack`: a file with its weights decoded, for runtimes that do not fold constants."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxpress.exporters.encoding.decoder_folding import fold_decoders
from onnxpress.runtime.file_output import check_output_path, write_atomically, write_directory
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.generation.workload import Workload
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.random_inputs import make_inputs_of_shapes, resolve_input_shapes
from onnxpress.runtime.temporary_files import create_temporary_directory


@dataclass(frozen=True)
class Unpacked:
    path: Path
    bytes: int
    packed_bytes: int


def unpack(file: str | Path, output: str | Path) -> Unpacked:
    """Write a file with its weights decoded. Layers on int8 kernels stay int8, and the outputs stay the same.

    A generative model's directory is written to a new directory, with its configuration and tokenizer files.
    """
    if Path(file).is_dir():
        return _unpack_directory(GenerativeSession(file), Path(output))
    check_output_path(Path(output), [file])
    packed = Session(file)
    content = _decode_weights(packed)
    inputs = make_inputs_of_shapes(
        packed, resolve_input_shapes(packed, packed.fixed_batch_size or 2, None, default_length=8)
    )
    with create_temporary_directory() as directory:
        (directory / "plain.onnx").write_bytes(content)
        outputs = Session(directory / "plain.onnx")(inputs)
    for spec, actual, reference in zip(packed.outputs, outputs, packed(inputs), strict=True):
        _check_unchanged(packed.path, spec.name, actual, reference)
    write_atomically(content, Path(output))
    return Unpacked(Path(output), len(content), packed.path.stat().st_size)


def _unpack_directory(packed: GenerativeSession, output: Path) -> Unpacked:
    if output.exists():
        raise FileExistsError(f"the output {output} exists; name a new directory")
    check_output_path(output, [])
    source, workload = packed.directory.path, Workload.create(packed, batch_size=2)
    contents = {path.name: path.read_bytes() for path in source.iterdir() if path.is_file()}
    contents |= {str(x.path.relative_to(source)): _decode_weights(x) for x in (packed.encoder, packed.decoder) if x}
    with create_temporary_directory() as temporary_directory:
        write_directory(contents, temporary_directory / "plain")
        plain = GenerativeSession(temporary_directory / "plain")
        _check_unchanged(source, "logits", workload.compute_logits(plain), workload.compute_logits(packed))
        byte_count = plain.directory.size_bytes
        plain.directory.path.move(output)
    return Unpacked(output, byte_count, packed.directory.size_bytes)


def _decode_weights(packed: Session) -> bytes:
    metadata = Metadata.from_properties(packed.metadata)
    model = ir.load(packed.path)
    fold_decoders(model)
    if metadata.version:
        layers = tuple(
            replace(layer, bytes=layer.weights * (1 if layer.arithmetic == "int8" else 4)) for layer in metadata.layers
        )
        settings = {**metadata.settings, "unpacked": True}
        model.metadata_props.update(replace(metadata, layers=layers, settings=settings).to_properties())
    return ir.to_proto(ir.external_data.load_to_model(model)).SerializeToString()


def _check_unchanged(path: Path, output_name: str, actual: np.ndarray, reference: np.ndarray) -> None:
    if not np.allclose(actual, reference, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise RuntimeError(f"unpacking {path} would change its output {output_name}")
