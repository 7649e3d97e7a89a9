"""Converts a template to float16 arithmetic, in operators that the target has kernels for."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx
import onnx.inliner
import onnx_ir as ir
from onnxruntime.transformers import float16

from onnxpress.exporters.frontends.cleanup import simplify_model
from onnxpress.exporters.frontends.template import ModelTemplate
from onnxpress.exporters.targets.target import Target

_FLOAT32_ONLY = ["EyeLike", "GridSample", "IsInf"]  # The CUDA provider has no float16 kernel for these.


def convert_to_float16(template: ModelTemplate, target: Target) -> ModelTemplate:
    """A copy of `template` with float16 weights and arithmetic. The real inputs and outputs keep their types.

    Raises:
        ValueError: The target has no kernel for an operator, which would then run on the CPU.
    """
    model = template.model
    if unsupported := _find_unsupported_operators(model, target):
        # ONNX defines some operators, such as HardSwish, as functions of simpler ones.
        functions = [("", name) for name in [*unsupported, "CastLike"]]
        inlined = onnx.inliner.inline_selected_functions(ir.to_proto(model), functions, inline_schema_functions=True)
        model = ir.from_proto(inlined)
        simplify_model(model)
    _reject_unsupported(_find_unsupported_operators(model, target), target)
    converted = float16.convert_float_to_float16(
        ir.to_proto(model),
        keep_io_types=[*template.graph.input_names, *template.graph.output_names],
        op_block_list=float16.DEFAULT_OP_BLOCK_LIST + _FLOAT32_ONLY,
    )
    model = ir.from_proto(converted)
    model.graph.sort()
    _reject_unsupported(_find_unsupported_types(model, target, template.graph.input_names), target)
    return replace(template, model=model)


def _reject_unsupported(operators: Sequence[str], target: Target) -> None:
    if operators:
        raise ValueError(
            f"the {target.provider.upper()} provider has no kernel for the model's {', '.join(operators)}; "
            "use --target portable"
        )


def _find_unsupported_types(model: ir.Model, target: Target, input_names: Collection[str]) -> list[str]:
    """Only nodes on the inputs' values count: constants fold, and onnxruntime computes shapes on the CPU anyway."""
    dependents, unsupported = {value for value in model.graph.inputs if value.name in input_names}, set()
    for node in model.graph:
        if node.op_type in ("Shape", "Size") or not dependents.intersection(node.inputs):
            continue
        dependents.update(node.outputs)
        operand, types = node.inputs[node.op_type == "Where"], (target.operators or {}).get(node.op_type)
        if (
            types
            and operand
            and isinstance(operand.type, ir.TensorType)
            and operand.type.dtype.name.lower() not in types
        ):
            unsupported.add(f"{node.op_type} of {operand.type.dtype.name.lower()}")
    return sorted(unsupported)


def _find_unsupported_operators(model: ir.Model, target: Target) -> list[str]:
    used = {node.op_type for node in model.graph.all_nodes()} - {"Constant"}
    return [] if target.operators is None else sorted(used - target.operators.keys())
