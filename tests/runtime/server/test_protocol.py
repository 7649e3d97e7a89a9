import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxpress.runtime.server.limits import Limits
from onnxpress.runtime.server.protocol import (
    DATATYPES,
    Request,
    RequestError,
    Signature,
    encode_response,
    parse_request,
)
from onnxpress.runtime.tensor_spec import TensorSpec

NUMERIC_DTYPES = [dtype for dtype in DATATYPES if dtype != "string"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", "FP32", "1.5"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "binary_data_size"]), inner),
    max_leaves=6,
)


def make_signature(dtype="float32", shape=(None, 2)):
    return Signature.from_specs("m", [TensorSpec("x", dtype, shape)], [TensorSpec("y", dtype, shape)])


def parse_message(message, binary_data=None, dtype="float32", shape=(None, 2), max_elements=1000):
    text = json.dumps(message).encode()
    return parse_request(
        make_signature(dtype, shape),
        text + (binary_data or b""),
        None if binary_data is None else b"%d" % len(text),
        Limits(1, 1, 1, max_elements),
    )


def make_message(**changes):
    fields = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]} | changes
    return {"inputs": [{key: value for key, value in fields.items() if value is not ...}]}


@settings(max_examples=200)
@given(
    st.sampled_from(NUMERIC_DTYPES).flatmap(
        lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0))
    )
)
def test_every_dtype_and_shape_round_trips(x):
    model = {"dtype": x.dtype.name, "shape": (None,) * x.ndim}
    fields = {"datatype": DATATYPES[x.dtype.name], "shape": x.shape}
    requests = [
        parse_message(make_message(**fields, data=..., parameters={"binary_data_size": x.nbytes}), x.tobytes(), **model)
    ]
    if np.isfinite(x).all():
        requests += [
            parse_message(make_message(**fields, data=data), **model)
            for data in (x.ravel().tolist(), np.atleast_1d(x).tolist())
        ]
    for request in requests:
        assert (request.inputs[0].dtype, request.inputs[0].shape) == (x.dtype, x.shape)
        assert request.inputs[0].tobytes() == x.tobytes()
    text, _ = encode_response(make_signature(**model), Request([], {"y": False}, None), {"y": x})
    assert np.array_equal(np.array(json.loads(text)["outputs"][0]["data"], x.dtype), x.ravel(), equal_nan=True)
    assert encode_response(make_signature(**model), Request([], {"y": True}, None), {"y": x})[1] == [x.tobytes()]


@settings(max_examples=400)
@given(
    st.dictionaries(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), VALUES, max_size=2),
    st.dictionaries(st.sampled_from(["id", "inputs", "outputs", "parameters"]), VALUES, max_size=1),
    st.none() | st.binary(max_size=9),
)
def test_mutated_message_is_rejected_or_valid(inner, outer, binary_data):
    try:
        (x,) = parse_message(make_message(**inner) | outer, binary_data).inputs
    except RequestError as error:
        assert error.status in (400, 413)
        assert len(str(error)) < 400
    else:
        assert (x.dtype, x.shape[1:]) == (np.float32, (2,))


@settings(max_examples=200)
@given(st.binary(max_size=40), st.none() | st.binary(max_size=3) | st.integers(-2, 50).map(lambda n: b"%d" % n))
def test_arbitrary_bytes_are_rejected(body, length):
    with pytest.raises(RequestError):
        parse_request(make_signature(), body, length, Limits(1, 1, 1, 1000))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", None),
        ("float32", "1.5"),
        ("float32", 1e39),
        ("float16", 70000),
        ("int64", 1.5),
        ("uint8", 256),
        ("uint32", -1),
        ("bool", "false"),
        ("string", 1),
    ],
)
def test_values_are_never_coerced(dtype, value):
    with pytest.raises(RequestError, match=f"holds a value that is no {DATATYPES[dtype]}"):
        parse_message(make_message(datatype=DATATYPES[dtype], data=[value, value]), dtype=dtype)


@pytest.mark.parametrize(
    ("message", "binary_data", "cause"),
    [
        (make_message(data=[[1], [2]]), None, "nested data of x does not have its shape"),
        (make_message(shape=[True, 2]), None, "sizes of 0 or more"),
        (make_message(shape=[10**12, 2]), None, "past the limit of 1,000 values"),
        (make_message(data=...), None, "data of x must be a list; it is missing"),
        ({"inputs": []}, None, "lacks input x"),
        ({"inputs": make_message()["inputs"] * 2}, None, "given twice"),
        (make_message(), b"ab", "2 bytes are left over"),
        (make_message(parameters={"binary_data_size": 8}), bytes(8), "both data and"),
        (make_message(data=..., parameters={"binary_data_size": 4}), bytes(4), "its shape needs 8"),
        (
            make_message() | {"outputs": [{"name": "y", "parameters": {"shared_memory_region": "r"}}]},
            None,
            "not support",
        ),
        (make_message(data=[[]] * 2**20), None, "nests more than"),
    ],
)
def test_request_error_names_its_cause(message, binary_data, cause):
    with pytest.raises(RequestError, match=cause):
        parse_message(message, binary_data)


@given(st.lists(st.text(), min_size=1, max_size=4), st.integers(1, 4))
def test_strings_round_trip_and_truncation_is_rejected(strings, cut):
    model = {"dtype": "string", "shape": (None,)}
    _, (raw,) = encode_response(
        make_signature(**model), Request([], {"y": True}, None), {"y": np.array(strings, object)}
    )

    def parse_strings(raw):
        fields = {"datatype": "BYTES", "shape": [len(strings)], "parameters": {"binary_data_size": len(raw)}}
        return parse_message(make_message(**fields, data=...), raw, **model).inputs[0].tolist()

    assert parse_strings(raw) == strings
    with pytest.raises(RequestError, match="UTF-8 strings"):
        parse_strings(raw[:-cut])


def test_json_may_hold_nan_and_infinity():
    values = [np.nan, np.inf, -np.inf, 1]
    for data in (values, values[::-1]):
        request = parse_message({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": data}]})
        np.testing.assert_array_equal(request.inputs[0].ravel(), data)


@pytest.mark.parametrize(("shape", "expected"), [((None, 2), (3, 2)), ((None, None, 3), (1, 2, 3)), ((6,), (6,))])
def test_raw_binary_request_takes_its_shape_from_the_model(shape, expected):
    x, limits = np.arange(6, dtype=np.float32), Limits(1, 1, 1, 99)
    request = parse_request(make_signature(shape=shape), x.tobytes(), b"0", limits)
    assert (request.inputs[0].tolist(), request.outputs) == (x.reshape(expected).tolist(), {"y": True})
    with pytest.raises(RequestError, match="its shape needs"):
        parse_request(make_signature(shape=shape), x.tobytes()[:-1], b"0", limits)


def test_dynamic_axis_of_token_ids_is_limited():
    def parse_tokens(count, *max_length):
        limits = Limits(1, 1, 1, 10**6, *max_length)
        return parse_request(make_signature("int64", (None, None)), bytes(8 * count), b"0", limits).inputs[0].shape

    assert (parse_tokens(8192), parse_tokens(9000, 9000)) == ((1, 8192), (1, 9000))
    with pytest.raises(RequestError, match="8,192 on a dynamic axis; see --max-length"):
        parse_tokens(8193)
