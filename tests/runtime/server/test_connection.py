import contextlib
import socket
import threading
import time

import pytest
import uvicorn

from onnxpress.runtime.server import connection

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n"


async def respond(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": bytes(3 * 10**7 if scope["path"] == "/large" else 1)})


def wait_until(predicate):
    deadline = time.monotonic() + 20
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(connection, "WRITE_TIMEOUT_SECONDS", 0.1)
    protocol = type("Connection", (connection.LimitedConnection,), {"max_connections": 2})
    server = uvicorn.Server(uvicorn.Config(respond, http=protocol, lifespan="off", log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as clients:
        address = listener.getsockname()
        server.connect = lambda: clients.enter_context(socket.create_connection(address, timeout=20))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield server
        clients.close()
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(("size", "status"), [(60_000, b"200"), (66_000, b"431")])
def test_headers_are_limited(server, size, status):
    (client := server.connect()).sendall(REQUEST + b"X-A: " + b"a" * size + b"\r\n\r\n")
    assert client.recv(12)[9:] == status


def test_large_body_does_not_count_as_headers(server):
    (client := server.connect()).sendall(REQUEST + b"Content-Length: 500000\r\n\r\n" + bytes(500_000))
    assert client.recv(12)[9:] == b"200"


@pytest.mark.parametrize("sent", [b"", REQUEST])
def test_incomplete_headers_time_out(server, monkeypatch, sent):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 0.1)
    (client := server.connect()).sendall(sent)
    assert client.recv(12)[9:] == b"408"


def test_connections_are_limited(server):
    first, _, third = (server.connect() for _ in range(3))
    assert third.recv(12)[9:] == b"503"
    first.sendall(REQUEST + b"\r\n")
    assert first.recv(12)[9:] == b"200"


def test_stalled_reader_is_disconnected(server):
    (client := server.connect()).sendall(REQUEST.replace(b"/", b"/large", 1) + b"\r\n")
    assert client.recv(12)[9:] == b"200"
    wait_until(lambda: not server.server_state.connections)
