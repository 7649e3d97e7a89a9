"""Reads request bodies within limits on one body's size, on all buffered bytes, and on time."""

import asyncio
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from onnxpress.runtime.server.protocol import RequestError, quote_value

READ_TIMEOUT_SECONDS = 60  # A stalled client must not hold its buffer indefinitely.
_MAX_BUFFERED_BODIES = 8  # The memory budget, in bodies of the maximum size.
_AUTO_DETECT_HEADER = zlib.MAX_WBITS | 32  # Accepts a gzip or a zlib header.


class BodyBudget:
    """The memory budget shared by all request bodies."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.available_bytes = _MAX_BUFFERED_BODIES * max(max_body_bytes, 2**24)


class RequestBody:
    """One request's body. Its bytes count against the budget until `release`."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self._size = budget, 0

    async def read(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytes:
        self._check_size(int(headers.get(b"content-length", 0)), "the body")
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise RequestError(
                f"Content-Encoding is gzip or deflate, not {quote_value(encoding.decode('latin-1'))}", 415
            )
        chunks, has_more = [], True
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                while has_more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise RequestError("the client left before the end of the body", 499)
                    chunks.append(message["body"])
                    self._reserve(self._size + len(chunks[-1]), "the body")
                    has_more = message.get("more_body", False)
        except TimeoutError:
            raise RequestError(f"the body did not arrive within {READ_TIMEOUT_SECONDS} seconds", 408) from None
        return b"".join(chunks) if encoding == b"identity" else self._decompress(b"".join(chunks))

    def release(self) -> None:
        self._budget.available_bytes += self._size
        self._size = 0

    def _decompress(self, compressed: bytes) -> bytes:
        decompressor = zlib.decompressobj(_AUTO_DETECT_HEADER)
        try:
            body = decompressor.decompress(compressed, self._budget.max_body_bytes + 1)
        except zlib.error as error:
            raise RequestError(f"the body cannot be inflated: {error}") from error
        self._reserve(len(body), "once inflated, the body")
        if not decompressor.eof or decompressor.unused_data:
            raise RequestError("the compressed body is cut short, or has bytes after its end")
        return body

    def _check_size(self, size: int, description: str) -> None:
        if size > self._budget.max_body_bytes:
            raise RequestError(f"{description} is past the limit of {self._budget.max_body_bytes:,} bytes", 413)
        if size - self._size > self._budget.available_bytes:
            raise RequestError("the server has reached its memory budget for request bodies; try again later", 503)

    def _reserve(self, size: int, description: str) -> None:
        self._check_size(size, description)
        self._budget.available_bytes -= size - self._size
        self._size = size
