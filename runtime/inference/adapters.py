"""Views of a `Session` that adapt its inputs or cache its outputs."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxpress.runtime.inference.session import Session

_MAX_CACHED_BYTES = 2**28


class PerCallSession(Session):
    """Takes a batch of one whole call, for a file whose inputs have no common first axis."""

    def __init__(self, session: Session) -> None:
        vars(self).update(vars(session))
        self._inner = session
        self.inputs = [spec.add_leading_axis() for spec in session.inputs]
        self.reopen = lambda: PerCallSession(session.reopen())

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._inner([x[0, ...] for x in inputs])

    def bind_inputs(self, inputs: Sequence[np.ndarray]) -> Callable[[], object]:
        return self._inner.bind_inputs([x[0, ...] for x in inputs])


class StreamingSession(Session):
    """Feeds a file its own state, one sample at a time. `state_outputs` maps an input's index to an output's."""

    def __init__(self, session: Session, state_outputs: Mapping[int, int]) -> None:
        vars(self).update(vars(session))
        self._inner, self._state_outputs = session, state_outputs
        self._states: dict[int, np.ndarray] = {}

    @property
    def fixed_batch_size(self) -> int:
        return self._inner.fixed_batch_size or 1

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        # A call's inputs have a leading axis that its outputs lack.
        states = {i: x.reshape(inputs[i].shape) for i, x in self._states.items() if x.size == inputs[i].size}
        outputs = self._inner([states.get(index, x) for index, x in enumerate(inputs)])
        self._states = {index: outputs[output_index] for index, output_index in self._state_outputs.items()}
        return outputs


class CachedSession(Session):
    """Runs equal inputs only once, until the stored outputs reach `_MAX_CACHED_BYTES`."""

    def __init__(self, session: Session) -> None:
        vars(self).update(vars(session))
        self._inner, self._cached_bytes = session, 0
        self._outputs: dict[tuple, list[np.ndarray]] = {}

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if any(x.dtype.hasobject for x in inputs):
            return self._inner(inputs)
        key = tuple((x.shape, x.dtype.str, hashlib.sha256(x.tobytes()).digest()) for x in inputs)
        if key not in self._outputs:
            outputs = self._inner(inputs)
            byte_count = sum(x.nbytes if isinstance(x, np.ndarray) else _MAX_CACHED_BYTES for x in outputs)
            if self._cached_bytes + byte_count >= _MAX_CACHED_BYTES:
                return outputs
            self._outputs[key], self._cached_bytes = outputs, self._cached_bytes + byte_count
        return [x.copy() for x in self._outputs[key]]


def adapt_session(session: Session, is_per_call: bool) -> Session:
    return PerCallSession(session) if is_per_call else session
