import pytest

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.server.batch_independence import find_row_coupling, find_signature_obstacle
from tests.fixtures.graphs import write_graph

ZERO, ONE = "<int64[1] a = {0}>", "<int64[1] a = {1}>"
ENDS = "int64[1] a = {0}, int64[1] b = {8}, int64[1] last = {-1}, int64[1] far = {-999}"


def find_reason(tmp_path, body):
    return find_row_coupling(Session(write_graph(tmp_path / "m.onnx", "(float[N,4] x) => (float[M,K] y)" + body)), 32)


@pytest.mark.parametrize(
    "body",
    [
        "{ y = Softmax <axis = 1> (x) }",
        "{ y = Sub(x, x) }",
        ONE + "{ m = ReduceMean(x, a) y = Sub(x, m) }",
        "<int64 a = {1}> { y = CumSum(x, a) }",
        "{ t = Transpose(x) s = Softmax <axis = 0> (t) y = Transpose(s) }",
        "<int64[2] a = {-1, 2}> { r = Reshape(x, a) s = Softmax(r) n = Shape(x) y = Reshape(s, n) }",
        '{ y = Einsum <equation = "bi,bj->bi"> (x, x) }',
    ],
)
def test_independent_rows_are_batched(tmp_path, body):
    assert find_reason(tmp_path, body) is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("{ y = Softmax <axis = 0> (x) }", "Softmax"),
        (ZERO + "{ m = ReduceMean(x, a) y = Sub(x, m) }", "ReduceMean"),
        # A capacity per batch, which random rows never reach.
        (
            "<int64 a = {0}, float top = {1e9}> { c = CumSum(x, a) fits = Less(c, top) y = Where(fits, x, top) }",
            "CumSum",
        ),
        ("{ t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x) }", "MatMul"),
        ('{ y = Einsum <equation = "bi,ci->bi"> (x, x) }', "Einsum"),
        ("{ t = Transpose(x) n = Shape(x) y = Reshape(t, n) }", "Reshape"),
        (f"<{ENDS}> {{ y = Slice(x, last, far, a, last) }}", "Slice"),
        (f"<{ENDS}> {{ y = Slice(x, a, b, a) }}", "Slice"),
        ("<int64[4] p = {1, 0, -1, 0}> { y = Pad(x, p) }", "Pad"),
        ("{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }", "DynamicQuantizeLinear"),
        ("{ n = Size(x) f = Cast <to = 1> (n) y = Div(x, f) }", "batch size"),
        ("{ r = RandomUniform <shape = [4]> () y = Add(x, r) }", "random"),
        ("{ y = Transpose(x) }", "one row for each"),
    ],
)
def test_coupled_rows_run_unbatched(tmp_path, body, reason):
    assert reason in find_reason(tmp_path, body)


def test_fixed_batch_runs_unbatched(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    assert "no dynamic first axis" in find_signature_obstacle(Session(path))


def test_int8_file_is_batched(compressed):
    assert find_row_coupling(Session(compressed[3].path), 32) is None
