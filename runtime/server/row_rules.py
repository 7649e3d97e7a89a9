"""For each ONNX operator, the condition under which it keeps the rows of a batch apart.

A rule may assume that every operand which depends on the input, and every result, has exactly one batch axis, all of
one size. That alone rules out a reduction, concatenation or contraction along the batch axis.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import onnx_ir as ir


class Observation(NamedTuple):
    """One run: the `values` of outputs and parameters, and the `shapes` of all that depends on the input."""

    values: Mapping[ir.Value, np.ndarray]
    shapes: Mapping[ir.Value, list[int]]


BatchAxes = Mapping[int, int]
"""The batch axis of each operand that depends on the input, by operand index."""
RowRule = Callable[[ir.Node, BatchAxes, Observation], bool]

_PARAMETERIZED_RULES = ("Slice", "Pad", "CumSum", "GatherND")  # Those that read the values of operands.
_UNBOUNDED_END = 2**31 - 1
_UNCONDITIONAL_OPERATORS = """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd
    BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Concat Cos Cosh DequantizeLinear Div Dropout Elu Equal
    Erf Exp FastGelu Floor FusedMatMul Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log MatMul MatMulInteger MatMulIntegerToFloat Max Mean Min Mish Mod Mul Neg Not Or PRelu
    Pow QGemm QLinearAdd QLinearMatMul QLinearMul QuantizeLinear QuickGelu Reciprocal Relu Round Selu Shrink Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
_PARAMETERIZED_OPERATORS = """Expand OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Resize Split Tile Transpose"""
_BATCH_FIRST_OPERATORS = """Attention AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace
    EmbedLayerNormalization GlobalAveragePool GlobalMaxPool GridSample GroupNormalization InstanceNormalization LRN
    LpPool MaxPool MultiHeadAttention QLinearAveragePool QLinearConv QLinearGlobalAveragePool SkipLayerNormalization
    SpaceToDepth"""


def get_parameters(node: ir.Node) -> dict[int, ir.Value]:
    """The operands of `node` that `Observation.values` must hold, by index."""
    is_read = node.op_type in _PARAMETERIZED_RULES
    return {index: value for index, value in enumerate(node.inputs) if is_read and index and value}


def _get_operand_rank(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> int:
    return len(run.shapes[cast(ir.Value, node.inputs[min(batch_axes)])])


def _has_constant_parameters(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    return batch_axes.keys() == {0}


def _is_batch_first(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    return set(batch_axes.values()) == {0} and not node.attributes.get_int("training_mode")


def _works_along_other_axis(node: ir.Node, batch_axes: BatchAxes, run: Observation, default_axis: int) -> bool:
    axis = node.attributes.get_int("axis", default_axis) % _get_operand_rank(node, batch_axes, run)
    return axis not in batch_axes.values()


def _works_along_later_axes(node: ir.Node, batch_axes: BatchAxes, run: Observation, default_axis: int = -1) -> bool:
    axis = node.attributes.get_int("axis", default_axis) % _get_operand_rank(node, batch_axes, run)
    return max(batch_axes.values()) < axis


def _is_row_wise_softmax(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    is_flattening = node.graph is not None and node.graph.opset_imports[""] < 13
    if is_flattening:
        return _works_along_later_axes(node, batch_axes, run, 1)
    return _works_along_other_axis(node, batch_axes, run, -1)


def _is_row_wise_gather(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    return 0 not in batch_axes or _works_along_other_axis(node, batch_axes, run, 0)


def _is_row_wise_gather_nd(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    """Indices that do not depend on the input must address each row by its own index."""
    if 0 not in batch_axes or batch_axes[0] < node.attributes.get_int("batch_dims", 0):
        return True
    if batch_axes != {0: 0}:
        return False
    row_indices = run.values[get_parameters(node)[1]][..., 0].T
    return bool(row_indices.ndim and (row_indices == np.arange(row_indices.shape[-1])).all())


def _is_row_wise_pad(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    """A negative pad could shift the rows."""
    return batch_axes.keys() == {0} and len(node.inputs) > 1 and bool(run.values[get_parameters(node)[1]].min() >= 0)


def _is_row_wise_slice(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    """Along the batch axis, it must take all rows of any batch, in order."""
    if batch_axes.keys() != {0} or len(node.inputs) < 3:
        return False
    values = {index: run.values[value].tolist() for index, value in get_parameters(node).items()}
    shape = run.shapes[cast(ir.Value, node.inputs[0])]
    slices = zip(values.get(3, range(len(shape))), values[1], values[2], values.get(4, [1] * len(shape)), strict=False)
    return all(
        axis % len(shape) != batch_axes[0]
        or ((start, step) == (0, 1) and (end >= _UNBOUNDED_END or end == shape[axis]))
        for axis, start, end, step in slices
    )


def _is_row_wise_cumsum(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    rank = _get_operand_rank(node, batch_axes, run)
    return batch_axes.keys() == {0} and run.values[get_parameters(node)[1]].item() % rank != batch_axes[0]


def _is_row_wise_recurrence(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    sequence_lengths_index = 4
    return all(axis == (index != sequence_lengths_index) for index, axis in batch_axes.items())


def _is_row_wise_einsum(node: ir.Node, batch_axes: BatchAxes, run: Observation) -> bool:
    terms = node.attributes.get_string("equation", "").replace(" ", "").partition("->")[0].split(",")
    return "." not in "".join(terms) and len({terms[index][axis] for index, axis in batch_axes.items()}) == 1


ROW_RULES: dict[str, RowRule] = {
    **dict.fromkeys(_UNCONDITIONAL_OPERATORS.split(), lambda node, batch_axes, run: True),
    **dict.fromkeys(_PARAMETERIZED_OPERATORS.split(), _has_constant_parameters),
    **dict.fromkeys(_BATCH_FIRST_OPERATORS.split(), _is_batch_first),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _is_row_wise_softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _works_along_later_axes),
    **dict.fromkeys(("TopK", "LpNormalization"), partial(_works_along_other_axis, default_axis=-1)),
    **dict.fromkeys(("GatherElements", "ScatterElements"), partial(_works_along_other_axis, default_axis=0)),
    "Slice": _is_row_wise_slice,
    "Pad": _is_row_wise_pad,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _is_row_wise_recurrence),
    "Gather": _is_row_wise_gather,
    "GatherND": _is_row_wise_gather_nd,
    "CumSum": _is_row_wise_cumsum,
    "Einsum": _is_row_wise_einsum,
}
