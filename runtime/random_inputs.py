"""Random inputs for a file when there is no data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata
from onnxpress.runtime.tensor_spec import TensorSpec, find_batch_axes

Shapes = dict[str, tuple[int, ...]]

MAX_ELEMENT_COUNT = 2**30  # 4 GB of float32; a larger request is refused before allocation.


def resolve_input_shapes(
    session: Session,
    batch_size: int | None,
    length: int | None,
    explicit_shapes: Mapping[str, Sequence[int]] | None = None,
    default_length: int = 64,
) -> Shapes:
    """Each input's shape: explicit, or with `batch_size` on its batch axis and `length` on other dynamic axes.

    Args:
        batch_size: By default 1, or the file's fixed batch size.
        length: By default each axis's typical size, if the file records one, and otherwise `default_length`.
    """
    explicit_shapes = explicit_shapes or {}
    specs = {spec.name: spec for spec in session.inputs}
    batch_axes = dict(zip(specs, find_batch_axes(session.inputs), strict=True))
    if batch_size and set(batch_axes.values()) == {None} and session.fixed_batch_size not in (None, batch_size):
        raise ValueError(f"{session.path} takes batches of {session.fixed_batch_size} only, not {batch_size}")
    sizes = {name: axis.typical for name, axis in Metadata.from_properties(session.metadata).axes.items() if not length}
    for name, shape in explicit_shapes.items():
        if name not in specs or not specs[name].accepts_shape(shape):
            expected = ", ".join(map(str, session.inputs))
            raise ValueError(f"{session.path} takes {expected}, not {name} of shape {list(shape)}")
        sizes |= {axis_name: shape[axis] for axis, axis_name in specs[name].axis_names.items()}
        batch_size = batch_size or (None if (axis := batch_axes[name]) is None else shape[axis])

    def get_size(spec: TensorSpec, axis: int) -> int:
        if axis == batch_axes[spec.name]:
            return batch_size or 1
        return sizes.get(spec.axis_names.get(axis, "")) or length or default_length

    shapes = {
        name: tuple(get_size(spec, axis) if n is None else n for axis, n in enumerate(spec.shape))
        for name, spec in specs.items()
    } | {name: tuple(shape) for name, shape in explicit_shapes.items()}
    if (element_count := sum(map(math.prod, shapes.values()))) > MAX_ELEMENT_COUNT:
        raise ValueError(
            f"inputs of shape {shapes} would hold {element_count:,} values; the limit is {MAX_ELEMENT_COUNT:,}"
        )
    return shapes


def make_inputs_of_shapes(session: Session, shapes: Shapes, seed: int = 0) -> list[np.ndarray]:
    """Normal noise for float inputs, and zeros and ones for the others, which are valid as indices and masks."""
    generator = np.random.default_rng(seed)
    inputs = []
    for spec in session.inputs:
        shape = shapes[spec.name]
        if spec.dtype == "string":
            inputs.append(generator.choice(["no", "yes"], shape or 1).astype(object).reshape(shape))
        elif spec.dtype not in np.sctypeDict:
            raise ValueError(f"cannot generate {spec} for {session.path}: NumPy has no such type")
        elif spec.dtype.startswith("float"):
            inputs.append(np.asarray(generator.standard_normal(shape, np.float32), spec.dtype))
        else:
            inputs.append(np.asarray(generator.integers(0, 2, shape, np.uint8), spec.dtype))
    return inputs


def make_random_inputs(session: Session, batch_size: int | None, length: int | None, seed: int = 0) -> list[np.ndarray]:
    return make_inputs_of_shapes(session, resolve_input_shapes(session, batch_size, length), seed)
