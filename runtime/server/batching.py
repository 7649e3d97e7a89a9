"""A model's request queue with dynamic batching. Queued requests run as one batch; none waits for more to arrive."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onnxpress.runtime.server.protocol import RequestError

Arrays = list[np.ndarray]
_MAX_INLINE_SECONDS = 1e-3  # A shorter call runs on the event loop, since a thread handoff would cost more.
RELEASE_DELAY_SECONDS = 2.0  # Allocating again slows the next call, so memory is not released after every one.


class _QueuedRequest(NamedTuple):
    inputs: Arrays
    row_count: int
    batch_key: object  # Requests with equal keys may share a call. None means that the request runs unbatched.
    future: asyncio.Future[Arrays]


class Batcher:
    """Runs one model's requests in order.

    Args:
        run: The model. It raises `ValueError` for invalid inputs.
        max_batch: The maximum row count of a shared call; 1 if rows may depend on each other.
        max_queue: The maximum number of waiting requests.
        observe: Receives the request count and duration in seconds of each call.
        release_memory: Called soon after a slow call, which may have been a large one.
    """

    def __init__(
        self,
        run: Callable[[Arrays], Arrays],
        max_batch: int,
        max_queue: int,
        observe: Callable[[int, float], None],
        release_memory: Callable[[], None],
    ) -> None:
        self._run, self._max_batch, self._max_queue, self._observe = run, max_batch, max_queue, observe
        self._queue: deque[_QueuedRequest] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1)
        self._release_memory, self._is_release_scheduled = release_memory, False
        # A batch key, and the largest row count known to run inline.
        self._inline_limit: tuple[object, int] = (None, 0)

    def count_waiting(self) -> int:
        return len(self._queue)

    def check_capacity(self) -> None:
        if len(self._queue) >= self._max_queue:
            raise RequestError(f"the model's queue of {self._max_queue} requests is full; try again later", 429)

    def submit(self, inputs: Arrays) -> asyncio.Future[Arrays]:
        self.check_capacity()
        row_count = len(inputs[0]) if self._max_batch > 1 else 0
        batch_key = [x.shape[1:] for x in inputs] if row_count and all(len(x) == row_count for x in inputs) else None
        loop = asyncio.get_running_loop()
        self._queue.append(_QueuedRequest(inputs, row_count, batch_key, future := loop.create_future()))
        self._worker = self._worker or loop.create_task(self._drain_queue())
        return future

    async def _drain_queue(self) -> None:
        while self._queue:
            batch = [self._queue.popleft()]
            row_count, batch_key = batch[0].row_count, batch[0].batch_key
            while (
                batch_key
                and self._queue
                and self._queue[0].batch_key == batch_key
                and row_count + self._queue[0].row_count <= self._max_batch
            ):
                batch.append(self._queue.popleft())
                row_count += batch[-1].row_count
            is_inline = batch_key == self._inline_limit[0] and 0 < row_count <= self._inline_limit[1]
            if is_inline:
                outcomes, seconds = self._run_timed(batch)
            else:
                outcomes, seconds = await asyncio.get_running_loop().run_in_executor(
                    self._executor, self._run_timed, batch
                )
                if not self._is_release_scheduled:
                    self._is_release_scheduled = True
                    asyncio.get_running_loop().call_later(RELEASE_DELAY_SECONDS, self._start_release)
            if batch_key and is_inline != (seconds < _MAX_INLINE_SECONDS):
                self._inline_limit = batch_key, row_count - 1 if is_inline else row_count
            self._observe(len(batch), seconds)
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.future.set_exception(outcome)
                else:
                    request.future.set_result(outcome)
        self._worker = None

    def _start_release(self) -> None:
        self._is_release_scheduled = False
        self._executor.submit(self._release_memory)

    def _run_timed(self, batch: Sequence[_QueuedRequest]) -> tuple[list[Arrays | Exception], float]:
        start_time = time.perf_counter()
        return self._run_batch(batch), time.perf_counter() - start_time

    def _run_batch(self, batch: Sequence[_QueuedRequest]) -> list[Arrays | Exception]:
        """Each request's outputs or error. If a shared call fails, the requests are retried one at a time."""
        try:
            if len(batch) == 1:
                return [self._run(batch[0].inputs)]
            outputs = self._run(
                [np.concatenate(parts) for parts in zip(*(request.inputs for request in batch), strict=True)]
            )
            ends = list(itertools.accumulate((request.row_count for request in batch), initial=0))
            if all(y.shape[:1] == (ends[-1],) for y in outputs):
                return [[y[start:end] for y in outputs] for start, end in itertools.pairwise(ends)]
        except Exception as error:  # No exception may stop the worker.
            if len(batch) == 1:
                return [RequestError(str(error)) if isinstance(error, ValueError) else error]
        return [outcome for request in batch for outcome in self._run_batch([request])]
