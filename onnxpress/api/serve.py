"""`serve`: any `.onnx` files over HTTP."""

import ipaddress
import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn

from onnxpress.compressor.data.tokenization import get_tokenizer_path, serialize_tokenizer
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Tokenizer
from onnxpress.runtime.server.app import App
from onnxpress.runtime.server.connection import LimitedConnection
from onnxpress.runtime.server.limits import Limits
from onnxpress.runtime.validation import check_between, parse_size
from onnxpress.version import __version__

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


@dataclass(frozen=True)
class Serving:
    """A listening server. `notes` name the models that run unbatched, and any access risk."""

    url: str
    models: tuple[str, ...]
    notes: tuple[str, ...]


def serve(
    *files: str | Path,
    provider: str = "cpu",
    threads: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    allow_hosts: Sequence[str] = (),
    max_batch: int = 32,
    max_queue: int = 128,
    max_body: int | str = "64MB",
    max_tensor: int = 2**24,
    max_length: int | None = None,
    max_connections: int = 960,
    drain_seconds: float = 25.0,
    independent_rows: Sequence[str] = (),
    ready: Callable[[Serving], None] = lambda serving: None,
) -> None:
    """Serve files, each under its stem, until SIGTERM or SIGINT. Requests that were accepted are answered first.

    Args:
        port: 0 takes any free one.
        api_key: What callers must send as `Authorization: Bearer KEY`.
        allow_hosts: More names for the Host header, which is checked on loopback when there is no key.
        max_batch: The maximum row count of a shared call.
        max_queue: The maximum number of requests queued for one model.
        max_body: The maximum request size, also after decompression.
        max_tensor: The maximum element count of an input tensor.
        max_length: The maximum size of a dynamic axis other than the first. By default 8,192 for token IDs, and 2^20
            for other inputs.
        max_connections: The default stays below the usual limit of 1,024 open files.
        drain_seconds: How long accepted requests may take after SIGTERM.
        independent_rows: Names of models to batch even if their graphs do not show that rows are independent.
        ready: Called once the server listens.
    """
    limits = Limits(max_batch, max_queue, parse_size(max_body), max_tensor, max_length)
    others = {"threads": threads, "max_connections": max_connections, "drain_seconds": drain_seconds}
    for name, value in (vars(limits) | others).items():
        check_between(name, value, 0, math.inf)
    check_between("port", port or None, 0, 2**16)
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise ValueError("the API key is empty, or has spaces around it")
    if directory := next((file for file in files if Path(file).is_dir()), None):
        raise ValueError(
            f"serve takes .onnx files, but {directory} is a directory; it has no decoding loop for a generative model"
        )
    stems = [Path(file).stem for file in files]
    if not stems or len(set(stems)) < len(stems):
        raise ValueError(f"serve needs files whose names differ, since they name the models; got {stems}")

    if unknown := [name for name in independent_rows if name not in stems]:
        raise ValueError(f"--independent-rows names {unknown[0]}, but the models are {', '.join(stems)}")
    sessions = [Session(file, provider, threads, spin="within_calls") for file in files]
    family, *_, address = _resolve_address(host, port)
    is_loopback = ipaddress.ip_address(address[0]).is_loopback
    url_host = f"[{host}]" if ":" in host else host
    # A web page can reach loopback under a name of its own, by DNS rebinding.
    hosts = (*_LOOPBACK_NAMES, url_host, *allow_hosts) if is_loopback and not api_key else None
    app = App(sessions, limits, api_key, hosts, __version__, independent_rows, _load_tokenizer)
    notes = (
        []
        if is_loopback or api_key
        else [f"anyone who can reach {url_host} can call these models, since there is no key"]
    )
    for name, model in app.models.items():
        if model.unbatched_reason:
            notes.append(f"{name} runs each request unbatched, because {model.unbatched_reason}")
        if unsupported := model.unsupported_outputs:
            notes.append(f"{name} is served without {', '.join(unsupported)}, which the protocol has no type for")

    config = uvicorn.Config(
        app,
        http=type("Connection", (LimitedConnection,), {"max_connections": max_connections}),
        timeout_graceful_shutdown=math.ceil(drain_seconds),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    with socket.create_server(address, family=family, backlog=config.backlog) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ready(Serving(f"http://{url_host}:{listener.getsockname()[1]}", tuple(app.models), tuple(notes)))
        uvicorn.Server(config).run([listener])


def _load_tokenizer(model_path: Path, record: Tokenizer) -> Any:
    """The tokenizer that was saved beside the file, or else the one that it names, which needs transformers."""
    import tokenizers  # Optional.

    path = get_tokenizer_path(model_path)
    content = path.read_bytes() if path.is_file() else serialize_tokenizer(record).encode()
    return tokenizers.Tokenizer.from_buffer(content)


def _resolve_address(host: str, port: int) -> tuple:
    """The address to listen on. IPv4 is preferred, since most clients try it first."""
    try:
        return min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda info: info[0] != socket.AF_INET)
    except socket.gaierror as error:
        raise ValueError(f"cannot listen on {host!r}: {error.strerror}") from error
