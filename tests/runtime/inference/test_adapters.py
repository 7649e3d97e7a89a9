import numpy as np

from onnxpress.runtime.inference import adapters


class CountingSession:
    call_count = 0

    def __call__(self, inputs):
        self.call_count += 1
        return [2 * inputs[0]]


def test_cached_session_runs_equal_inputs_once_within_its_limit(monkeypatch):
    monkeypatch.setattr(adapters, "_MAX_CACHED_BYTES", 100)
    cached = adapters.CachedSession(inner := CountingSession())
    small, large = np.arange(4.0), np.arange(40.0)
    for x in [small, small.reshape(2, 2), small.copy(), large, large, small]:
        (output,) = cached([x])
        np.testing.assert_array_equal(output, 2 * x, strict=True)
        output += 1
    assert inner.call_count == 4
