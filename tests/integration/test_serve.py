import contextlib
import gzip
import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from click.testing import CliRunner
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from onnxpress.cli.commands import main
from tests.fixtures.graphs import write_graph
from tests.fixtures.models import run_file
from tests.fixtures.servers import send_request, start_server

GRAPHS = {
    "lookup": "(int64[N,L] ids) => (float[N,L] y) <float[4] table = {5, 6, 7, 8}> { y = Gather(table, ids) }",
    "centre": "(float[N,2] x) => (float[N,2] y) <int64[1] a = {0}> { m = ReduceMean(x, a) y = Sub(x, m) }",
    "echo": "(string[N] texts) => (string[N] same) { same = Identity(texts) }",
    '<b>"odd': "(float[N] x) => (float[N] y) { y = Log(x) }",
}
SLOW_GRAPH = """(float[N] x) => (float[N] y) <int64[2] size = {1500, 1500}>
    { s = ReduceSum(x) big = Expand(s, size) m = MatMul(big, big) t = ReduceMax <keepdims = 0> (m) y = Min(x, t) }"""
INFER = "/v2/models/centre/infer"


@pytest.fixture(scope="module")
def server(compressed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    files = [write_graph(directory / f"{name}.onnx", text) for name, text in GRAPHS.items()]
    with start_server(compressed[3].path, *files, "--max-body", "1MB", "--max-tensor", 50_000) as process:
        yield process


def make_request_body(**changes):
    fields = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 6]} | changes
    return json.dumps({"inputs": [{key: value for key, value in fields.items() if value is not None}]}).encode()


def infer(server, model, name, x, output, binary=True, **options):
    with triton.InferenceServerClient(server.address) as client:
        tensor = triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        outputs = None if binary else [triton.InferRequestedOutput(output, binary_data=False)]
        return client.infer(model, [tensor], outputs=outputs, **options).as_numpy(output)


@pytest.mark.parametrize("binary", [True, False])
def test_concurrent_clients_get_their_own_rows(server, compressed, binary):
    images = compressed[2].numpy()
    parts = [images[5 * i : 5 * i + 1 + i % 5] for i in range(64)]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda x: infer(server, "small", "input", x, "output", binary), parts))
    for x, y in zip(parts, responses, strict=True):
        np.testing.assert_allclose(y, run_file(compressed[3].path, x)[0], atol=1e-5)


def test_server_isolates_invalid_requests_and_dependent_rows(server):
    def send_requests(i):
        if i % 3 == 0:
            with pytest.raises(InferenceServerException, match="out of data bounds"):
                infer(server, "lookup", "ids", np.array([[9, 0]]), "y")
        assert infer(server, "lookup", "ids", np.array([[i % 4, 0]]), "y").tolist() == [[5 + i % 4, 5]]
        return infer(server, "centre", "x", np.float32([[i, 0], [i + 2, 0]]), "y").tolist()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(send_requests, range(48))) == [[[-1, 0], [1, 0]]] * 48
    assert [note.split()[0] for note in server.serving["notes"]] == ["centre", "echo"]


def test_triton_client_calls_work(server):
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("lookup", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("lookup", "2")
        assert client.get_server_metadata()["name"] == "onnxpress"
        assert client.get_model_metadata("lookup")["inputs"] == [
            {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        ]
        assert [client.get_model_config(name)["max_batch_size"] for name in ("lookup", "centre")] == [32, 0]
    for algorithm in ("gzip", "deflate"):
        options = {
            "request_compression_algorithm": algorithm,
            "response_compression_algorithm": algorithm,
            "model_version": "1",
        }
        assert infer(server, "lookup", "ids", np.array([[3]]), "y", **options).tolist() == [[8]]
    texts = np.array(["", "größer"], object)
    assert [text.decode() for text in infer(server, "echo", "texts", texts, "same")] == list(texts)
    assert infer(server, "echo", "texts", texts, "same", binary=False).tolist() == list(texts)
    assert infer(server, '<b>"odd', "x", np.float32([0, 1]), "y", binary=False).tolist() == [-np.inf, 0]


BINARY = make_request_body(data=None, parameters={"binary_data_size": 16})


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (INFER, make_request_body(name="z"), {}, 400, "no input named 'z'; it has x"),
        (INFER, make_request_body(datatype="INT8"), {}, 400, "has datatype FP32, not 'INT8'"),
        (INFER, make_request_body(shape=[1, 4]), {}, 400, "takes x: float32[?, 2], not shape [1, 4]"),
        (INFER, make_request_body(shape=["2", 2]), {}, 400, "the shape of x must be"),
        (INFER, make_request_body(shape=[3, 2]), {}, 400, "has 4 values"),
        (INFER, make_request_body(shape=[30_000, 2]), {}, 413, "limit of 50,000 values"),
        (INFER, BINARY + bytes(15), {"Inference_Header_Content_Length": len(BINARY)}, 400, "but 15 bytes follow"),
        (INFER, b"[" * 100_000 + b"]" * 100_000, {}, 400, "nested too deeply"),
        (INFER, bytes(1_000_001), {}, 413, "limit of 1,000,000 bytes"),
        (INFER, [bytes(600_000)] * 2, {}, 413, "limit of 1,000,000 bytes"),
        (INFER, gzip.compress(bytes(10**7)), {"Content_Encoding": "gzip"}, 413, "once inflated"),
        (INFER, gzip.compress(make_request_body())[:-4], {"Content_Encoding": "gzip"}, 400, "cut short"),
        (INFER, make_request_body(), {"Content_Encoding": "br"}, 415, "gzip or deflate"),
        (INFER, make_request_body(), {"Host": "rebound.example"}, 403, "--allow-host"),
        (INFER, None, {}, 405, "Method Not Allowed"),
        ("/v2/models/other/infer", make_request_body(), {}, 404, "no model is named 'other'"),
        ("/v2/repository/models/other/load", b"", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_gets_its_cause_and_the_next_succeeds(server, path, body, headers, status, cause):
    actual_status, text = send_request(server, path, body, **headers)
    assert actual_status == status
    assert cause in json.loads(text)["error"]
    assert json.loads(send_request(server, INFER, make_request_body())[1])["outputs"][0]["data"] == [-1, -2, 1, 2]


def test_metrics_and_docs_escape_model_names(server):
    send_request(server, INFER, make_request_body())
    metrics = send_request(server, "/metrics")[1]
    assert 'onnxpress_requests_total{model="centre",status="200"}' in metrics
    assert 'onnxpress_queued_requests{model="<b>\\"odd"} 0' in metrics
    page = send_request(server, "/docs")[1]
    assert "Run &lt;b&gt;&quot;odd" in page and "<b>" not in page
    assert "post" in json.loads(send_request(server, "/openapi.json")[1])["paths"][INFER]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_server_listens_on_loopback_and_loads_no_torch(server):
    libraries = Path(f"/proc/{server.pid}/maps").read_text()
    assert server.address.startswith("127.0.0.1:")
    assert "onnxruntime" in libraries and "libtorch" not in libraries


def test_server_enforces_its_key_and_queue_and_drains_on_sigterm(tmp_path):
    path, key = write_graph(tmp_path / "slow.onnx", SLOW_GRAPH), {"Authorization": "Bearer secret"}
    with start_server(path, "--max-queue", 6, "--threads", 1, ONNXPRESS_API_KEY="secret") as server:
        body, route = make_request_body(shape=[1], data=[1]), "/v2/models/slow/infer"
        assert send_request(server, "/v2/health/ready")[0] == 200
        assert [send_request(server, page)[0] for page in ("/v2", "/metrics", "/docs")] == [401] * 3
        assert send_request(server, route, body, Authorization="Bearer secreT")[0] == 401
        with ThreadPoolExecutor(16) as pool:
            responses = [pool.submit(send_request, server, route, body, **key) for _ in range(16)]
            while sum(response.done() for response in responses) < 11:  # All have arrived, and some still wait.
                time.sleep(0.001)
            server.terminate()
        statuses = [response.result()[0] for response in responses]
        assert set(statuses) == {200, 429} and statuses.count(200) >= 6
        assert server.wait(30) == 0


def test_drain_is_bounded_and_an_operator_may_vouch_for_batching(tmp_path):
    path = write_graph(tmp_path / "centre.onnx", GRAPHS["centre"])
    with start_server(path, "--independent-rows", "centre", "--drain-seconds", 1) as server:
        assert json.loads(send_request(server, "/v2/models/centre/config")[1])["max_batch_size"] == 32
        with contextlib.closing(http.client.HTTPConnection(server.address)) as stalled:
            stalled.request("POST", INFER, b"{", {"Content-Length": "9"})
            send_request(server, "/v2/health/live")
            server.terminate()
            assert server.wait(20) == 0


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        ("a/m.onnx b/m.onnx", {}, "names differ"),
        ("m.onnx", {"ONNXPRESS_API_KEY": ""}, "key is empty"),
        ("m.onnx --max-queue 0", {}, "max_queue must be above 0"),
        ("m.onnx", {}, "does not exist"),
    ],
)
def test_invalid_settings_prevent_startup(arguments, environment, cause, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    result = CliRunner().invoke(main, f"serve {arguments}", env=environment)
    assert result.exit_code == 1 and cause in result.output
