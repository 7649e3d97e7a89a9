import asyncio
from unittest import mock

import numpy as np
import pytest

from onnxpress.runtime.server.batching import Batcher
from onnxpress.runtime.server.protocol import RequestError


def submit_all(requests, max_batch=8, max_queue=16, shrink=False):
    """Each request's outcome when all arrive at once, and the shapes that the model was called on."""
    calls = []

    def model(inputs):
        calls.append(inputs[0].shape)
        if (inputs[0] < 0).any():
            raise ValueError("negative")
        return [2 * inputs[0][:1] if shrink else 2 * inputs[0]]

    async def main():
        batcher = Batcher(model, max_batch, max_queue, lambda requests, seconds: None, lambda: None)
        return await asyncio.gather(*(batcher.submit([x]) for x in requests), return_exceptions=True)

    return asyncio.run(main()), calls


def test_queued_requests_of_one_shape_share_a_call():
    requests = [np.full(shape, i) for i, shape in enumerate([(1, 2), (3, 2), (4, 2), (1, 2), (1, 3), (20, 3)])]
    outcomes, calls = submit_all(requests)
    assert calls == [(8, 2), (1, 2), (1, 3), (20, 3)]
    assert all(np.array_equal(y, 2 * x) for x, (y,) in zip(requests, outcomes, strict=True))


def test_invalid_request_fails_alone():
    (first,), bad, (last,) = submit_all([np.full((1, 2), value) for value in (1, -1, 3)])[0]
    assert (first.tolist(), str(bad), bad.status, last.tolist()) == ([[2, 2]], "negative", 400, [[6, 6]])


def test_outputs_without_a_batch_axis_are_never_split():
    outcomes, _ = submit_all([np.full((1, 2), value) for value in (1, 3)], shrink=True)
    assert [y.tolist() for (y,) in outcomes] == [[[2, 2]], [[6, 6]]]


def test_dependent_rows_run_unbatched():
    assert submit_all([np.ones((1, 2))] * 3, max_batch=1)[1] == [(1, 2)] * 3


def test_full_queue_rejects_requests():
    with pytest.raises(RequestError, match="queue of 2 requests is full"):
        submit_all([np.ones((1, 2))] * 3, max_queue=2)


def test_memory_is_released_once_after_a_burst(monkeypatch):
    monkeypatch.setattr("onnxpress.runtime.server.batching.RELEASE_DELAY_SECONDS", 0.2)
    release_memory = mock.Mock()

    async def main():
        batcher = Batcher(lambda inputs: inputs, 1, 9, lambda *_: None, release_memory)
        await asyncio.gather(*(batcher.submit([np.ones(1)]) for _ in range(3)))
        await asyncio.sleep(0.5)

    asyncio.run(main())
    assert 1 <= release_memory.call_count < 3
