"""The ASGI application: authorization and the inference route. Starlette handles the other, slower routes."""

import hmac
import time
from collections.abc import Collection, Mapping, Sequence

import orjson
from starlette.types import Receive, Scope, Send

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.server.limits import Limits
from onnxpress.runtime.server.protocol import RequestError, encode_response, parse_request, quote_value
from onnxpress.runtime.server.request_body import BodyBudget, RequestBody
from onnxpress.runtime.server.routes import HEALTH_ROUTES, build_routes
from onnxpress.runtime.server.served_model import ServedModel, ServerMetrics, TokenizerLoader

_JSON_LENGTH_HEADER = b"inference-header-content-length"
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")
_BINARY_CONTENT_TYPE = (b"content-type", b"application/octet-stream")
_HEADERS_BY_STATUS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}
HttpResponse = tuple[int, list[tuple[bytes, bytes]], bytes]


class App:
    """Serves `sessions`.

    Args:
        api_key: The bearer token required on all but the health routes.
        hosts: The allowed values of the Host header, or None for any.
        independent_rows: The models that are batched without an analysis of their graphs.
    """

    def __init__(
        self,
        sessions: Sequence[Session],
        limits: Limits,
        api_key: str | None,
        hosts: Collection[str] | None,
        version: str,
        independent_rows: Collection[str],
        load_tokenizer: TokenizerLoader,
    ) -> None:
        metrics = ServerMetrics()
        models = (
            ServedModel(session, limits, metrics, session.path.stem in independent_rows, load_tokenizer)
            for session in sessions
        )
        self.models = {model.name: model for model in models}
        self._models_by_path = {
            f"/v2/models/{name}{version_path}/infer": model
            for name, model in self.models.items()
            for version_path in ("", "/versions/1")
        }
        self._routes = build_routes(self.models, metrics, version)
        self._body_budget = BodyBudget(limits.max_body)
        self._limits = limits
        self._api_key = api_key.encode() if api_key else None
        self._allowed_hosts = None if hosts is None else {host.lower().encode() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        headers = dict(scope["headers"])
        body = RequestBody(self._body_budget)
        model = self._models_by_path.get(scope["path"]) if scope["method"] == "POST" else None
        try:
            try:
                if scope["path"] not in HEALTH_ROUTES:
                    self._authorize(headers)
                if model is None:
                    return await self._routes(scope, receive, send)
                status, response_headers, content = await self._infer(model, headers, body, receive)
                model.request_seconds.observe(time.perf_counter() - start_time)
            except RequestError as error:
                status = error.status
                response_headers = [_JSON_CONTENT_TYPE, *_HEADERS_BY_STATUS.get(error.status, ())]
                content = orjson.dumps({"error": str(error)})
            if model:
                model.get_status_counter(status).inc()
            response_headers.append((b"content-length", b"%d" % len(content)))
            await send({"type": "http.response.start", "status": status, "headers": response_headers})
            return await send({"type": "http.response.body", "body": content})
        finally:
            body.release()

    def _authorize(self, headers: Mapping[bytes, bytes]) -> None:
        if self._api_key:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(key, self._api_key) or scheme.lower() != b"bearer":
                raise RequestError("send this server's API key in the header `Authorization: Bearer KEY`", 401)
        if self._allowed_hosts is not None:
            host = headers.get(b"host", b"localhost").lower()
            if host.rpartition(b":")[0] not in self._allowed_hosts and host not in self._allowed_hosts:
                name = quote_value(host.decode("latin-1"))
                raise RequestError(
                    f"this server is on loopback, and answers to the name {name} only with --allow-host", 403
                )

    async def _infer(
        self, model: ServedModel, headers: Mapping[bytes, bytes], body: RequestBody, receive: Receive
    ) -> HttpResponse:
        model.batcher.check_capacity()  # Before reading the body, so that a rejection is cheap.
        request = parse_request(
            model.signature, await body.read(headers, receive), headers.get(_JSON_LENGTH_HEADER), self._limits
        )
        json_part, binary_parts = encode_response(model.signature, request, await model.infer(request))
        if not binary_parts:
            return 200, [_JSON_CONTENT_TYPE], json_part
        return (
            200,
            [_BINARY_CONTENT_TYPE, (_JSON_LENGTH_HEADER, b"%d" % len(json_part))],
            b"".join([json_part, *binary_parts]),
        )
