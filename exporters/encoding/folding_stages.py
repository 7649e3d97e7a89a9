"""Spreads the constant folding of large decoders over several of onnxruntime's optimizer passes.

onnxruntime frees folded intermediates only between passes. A gate is the constant `[1]`, computed as the shape of an If
whose branches differ in length: one pass inlines the If, and only the next knows the shape. A runtime that folds
differently, or not at all, computes the same values.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpress.exporters.encoding.graph_builder import GraphBuilder

_BRANCH_NAME = "onnxpress.gate"
# A stage saves memory and costs time, so there is one for each doubling of the intermediates from this size.
_STAGE_BYTES = 2e6
_MIN_STAGED_RATIO = 8  # Below this multiple, the memory is small beside that of onnxruntime itself.
_MAX_STAGE_COUNT = 9  # onnxruntime makes at most ten passes.


class FoldingJob(NamedTuple):
    """The decoder nodes that depend on `inputs`, whose intermediates take about `byte_count` bytes."""

    byte_count: int
    inputs: list[ir.Value]


def delay_jobs(builder: GraphBuilder, jobs: Sequence[FoldingJob]) -> None:
    """Divide `jobs`, which are in dependency order, into consecutive stages of about equal memory."""
    total_bytes = sum(job.byte_count for job in jobs)
    if total_bytes < _MIN_STAGED_RATIO * _STAGE_BYTES:
        return
    stage_count = min(math.ceil(math.log2(total_bytes / _STAGE_BYTES)), _MAX_STAGE_COUNT)
    gates, previous_bytes = _StageGates(builder), 0
    for byte_count, inputs in jobs:
        for value in inputs:
            gates.delay(value, int(stage_count * (previous_bytes + byte_count / 2) / (total_bytes + 1)))
        previous_bytes += byte_count


class _StageGates:
    """The gates of one graph. Stage 0 is the first pass."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._gates: list[ir.Value] = []

    def delay(self, value: ir.Value, stage: int) -> None:
        """Keep the present consumers of `value`, which has at least one axis, from being folded before `stage`."""
        if not stage:
            return
        while len(self._gates) < stage:
            self._gates.append(self._add_gate())
        uses, delayed = value.uses(), self._builder.add_node("Expand", value, self._gates[stage - 1])
        for node, index in uses:
            node.replace_input_with(index, delayed)

    def _add_gate(self) -> ir.Value:
        builder = self._builder
        condition = builder.add_cast(self._gates[-1] if self._gates else builder.add_int64([1]), ir.DataType.BOOL)
        branches = {}
        for length, attribute in enumerate(("then_branch", "else_branch"), 1):
            output = ir.val(f"{_BRANCH_NAME}{len(self._gates)}.{length}", ir.DataType.FLOAT)
            node = ir.node("RandomUniform", [], {"shape": [length]}, outputs=[output])  # Only its shape is constant.
            branches[attribute] = ir.Graph([], [output], nodes=[node], name=_BRANCH_NAME)
        return builder.add_node("Shape", builder.add_node("If", condition, **branches))


def remove_gates(graph: ir.Graph) -> None:
    """Replace each gate by its constant."""
    for node in graph:
        if node.op_type == "If" and node.attributes["then_branch"].as_graph().name == _BRANCH_NAME:
            for shape in node.outputs[0].consumers():
                constant = ir.node("Constant", [], {"value_ints": [1]})
                graph.insert_after(shape, constant)
                shape.outputs[0].replace_all_uses_with(constant.outputs[0])
