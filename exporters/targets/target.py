"""The deployment targets of `--target`: what each allows in a file. This module imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from onnxpress.compressor.cost_model import ONNXRUNTIME_CPU_COSTS, CostModel
from onnxpress.exporters.targets.cuda_operators import CUDA_OPERATORS

TargetName = Literal["cpu", "gpu", "portable"]
LosslessTargetName = Literal["cpu", "portable"]  # Those that compute in float32.


@dataclass(frozen=True)
class Target:
    """What a file may contain, and where it is meant to run.

    Attributes:
        provider: The execution provider that it is for. Speed goals need `cpu`, where files are timed.
        compute_dtype: The type of float arithmetic. Inputs and outputs stay float32.
        operators: The standard operators that have a kernel, with their input types, or None for all.
        allows_contrib_operators: Whether onnxruntime's own `com.microsoft` operators may be used.
        int8_qmax: The largest weight code on an int8 kernel, or None if there are no int8 kernels.
    """

    provider: str
    opset: int
    compute_dtype: Literal["float32", "float16"]
    operators: Mapping[str, frozenset[str]] | None
    allows_contrib_operators: bool
    int8_qmax: int | None
    cost_model: CostModel = ONNXRUNTIME_CPU_COSTS

    @property
    def runs_on_cpu(self) -> bool:
        return self.provider == "cpu"

    @property
    def uses_float16(self) -> bool:
        return self.compute_dtype == "float16"


_CPU = Target(
    provider="cpu",
    opset=21,  # The newest that onnxruntime 1.19 loads.
    compute_dtype="float32",
    operators=None,
    allows_contrib_operators=True,
    int8_qmax=63,  # Without VNNI, x86 adds two uint8 x int8 products in 16 bits, which larger codes would saturate.
)
_GPU = Target(
    provider="cuda",
    opset=18,  # Many releases of the CUDA provider lack the later versions of Pad, Resize, Squeeze and others.
    compute_dtype="float16",
    operators=CUDA_OPERATORS,
    allows_contrib_operators=False,
    int8_qmax=None,
)
TARGETS: dict[TargetName, Target] = {
    "cpu": _CPU,
    "gpu": _GPU,
    "portable": replace(_CPU, allows_contrib_operators=False),
}
