"""The name, dtype and shape of a model input or output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

BATCH = "batch"
AxisKind = Literal["static", "batch", "dynamic", "data"]
"""What determines the size of an output's axis: nothing, the batch, other input sizes, or the input's values."""
DynamicAxes = tuple[Mapping[int, str], ...]
"""For each input, the names of its dynamic axes by index. Axes of one name have one size."""


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a file. A dynamic axis is None in `shape`, and may have an entry in `axis_names`."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    axis_names: Mapping[int, str] = field(default_factory=dict, compare=False, repr=False)

    def add_leading_axis(self) -> TensorSpec:
        """The spec of a batch of one call."""
        names = {axis + 1: name for axis, name in self.axis_names.items()}
        return replace(self, shape=(1, *self.shape), axis_names=names)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        """Whether `shape` matches. An empty spec shape matches all: onnxruntime reports an unknown rank that way."""
        return not self.shape or (
            len(shape) == len(self.shape) and all(n in (None, m) for n, m in zip(self.shape, shape, strict=True))
        )

    def accepts_sample_shape(self, shape: Sequence[int]) -> bool:
        """Whether `shape` matches after the batch axis."""
        return bool(self.shape) and self.accepts_shape((self.shape[0] or 1, *shape))


def find_batch_axes(specs: Sequence[TensorSpec]) -> list[int | None]:
    """Each input's dynamic batch axis: by its name if any says so, and otherwise like the first axis of the first."""
    names = {name for spec in specs for name in spec.axis_names.values() if BATCH in name.lower()}
    is_named = bool(names)
    names = names or {spec.axis_names[0] for spec in specs[:1] if 0 in spec.axis_names}

    def find_unnamed(spec: TensorSpec) -> int | None:
        if spec.shape[:1] == (None,):
            return None if is_named and 0 in spec.axis_names else 0
        is_state = specs[0].shape[:1] == (None,) and spec.shape.count(None) == 1 and not spec.axis_names
        return spec.shape.index(None) if is_state else None

    return [next((i for i, name in spec.axis_names.items() if name in names), find_unnamed(spec)) for spec in specs]


def find_size_conflict(specs: Sequence[TensorSpec], shapes: Sequence[Sequence[int]]) -> str | None:
    """A message if axes of one name differ in size."""
    first_sizes: dict[str, tuple[str, int]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        for axis, name in spec.axis_names.items():
            other, size = first_sizes.setdefault(name, (spec.name, shape[axis]))
            if size != shape[axis]:
                return f"the axis {name} has size {size} in {other}, but {shape[axis]} in {spec.name}"
    return None
