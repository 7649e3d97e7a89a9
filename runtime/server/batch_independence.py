"""Decides whether requests may be batched: the graph must show that each output row depends on its own input row only.

Trial values cannot show that, since rows may interact only when many are alike. So the batch axis is followed through
every node. One run at each of two batch sizes supplies the shapes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_inputs_of_shapes, resolve_input_shapes
from onnxpress.runtime.server.row_rules import ROW_RULES, Observation, get_parameters
from onnxpress.runtime.temporary_files import create_temporary_directory
from onnxpress.runtime.tensor_spec import find_batch_axes

_SMALL_ROW_COUNT, _PROBE_LENGTH = 2, 32
_MAX_PROBE_ELEMENTS = 2**17  # Of the larger batch, which would otherwise delay the start by seconds.
_TOLERANCES = {"float16": 2e-2}  # Relative, where a dtype needs more than float32's.
_SIZE_OPERATORS = ("Shape", "Size")  # They read no values.
_RESHAPING_OPERATORS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


class _RowLayout(NamedTuple):
    """Along `axis`, the rows take turns with `run_length` consecutive entries each, `repeat_count` times over."""

    axis: int
    run_length: int
    repeat_count: int


def find_signature_obstacle(session: Session) -> str | None:
    """The reason that inputs cannot even be concatenated, or None."""
    if not session.inputs or set(find_batch_axes(session.inputs)) != {0}:
        return "an input has no dynamic first axis for the batch"
    if any(spec.dtype not in np.sctypeDict for spec in session.inputs + session.outputs):
        return "not all of its inputs and outputs are numbers"
    return None


def find_row_coupling(session: Session, max_batch_size: int) -> str | None:
    """The reason that rows may depend on each other in a batch of up to `max_batch_size`, or None."""
    model = ir.load(session.path)
    passes.InlinePass()(model)
    graph = model.graph
    graph.sort()
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    outputs, nodes, dependent = list(graph.outputs), [], set(inputs)
    for node in graph:
        # A subgraph may read values that are not its node's inputs. A folding gate reads none.
        subgraphs = (x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH)
        operands = [*node.inputs, *(value for x in subgraphs for inner in x.all_nodes() for value in inner.inputs)]
        if node.op_type not in _SIZE_OPERATORS and dependent.intersection(operands):
            if node.op_type not in (*ROW_RULES, *_RESHAPING_OPERATORS):
                return f"its {node.op_type} operator can couple rows"
            nodes.append(node)
            dependent.update(value for value in node.outputs if value.name)
    row_size = sum(map(math.prod, resolve_input_shapes(session, 1, None, default_length=_PROBE_LENGTH).values()))
    row_count = max(min(max_batch_size, _MAX_PROBE_ELEMENTS // row_size), _SMALL_ROW_COUNT + 1)
    try:
        large, small = _run_instrumented(model, session, nodes, dependent, row_count)
    except ValueError:
        return "it does not run on a random batch"

    layouts = dict.fromkeys(inputs, _RowLayout(0, 1, 1))
    for node in nodes:
        for value in dependent.intersection(node.outputs):
            if not (layout := _propagate_layout(node, value, layouts, large, small, row_count)):
                return f"its {node.op_type} operator can couple rows"
            layouts[value] = layout
    if any(layouts.get(value) != _RowLayout(0, 1, 1) for value in outputs):
        return "an output does not have one row for each row of input"
    if not all(_is_close(small.values[value], large.values[value][-_SMALL_ROW_COUNT:]) for value in outputs):
        return "a row's output is random, or depends on its index or on the batch size"
    return None


def _run_instrumented(
    model: ir.Model, session: Session, nodes: Sequence[ir.Node], dependent: set[ir.Value], row_count: int
) -> list[Observation]:
    """Observe a random batch and its last rows. `model` is modified. A session of its own frees the memory after."""
    graph = model.graph
    parameters = [value for node in nodes for value in get_parameters(node).values() if value not in dependent]
    observed = list(dict.fromkeys([*graph.outputs, *parameters]))
    probes = [ir.node("Identity", [value]) for value in observed] + [ir.node("Shape", [value]) for value in dependent]
    graph.extend(probes)
    graph.outputs.clear()
    for index, probe in enumerate(probes):
        probe.outputs[0].name = f"onnxpress.probe.{index}"
        graph.outputs.append(probe.outputs[0])
    inputs = make_inputs_of_shapes(
        session, resolve_input_shapes(session, row_count, None, default_length=_PROBE_LENGTH)
    )
    with create_temporary_directory() as directory:
        ir.save(model, directory / "model.onnx", external_data="weights", size_threshold_bytes=2**20)
        instrumented = Session(directory / "model.onnx", session.provider, session.threads, spin="never")
        runs = [instrumented(inputs), instrumented([x[-_SMALL_ROW_COUNT:] for x in inputs])]
    return [
        Observation(
            dict(zip(observed, arrays, strict=False)),
            {value: shape.tolist() for value, shape in zip(dependent, arrays[len(observed) :], strict=True)},
        )
        for arrays in runs
    ]


def _propagate_layout(
    node: ir.Node,
    output: ir.Value,
    layouts: Mapping[ir.Value, _RowLayout],
    large: Observation,
    small: Observation,
    row_count: int,
) -> _RowLayout | None:
    """The layout of one `output` of `node`, or None if it may mix rows."""
    shape, small_shape = large.shapes[output], small.shapes[output]
    axes = [axis for axis, (m, n) in enumerate(zip(shape, small_shape, strict=False)) if m != n]
    if len(axes) != 1 or shape[axes[0]] * _SMALL_ROW_COUNT != small_shape[axes[0]] * row_count:
        return None
    axis, row_size = axes[0], shape[axes[0]] // row_count
    operands = {index: (value, layouts[value]) for index, value in enumerate(node.inputs) if value and value in layouts}
    if node.op_type in _RESHAPING_OPERATORS:
        if list(operands) != [0]:
            return None
        source, layout = operands[0]
        flat_run_length = layout.run_length * math.prod(large.shapes[source][layout.axis + 1 :])
        run_length, remainder = divmod(flat_run_length, math.prod(shape[axis + 1 :]) or 1)
        is_aligned = run_length and not remainder and not row_size % run_length
        return _RowLayout(axis, run_length, row_size // run_length) if is_aligned else None
    (run_length, repeat_count), *others = {layout[1:] for _, layout in operands.values()}
    if others or run_length * repeat_count != row_size:
        return None
    batch_axes = {index: layout.axis for index, (_, layout) in operands.items()}
    is_independent = ROW_RULES[node.op_type](node, batch_axes, large)
    return _RowLayout(axis, run_length, repeat_count) if is_independent else None


def _is_close(actual: np.ndarray, reference: np.ndarray) -> bool:
    if actual.dtype.kind != "f":
        return np.array_equal(actual, reference)
    magnitude = np.abs(reference[np.isfinite(reference)]).max(initial=0)
    return np.allclose(actual, reference, 0, _TOLERANCES.get(actual.dtype.name, 1e-4) * magnitude, equal_nan=True)
