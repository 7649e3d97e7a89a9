"""Finds the input sizes on which a traced graph equals its model.

A trace follows one path through the model's code, and `torch.export` records each branch on a size as a guard. Many
guards only select between equivalent kernels. So wherever a guard changes its value, the graph is compared with the
model, and only a real difference limits the size.
"""

import bisect
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, SymExprPrinter

from onnxpress.compressor.graph.equivalence import TorchFunction, are_outputs_close, try_call
from onnxpress.compressor.graph.model_graph import ModelGraph, resize_inputs
from onnxpress.runtime.tensor_spec import BATCH, DynamicAxes

Sizes = Mapping[str, int]
"""The size of each dynamic axis, by name."""
GuardFunction = Callable[[Sizes], tuple[bool, ...]]

UNLIMITED = sys.maxsize
# Every size up to the first is scanned, which finds guards on a remainder. Beyond it, sizes double up to the second.
_MAX_SCANNED_SIZE, _MAX_SIZE = 1024, 2**20
_MAX_TRIAL_ELEMENTS, _MAX_TRIAL_TOKENS = 2**24, 2**14  # A guard that needs a larger trial is assumed to matter.
_MAX_TRIAL_ACTIVATION_ELEMENTS = 2**27
_MAX_MULTIPLE = 256
_TOLERANCE = 1e-3  # Relative. It covers the summation orders of a folded graph.


def list_traced_sizes(program: torch.export.ExportedProgram, dynamic_axes: DynamicAxes) -> list[tuple[str, Any]]:
    """Each dynamic axis's name and size: a `SymInt`, unless the trace has fixed it."""
    user_inputs = program.graph_signature.user_inputs
    tensors = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in user_inputs]
    return [(name, x.shape[axis]) for x, axes in zip(tensors, dynamic_axes, strict=True) for axis, name in axes.items()]


def compile_guards(program: torch.export.ExportedProgram, dynamic_axes: DynamicAxes) -> GuardFunction:
    """A function from the sizes of the `dynamic_axes` to the value of each guard of `program`."""
    sizes: list[tuple[str, Any]] = [
        (name, size.node) for name, size in list_traced_sizes(program, dynamic_axes) if isinstance(size, torch.SymInt)
    ]
    if not sizes:
        return lambda sizes: ()
    axis_by_symbol = {symbol: axis for axis, node in sizes for symbol in (node._expr, node.expr) if symbol.is_Symbol}
    environment = sizes[0][1].shape_env
    conditions = itertools.chain(environment.guards, *environment.deferred_runtime_asserts.values())
    sources = {SymExprPrinter().doprint(x.expr) for x in conditions if x.expr.free_symbols <= axis_by_symbol.keys()}
    code = compile(f"[{', '.join(sorted(sources))}]", "<guards>", "eval")

    def evaluate(sizes: Sizes) -> tuple[bool, ...]:
        symbols = {str(symbol): sizes[axis] for symbol, axis in axis_by_symbol.items()}
        try:
            values = eval(code, {**SYMPY_INTERP, **symbols})
        except ZeroDivisionError:  # A size that leaves a feature map empty.
            values = []
        # torch.export assumes, with no guard, that no size is 1.
        return (*values, *(size > 1 for size in sizes.values()))

    return evaluate


def find_size_limits(graph: ModelGraph, model: TorchFunction, evaluate_guards: GuardFunction) -> dict[str, range]:
    """For each dynamic axis that has a limit, the sizes around the example's on which `graph` equals `model`."""
    example = graph.example_sizes
    limits: dict[str, range] = {}
    for axis in sorted(example, key=lambda name: name == BATCH):  # The batch's limit may depend on the others.
        longest = {other: sizes[-1] for other, sizes in limits.items() if sizes.stop != UNLIMITED}
        scan = _AxisScan(graph, model, evaluate_guards, example, axis)
        scan = replace(scan, step=1 if axis == BATCH else scan.find_multiple())
        scans = [scan, replace(scan, base_sizes=example | longest)] if longest and axis == BATCH else [scan]
        start = (scan.find_first_mismatch(scan.list_smaller_sizes()) or 0) + scan.step
        stop = min(scan.find_first_mismatch(scan.list_larger_sizes()) or UNLIMITED for scan in scans)
        if (start, stop) != (1, UNLIMITED):
            limits[axis] = range(start, stop, scan.step)
    return limits


def fit_size(size: int, sizes: range) -> int:
    """The largest of `sizes` that is at most `size`, or else the smallest."""
    return sizes[min(max((size - sizes.start) // sizes.step, 0), len(sizes) - 1)]


def format_size_limit(name: str, sizes: range) -> str:
    bounds = [f"at least {sizes.start:,}"] * (sizes.start > sizes.step)
    bounds += [f"at most {sizes[-1]:,}"] * (sizes.stop != UNLIMITED) + [f"a multiple of {sizes.step}"] * (
        sizes.step > 1
    )
    return f"a {name} size of {' and '.join(bounds)}"


@dataclass(frozen=True)
class _AxisScan:
    """Varies the size of one `axis` from `base_sizes`, in multiples of `step`."""

    graph: ModelGraph
    model: TorchFunction
    evaluate_guards: GuardFunction
    base_sizes: Sizes
    axis: str
    step: int = 1

    def find_multiple(self) -> int:
        """The smallest divisor of the size whose neighbouring multiples all work. Without one, 1."""
        size = self.base_sizes[self.axis]
        guards = self._evaluate(size)

        def works(other: int) -> bool:
            return self._evaluate(other) == guards or self._compare(other) == "equal"

        def work_in_steps(step: int) -> bool:
            neighbours = [size + count * step for count in (1, 2, 3)]
            return all(map(works, neighbours)) or (size > 4 * step and all(works(2 * size - n) for n in neighbours))

        return next((n for n in range(1, min(size, _MAX_MULTIPLE) + 1) if not size % n and work_in_steps(n)), 1)

    def list_larger_sizes(self) -> list[int]:
        """Ascending sizes, which include each one where the guards change."""
        first = self.base_sizes[self.axis]
        sizes = list(range(first + self.step, first + _MAX_SCANNED_SIZE, self.step))
        while (low := sizes[-1]) < max(_MAX_SIZE, 16 * first):
            sizes += [self._find_change(range(low, 2 * low + 1, self.step)), 2 * low]
        return sizes

    def list_smaller_sizes(self) -> list[int]:
        """Likewise, descending."""
        sizes = range(self.base_sizes[self.axis] - self.step, 0, -self.step)
        if len(sizes) <= 2 * _MAX_SCANNED_SIZE:
            return list(sizes)
        middle = sizes[_MAX_SCANNED_SIZE:-_MAX_SCANNED_SIZE]
        return [*sizes[:_MAX_SCANNED_SIZE], self._find_change(middle), *sizes[-_MAX_SCANNED_SIZE:]]

    def _find_change(self, sizes: range) -> int:
        """By bisection, the first of `sizes` at which the guards differ from those of the first, or else the last."""
        guards = self._evaluate(sizes[0])
        return sizes[bisect.bisect_left(sizes[:-1], True, key=lambda size: self._evaluate(size) != guards)]

    def find_first_mismatch(self, sizes: Iterable[int]) -> int | None:
        accepted = {self._evaluate(self.base_sizes[self.axis])}
        for size in sizes:
            if (guards := self._evaluate(size)) in accepted:
                continue
            # Just past a guard, such as on a window's length, the two paths may hardly differ yet.
            larger = 2 * size + self.step
            trials = [size, larger] if self._evaluate(larger) == guards and self._is_affordable(larger) else [size]
            if not self._is_affordable(size) or any(self._compare(trial) == "different" for trial in trials):
                return size
            accepted.add(guards)
        return None

    def _evaluate(self, size: int) -> tuple[bool, ...]:
        return self.evaluate_guards({**self.base_sizes, self.axis: size})

    def _is_affordable(self, size: int) -> bool:
        graph, example = self.graph, self.graph.example_inputs[0]
        growth = math.prod(n / graph.example_sizes[name] for name, n in {**self.base_sizes, self.axis: size}.items())
        is_text = graph.sample_axes and not example.is_floating_point()
        if growth * example.numel() > (_MAX_TRIAL_TOKENS if is_text else _MAX_TRIAL_ELEMENTS):
            return growth <= 1
        largest_activation = max((shape.numel() for shape in graph.shapes.values()), default=0)
        return growth <= 1.5 or growth * largest_activation <= _MAX_TRIAL_ACTIVATION_ELEMENTS

    def _compare(self, size: int) -> Literal["equal", "different", "rejected"]:
        """`rejected` if the graph fails as the model does."""
        graph = self.graph
        inputs = resize_inputs(graph.example_inputs, graph.dynamic_axes, {**self.base_sizes, self.axis: size})
        actual, expected = try_call(graph, inputs), try_call(self.model, inputs)
        if actual is None or expected is None:
            return "rejected" if actual is expected else "different"
        return "equal" if are_outputs_close(actual, expected, _TOLERANCE) else "different"
