"""Runs one ONNX node on torch tensors: by the operator table, or else in onnxruntime, without gradients."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from onnxpress.compressor.graph.equivalence import are_outputs_close
from onnxpress.exporters.frontends.onnx_model.fixed_noise import fix_noise
from onnxpress.exporters.frontends.onnx_model.operators import OPERATORS
from onnxpress.exporters.frontends.onnx_model.protos import get_attributes, list_operands
from onnxpress.runtime.messages import summarize_error

aten = torch.ops.aten
# Graph passes take these nodes for ATen operators that likewise only move values, or only read a size.
_ATEN_ANALOGUES = {"Shape": aten.sym_size, **dict.fromkeys(("Reshape", "Transpose", "Slice", "Squeeze"), aten.reshape)}
_TOLERANCE = 1e-3  # Relative. It covers different summation orders.


class NodeFunction:
    """The target of an `fx.Node`. It takes the values of `list_operands`, and returns one value or a tuple."""

    def __init__(self, node: onnx.NodeProto, model: onnx.ModelProto) -> None:
        self.node, self._model = node, model
        self.__name__ = node.op_type
        self.overloadpacket = _ATEN_ANALOGUES.get(node.op_type)
        self._operand_names = list_operands(node)
        self._function: Callable[..., Any] | None = None
        if node.op_type == "If":
            self._function = self._run_branch
        elif not node.domain and node.op_type in OPERATORS:
            self._function = partial(OPERATORS[node.op_type], **get_attributes(node))
        # Inside a branch, no example is at hand before the first call.
        self._is_checked = node.op_type == "If"
        self._session: onnxruntime.InferenceSession | None = None

    def __call__(self, *operands: Any) -> Any:
        if not self._is_checked:
            self.check(operands, self._run_in_onnxruntime(operands) if self._function else ())
        results = self._function(*operands) if self._function else self._run_in_onnxruntime(operands)
        results = results if isinstance(results, tuple) else (results,)
        return results[0] if len(self.node.output) == 1 else results

    def check(self, operands: Sequence[Any], expected: Sequence[Any]) -> None:
        """Use onnxruntime from now on, unless the torch function gives the `expected` results."""
        function, is_checked, self._is_checked = self._function, self._is_checked, True
        if function and not is_checked and not matches_results(partial(function, *operands), expected):
            self._function = None

    @cached_property
    def _branches(self) -> dict[bool, tuple[list[NodeFunction], onnx.GraphProto]]:
        graphs = {name == "then_branch": graph for name, graph in get_attributes(self.node).items()}
        return {key: ([NodeFunction(x, self._model) for x in graph.node], graph) for key, graph in graphs.items()}

    def _run_branch(self, *operands: Any) -> tuple[Any, ...]:
        values = dict(zip(self._operand_names, operands, strict=True))
        functions, graph = self._branches[bool(operands[0])]
        for function in functions:
            result, names = function(*map(values.get, function._operand_names)), function.node.output
            values |= {name: y for name, y in zip(names, [result] if len(names) == 1 else result, strict=False) if name}
        return tuple(values[output.name] for output in graph.output)

    def _run_in_onnxruntime(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        feeds = {name: to_numpy(x) for name, x in zip(self._operand_names, operands, strict=True) if name}
        names = list(filter(None, self.node.output))
        device = next((x.device for x in operands if isinstance(x, Tensor)), None)
        try:
            if self._session is None:
                inputs = [_describe_value(name, x) for name, x in feeds.items()]
                self._session = create_session(
                    self._model, onnx.helper.make_graph([self.node], "node", inputs, []), names
                )
            results = dict(zip(names, self._session.run(None, feeds), strict=True))
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            raise RuntimeError(
                f"onnxruntime cannot run a {self.node.op_type} node: {summarize_error(error)}"
            ) from error
        return tuple(to_torch(results.get(name), device) for name in self.node.output)


def matches_results(compute: Callable[[], Any], expected: Sequence[Any]) -> bool:
    """Whether `compute` returns `expected`, in which None stands for an output that is not used."""
    try:
        with torch.no_grad():
            actual = compute()
        actual = actual if isinstance(actual, tuple) else (actual,)
        pairs = [(actual[index], y) for index, y in enumerate(expected) if y is not None]
        return all(
            y.dtype == z.dtype and (are_outputs_close([y], [z], _TOLERANCE) if y.is_floating_point() else y.equal(z))
            for y, z in pairs
        )
    except Exception:  # An attribute or a type that the function lacks can raise anything.
        return False


def create_session(
    model: onnx.ModelProto, graph: onnx.GraphProto, outputs: Iterable[str]
) -> onnxruntime.InferenceSession:
    """An unoptimized session of `graph` with fixed noise, at the opsets of `model`. `graph` is modified."""
    fix_noise(graph)
    del graph.output[:]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    proto = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def to_torch(value: Any, device: torch.device | None = None) -> Any:
    """Strings, sequences and maps stay as onnxruntime gives them."""
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return torch.tensor(value, device=device) if is_numeric else value


def to_numpy(value: Any) -> Any:
    return np.asarray(value.numpy(force=True), order="C") if isinstance(value, Tensor) else value


def _describe_value(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element_type = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_sequence_value_info(name, element_type, None)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)
