"""uvicorn's HTTP connection, with the limits that it lacks: on headers, idle time, stalled readers and connections."""

import asyncio
import math
from typing import ClassVar

import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_HEADER_BYTES = 2**16
HEADER_TIMEOUT_SECONDS = 10.0
WRITE_TIMEOUT_SECONDS = 60.0  # For a client that reads nothing of its response in that time.


class LimitedConnection(HttpToolsProtocol):
    """Subclass it to set `max_connections`, since uvicorn instantiates it."""

    max_connections: ClassVar[int]
    _header_bytes = 0  # Received since the last complete header or body data. Trailers count too.
    _header_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self.max_connections:
            self._reject(503, f"the server has its limit of {self.max_connections:,} connections; try again later")
        else:
            self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._header_timer, self._write_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self.transport.is_closing():
            size = MAX_HEADER_BYTES - self._header_bytes
            part, data = (data, b"") if len(data) <= size else (data[:size], memoryview(data)[size:])
            self._header_bytes += len(part)
            super().data_received(part)
            if self._header_bytes >= MAX_HEADER_BYTES:
                self._reject(431, f"the headers are past the limit of {MAX_HEADER_BYTES:,} bytes")
        if not self._header_timer and (self.cycle is None or self.cycle.response_complete):
            self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writing(math.inf)

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _watch_writing(self, previous_bytes: float) -> None:
        if (unsent_bytes := self.transport.get_write_buffer_size()) < previous_bytes:
            self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self._watch_writing, unsent_bytes)
        else:
            self.transport.abort()

    def _start_header_timer(self) -> None:
        message = f"the headers did not arrive within {HEADER_TIMEOUT_SECONDS:g} seconds"
        self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._reject, 408, message)

    def _reject(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            body = orjson.dumps({"error": message})
            headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + body)
            self.transport.close()
