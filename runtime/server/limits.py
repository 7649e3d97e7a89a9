"""The server's resource limits. `docs/serving.md` describes each."""

from dataclasses import dataclass

from onnxpress.runtime.tensor_spec import TensorSpec

# Attention takes memory quadratic in the token count. A float axis may hold a minute of 16 kHz audio.
_MAX_INTEGER_LENGTH, _MAX_FLOAT_LENGTH = 2**13, 2**20


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_queue: int
    max_body: int
    max_tensor: int
    max_length: int | None = None

    def get_max_length(self, spec: TensorSpec) -> int:
        """The largest size of a dynamic axis of `spec`, other than its first."""
        return self.max_length or (_MAX_INTEGER_LENGTH if spec.dtype in ("int32", "int64") else _MAX_FLOAT_LENGTH)
