"""Inference messages of the Open Inference Protocol, with tensors as JSON or as binary data after the JSON."""

import base64
import itertools
import json
import math
import reprlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from onnxpress.runtime.server.limits import Limits
from onnxpress.runtime.tensor_spec import TensorSpec, find_size_conflict

DATATYPES = {
    "bool": "BOOL",
    "string": "BYTES",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
MAX_RANK = 32  # Far above any real model, and within NumPy's limit.
MAX_JSON_CONTAINERS = 2**20  # Each takes 3 bytes in a body, and about 80 once parsed.
_UNSUPPORTED_PARAMETERS = ("shared_memory_region",)
_MAX_ENCODED_COUNT = 2**16
_TYPE_DESCRIPTIONS: dict[type, str] = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}
_LENGTH_PREFIX = struct.Struct("<I")
quote_value = reprlib.Repr().repr
"""A truncated representation of a client's value, for error messages."""


class RequestError(Exception):
    """A rejected request, with its HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Request(NamedTuple):
    """`inputs` are in the model's order. `outputs` maps each requested output to whether it is sent as binary.

    Attributes:
        class_counts: For each output that is to be sent as its top classes, their number.
        encoded_rows: Encoded images or texts, in place of `inputs`.
    """

    inputs: list[np.ndarray]
    outputs: dict[str, bool]
    id: str | None
    class_counts: Mapping[str, int] = {}
    encoded_rows: Sequence[Sequence[bytes]] = ()


@dataclass(frozen=True)
class Signature:
    """A model's inputs, and those outputs whose types the protocol supports, by name.

    Attributes:
        encoded_kind: `image` or `text`, if one BYTES input may replace all inputs.
    """

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    encoded_kind: str | None = None

    @classmethod
    def from_specs(cls, name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Signature:
        supported = [spec for spec in outputs if spec.dtype in DATATYPES]
        for spec in [*inputs, *(supported or outputs)]:
            if spec.dtype not in DATATYPES:
                raise ValueError(f"cannot serve {name}: the protocol has no type for its {spec.name}, a {spec.dtype}")
        return cls(name, {spec.name: spec for spec in inputs}, {spec.name: spec for spec in supported})


def parse_request(signature: Signature, body: bytes, json_length: bytes | None, limits: Limits) -> Request:
    """Parse a request body and validate it against `signature`.

    Args:
        json_length: The Inference-Header-Content-Length header, if binary data follows the JSON. Zero marks a raw
            binary request.

    Raises:
        RequestError: The request is invalid or exceeds a limit.
    """
    json_end = len(body)
    if json_length is not None:
        if not (json_length.isdigit() and len(json_length) < 20 and int(json_length) <= json_end):
            header_value = quote_value(json_length.decode("latin-1"))
            raise RequestError(f"Inference-Header-Content-Length is {header_value}, but the body has {json_end} bytes")
        json_end = int(json_length)
    if body and not json_end:
        return _parse_raw_request(signature, body, limits)
    text = body[:json_end]
    binary_data = memoryview(body)[json_end:]
    if json_end > MAX_JSON_CONTAINERS and text.count(b"[") + text.count(b"{") > MAX_JSON_CONTAINERS:
        raise RequestError(
            f"the JSON nests more than {MAX_JSON_CONTAINERS:,} lists and objects; send tensors flat", 413
        )
    try:
        message = _parse_json(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON, or is nested too deeply: {error}") from error

    tensors: dict[str, np.ndarray] = {}
    entries = _get_field(message, "inputs", list, "the request")
    encoded_rows: list[tuple[bytes, ...]] = []
    if signature.encoded_kind and len(entries) == 1 and _get_field(entries[0], "datatype", str, "an input") == "BYTES":
        encoded_rows, binary_data = _parse_encoded_rows(entries.pop(), signature, binary_data)
    for entry in entries:
        spec = _find_spec(entry, signature.inputs, "input")
        if spec.name in tensors:
            raise RequestError(f"input {spec.name} is given twice")
        tensors[spec.name], binary_data = _parse_tensor(entry, spec, binary_data, limits)
    if len(tensors) < len(signature.inputs) and not encoded_rows:
        raise RequestError(
            f"the request lacks input {', '.join(name for name in signature.inputs if name not in tensors)}"
        )
    if binary_data:
        raise RequestError(f"{len(binary_data):,} bytes are left over after the last binary tensor")

    binary = _get_field(_get_parameters(message, "the request"), "binary_data_output", bool, "parameters", False)
    outputs, class_counts = {}, {}
    for entry in _get_field(message, "outputs", list, "the request", ()):
        name = _find_spec(entry, signature.outputs, "output").name
        outputs[name] = _get_field(_get_parameters(entry, name), "binary_data", bool, name, binary)
        if count := _get_field(_get_parameters(entry, name), "classification", int, name, 0):
            if count < 0 or signature.outputs[name].dtype == "string":
                raise RequestError(
                    f"classification needs a positive count and a numeric output; got {count} for {name}"
                )
            class_counts[name] = count
    inputs = [] if encoded_rows else [tensors[name] for name in signature.inputs]
    if len(inputs) > 1 and (conflict := find_size_conflict([*signature.inputs.values()], [x.shape for x in inputs])):
        raise RequestError(conflict)
    request_id = _get_field(message, "id", str, "the request", None)
    return Request(inputs, outputs or dict.fromkeys(signature.outputs, binary), request_id, class_counts, encoded_rows)


def encode_response(
    signature: Signature, request: Request, results: Mapping[str, np.ndarray]
) -> tuple[bytes, list[bytes]]:
    """Return the JSON part of the response, and the binary tensors that follow it."""
    entries, binary_data = [], []
    for name, binary in request.outputs.items():
        array, datatype = (
            results[name],
            DATATYPES["string" if name in request.class_counts else signature.outputs[name].dtype],
        )
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if binary:
            strings = (string.encode() for string in array.flat) if datatype == "BYTES" else None
            binary_data.append(
                b"".join(_LENGTH_PREFIX.pack(len(string)) + string for string in strings)
                if strings
                else array.tobytes()
            )
            entry["parameters"] = {"binary_data_size": len(binary_data[-1])}
        else:
            entry["data"] = orjson.Fragment(_encode_json_values(array.ravel()))
        entries.append(entry)
    message = {"model_name": signature.name, "model_version": "1", "outputs": entries}
    return orjson.dumps(message if request.id is None else message | {"id": request.id}), binary_data


def _parse_json(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if not error.doc.startswith(("NaN", "Infinity", "-Infinity"), error.pos):
            raise
    return json.loads(text)  # Slower, but it reads those three.


def _parse_raw_request(signature: Signature, body: bytes, limits: Limits) -> Request:
    """Triton's raw binary request: the body is the only input, and its length gives the one unknown size."""
    spec, *others = signature.inputs.values() or [TensorSpec("", "", ())]
    shape = list(spec.shape)
    if shape.count(None) > 1:
        shape[0] = shape[0] or 1
    if others or not spec.dtype or shape.count(None) > 1:
        raise RequestError("a raw binary request needs a model with one input, and one dynamic axis beside the batch")
    if spec.dtype == "string":
        body, element_count = _LENGTH_PREFIX.pack(len(body)) + body, 1
    else:
        element_count = len(body) // np.dtype(spec.dtype).itemsize
    sizes = [element_count // math.prod(filter(None, shape)) if size is None else size for size in shape]
    _check_shape(spec, sizes, limits)
    array = _parse_binary_data(memoryview(body), spec, math.prod(sizes)).reshape(sizes)
    return Request([array], dict.fromkeys(signature.outputs, True), None)


def _check_shape(spec: TensorSpec, shape: Sequence[int], limits: Limits) -> None:
    if not spec.accepts_shape(shape):
        raise RequestError(f"the model takes {spec}, not shape {shape}")
    if math.prod(filter(None, shape)) > limits.max_tensor:
        limit = f"{limits.max_tensor:,} values in a tensor"
    elif spec.shape and None not in spec.shape[1:]:
        return
    elif any(n > limits.get_max_length(spec) and not any(spec.shape[i : i + 1]) for i, n in enumerate(shape[1:], 1)):
        limit = f"{limits.get_max_length(spec):,} on a dynamic axis; see --max-length"
    else:
        return
    raise RequestError(f"input {spec.name} of shape {shape} is past the limit of {limit}", 413)


def _encode_json_values(flat: np.ndarray) -> bytes | str:
    if flat.dtype == object:
        return orjson.dumps(flat.tolist())
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(flat.tolist()) if b"n" in text else text  # orjson writes null for NaN and infinity alike.


def _get_field(container: Any, key: str, expected_type: type, context: str, default: Any = ...) -> Any:
    if type(container) is not dict:
        raise RequestError(f"{context} must be an object; got {quote_value(container)}")
    value = container.get(key)
    if type(value) is expected_type:
        return value
    if value is None and default is not ...:
        return default
    raise RequestError(
        f"{key} of {context} must be {_TYPE_DESCRIPTIONS[expected_type]}; "
        + ("it is missing" if value is None else f"got {quote_value(value)}")
    )


def _get_parameters(entry: Any, context: str) -> dict[str, Any]:
    if "parameters" not in entry:
        return {}
    parameters = _get_field(entry, "parameters", dict, context, {})
    for key in _UNSUPPORTED_PARAMETERS:
        if parameters.get(key):
            raise RequestError(f"this server does not support the parameter {key}")
    return parameters


def _find_spec(entry: Any, specs: Mapping[str, TensorSpec], role: str) -> TensorSpec:
    name = _get_field(entry, "name", str, f"an {role}")
    if name not in specs:
        raise RequestError(f"the model has no {role} named {quote_value(name)}; it has {', '.join(specs)}")
    return specs[name]


def _parse_tensor(
    entry: dict[str, Any], spec: TensorSpec, binary_data: memoryview, limits: Limits
) -> tuple[np.ndarray, memoryview]:
    """Return one input, and the binary data that remains after it."""
    name = spec.name
    shape = _get_field(entry, "shape", list, spec.name)
    if entry.get("datatype") != DATATYPES[spec.dtype]:
        raise RequestError(
            f"input {name} has datatype {DATATYPES[spec.dtype]}, not {quote_value(entry.get('datatype'))}"
        )
    if len(shape) > MAX_RANK or not all(type(n) is int and n >= 0 for n in shape):
        raise RequestError(
            f"the shape of {name} must be at most {MAX_RANK} sizes of 0 or more; got {quote_value(shape)}"
        )
    _check_shape(spec, shape, limits)
    element_count = math.prod(shape)

    if (size := _get_binary_size(entry, name, binary_data)) is None:
        data = _get_field(entry, "data", list, name)
        return _parse_json_data(data, spec, shape, element_count).reshape(shape), binary_data
    return _parse_binary_data(binary_data[:size], spec, element_count).reshape(shape), binary_data[size:]


def _parse_encoded_rows(
    entry: dict[str, Any], signature: Signature, binary_data: memoryview
) -> tuple[list[tuple[bytes, ...]], memoryview]:
    """Return the rows of a BYTES input, and the binary data that remains after it. JSON holds an image in base64."""
    name, names = _get_field(entry, "name", str, "an input"), (signature.encoded_kind, next(iter(signature.inputs)))
    if name not in names:
        raise RequestError(f"the model takes BYTES in an input named {names[0]} or {names[1]}, not {quote_value(name)}")
    shape = _get_field(entry, "shape", list, name)
    if len(shape) not in (1, 2) or not all(type(n) is int and n > 0 for n in shape):
        raise RequestError(f"the shape of {name} must be one or two sizes above 0; got {quote_value(shape)}")
    if (count := math.prod(shape)) > _MAX_ENCODED_COUNT:
        raise RequestError(f"input {name} of shape {shape} is past the limit of {_MAX_ENCODED_COUNT:,} items", 413)
    if (size := _get_binary_size(entry, name, binary_data)) is not None:
        items = _split_byte_strings(binary_data[:size], name, count)
    else:
        texts = _parse_json_data(_get_field(entry, "data", list, name), TensorSpec(name, "string", ()), shape, count)
        try:
            is_image = signature.encoded_kind == "image"
            items = [base64.b64decode(text, validate=True) if is_image else text.encode() for text in texts]
        except ValueError as error:
            raise RequestError(f"input {name} must be {'base64' if is_image else 'Unicode'}: {error}") from error
    return list(itertools.batched(items, count // shape[0], strict=True)), binary_data[size or 0 :]


def _get_binary_size(entry: dict[str, Any], name: str, binary_data: memoryview) -> int | None:
    """None if the input is in the JSON."""
    size = _get_field(_get_parameters(entry, name), "binary_data_size", int, name, None)
    if size is not None and "data" in entry:
        raise RequestError(f"input {name} has both data and binary_data_size")
    if size is not None and not 0 <= size <= len(binary_data):
        raise RequestError(f"input {name} has a binary_data_size of {size:,}, but {len(binary_data):,} bytes follow")
    return size


def _parse_json_data(data: list[Any], spec: TensorSpec, shape: Sequence[int], element_count: int) -> np.ndarray:
    if data and type(data[0]) is list:
        data = [data]
        for length in shape:
            if not all(type(row) is list and len(row) == length for row in data):
                raise RequestError(f"the nested data of {spec.name} does not have its shape, {shape}")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != element_count:
        raise RequestError(f"input {spec.name} has {len(data):,} values, but shape {shape} needs {element_count:,}")
    try:
        if spec.dtype in ("string", "bool"):
            if set(map(type, data)) - {str if spec.dtype == "string" else bool}:
                raise TypeError("it is of another type")
            return np.array(data, object if spec.dtype == "string" else bool)
        # NumPy would accept null as NaN, parse numeric strings, and truncate 1.5 to 1.
        dtype = np.dtype(spec.dtype)
        code = {"l": "q", "L": "Q"}.get(dtype.char, dtype.char) if dtype.itemsize == 8 else dtype.char
        return np.frombuffer(struct.Struct(f"={element_count}{code}").pack(*data), dtype)
    except (struct.error, OverflowError, TypeError) as error:
        raise RequestError(f"input {spec.name} holds a value that is no {DATATYPES[spec.dtype]}: {error}") from error


def _parse_binary_data(raw: memoryview, spec: TensorSpec, element_count: int) -> np.ndarray:
    if spec.dtype == "string":
        return np.array(_parse_strings(raw, spec.name, element_count), object)
    if len(raw) != (expected_bytes := element_count * np.dtype(spec.dtype).itemsize):
        raise RequestError(
            f"input {spec.name} has a binary_data_size of {len(raw):,}, but its shape needs {expected_bytes:,}"
        )
    if spec.dtype == "bool":
        return np.frombuffer(raw, np.uint8) != 0
    return np.require(np.frombuffer(raw, spec.dtype), requirements="A")


def _parse_strings(raw: memoryview, name: str, element_count: int) -> list[str]:
    try:
        return [item.decode() for item in _split_byte_strings(raw, name, element_count)]
    except UnicodeDecodeError as error:
        raise RequestError(f"input {name} is not {element_count:,} UTF-8 strings: {error}") from error


def _split_byte_strings(raw: memoryview, name: str, element_count: int) -> list[bytes]:
    strings, end = [], 0
    try:
        for _ in range(element_count):
            start = end + _LENGTH_PREFIX.size
            end = start + _LENGTH_PREFIX.unpack_from(raw, end)[0]
            strings.append(bytes(raw[start:end]))
        if end != len(raw):
            raise ValueError(f"they take {end:,} bytes, not {len(raw):,}")
    except (struct.error, ValueError) as error:
        raise RequestError(
            f"input {name} is not {element_count:,} UTF-8 strings or images, each after its length: {error}"
        ) from error
    return strings
