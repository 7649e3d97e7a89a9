"""A traced model: a flat graph of ATen operators and the tensors that it reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from onnxpress.runtime.tensor_spec import BATCH, AxisKind, DynamicAxes

Inputs = tuple[Tensor, ...]
Values = dict[fx.Node, Any]
NodeHook = Callable[[fx.Node, Values], None]
"""Receives each new value while its operands are still live, and may replace it."""


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """A model in inference mode, independent of its Python classes.

    The graph has no in-place operator, and takes and returns flat tuples of tensors. Instances that differ only in
    their tensors share one `fx_graph`, so a node identifies the same operator in each.

    Attributes:
        tensors: Parameters and buffers by qualified name. `get_attr` nodes refer to them.
        example_inputs: The inputs that the graph was traced with.
        notes: What tracing and passes changed, for the report.
        size_limits: By a dynamic axis's name, the sizes on which the graph equals the model, if that is not all.
        output_axes: What determines the size of each axis of each output.
        parameter_names: The tensors that were learned, as opposed to buffers such as masks.
        is_per_call: Each input has a leading axis of size 1, which the file lacks.
    """

    fx_graph: fx.Graph
    tensors: Mapping[str, Any]
    example_inputs: Inputs
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    dynamic_axes: DynamicAxes
    notes: tuple[str, ...] = ()
    device: str = "cpu"
    size_limits: Mapping[str, range] = field(default_factory=dict)
    output_axes: tuple[tuple[AxisKind, ...], ...] = ()
    parameter_names: frozenset[str] = frozenset()
    is_per_call: bool = False

    def limit_batch_size(self, batch_size: int) -> int:
        """The batch size that the graph supports in place of `batch_size`."""
        if not self.has_dynamic_batch:
            return len(self.example_inputs[0])
        return min(batch_size, self.size_limits[BATCH][-1]) if BATCH in self.size_limits else batch_size

    @property
    def has_dynamic_batch(self) -> bool:
        """If false, the graph works only at the batch size of `example_inputs`."""
        return 0 in self.dynamic_axes[0]

    @property
    def example_sizes(self) -> dict[str, int]:
        """The size of each dynamic axis in `example_inputs`."""
        return get_axis_sizes(self.example_inputs, self.dynamic_axes)

    @property
    def sample_axes(self) -> list[str]:
        """The dynamic axes other than the batch."""
        return [name for name in self.example_sizes if name != BATCH]

    @cached_property
    def inputs(self) -> list[fx.Node]:
        return list(self.fx_graph.find_nodes(op="placeholder"))

    @cached_property
    def outputs(self) -> list[fx.Node]:
        return list(self.fx_graph.output_node().args[0])  # type: ignore[arg-type]

    @cached_property
    def nodes(self) -> list[fx.Node]:
        """The operator nodes, in execution order."""
        return [node for node in self.fx_graph.nodes if node.op == "call_function"]

    @cached_property
    def last_uses(self) -> dict[fx.Node, list[fx.Node]]:
        """For each operator node, the values that no later node reads."""
        last_consumer = {source: node for node in self.nodes for source in [node, *node.all_input_nodes]}
        last_uses: dict[fx.Node, list[fx.Node]] = {node: [] for node in self.nodes}
        for source, node in last_consumer.items():
            if source.op != "get_attr" and source not in self.outputs:
                last_uses[node].append(source)
        return last_uses

    @cached_property
    def nodes_by_name(self) -> dict[str, fx.Node]:
        """A node keeps its name in every graph derived from this one."""
        return {node.name: node for node in self.fx_graph.nodes}

    def clone(self) -> tuple[ModelGraph, dict[str, Any]]:
        """A copy whose `fx_graph`, and the returned tensor dict, may be mutated. Finish with `eliminate_dead_code`."""
        fx_graph = fx.Graph()
        tensors = dict(self.tensors)
        fx_graph.output(fx_graph.graph_copy(self.fx_graph, {}))
        return replace(self, fx_graph=fx_graph, tensors=tensors), tensors

    def eliminate_dead_code(self) -> ModelGraph:
        """Remove unused nodes in place, and return a graph without the unused tensors and cached properties."""
        self.fx_graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        used_names = {node.target for node in self.fx_graph.find_nodes(op="get_attr", sort=False)}
        return replace(self, tensors={name: tensor for name, tensor in self.tensors.items() if name in used_names})

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> ModelGraph:
        """The same graph, with `tensors` replacing those of the same names."""
        return replace(self, tensors={**self.tensors, **{name: self.move_to_device(t) for name, t in tensors.items()}})

    def to(self, device: str) -> ModelGraph:
        """The same graph on `device`."""
        moved = replace(self, device=device)
        return moved.with_tensors({name: t for name, t in self.tensors.items() if isinstance(t, Tensor)})

    def move_to_device(self, tensor: Tensor) -> Tensor:
        """Move `tensor` to this graph's device, in the memory format that convolutions run fastest in."""
        layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(self.device, memory_format=layout)

    def bind_inputs(self, inputs: Inputs) -> Values:
        """The initial values for `run_nodes`."""
        return {node: self.move_to_device(tensor) for node, tensor in zip(self.inputs, inputs, strict=True)}

    def bind_tensors(self, tensors: Mapping[str, Tensor]) -> Values:
        """Values that override the stored tensors of the same names."""
        return {self._attribute_nodes[name]: tensor for name, tensor in tensors.items()}

    def get_value(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        return values[node] if node in values else self.tensors[str(node.target)]

    def evaluate_node(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """Compute one node from `values`. An entry for a `get_attr` node overrides that tensor."""
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: self.get_value(n, values))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self.device}
        return _OPERATOR_OVERRIDES.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]

    def run_nodes(self, values: Values, nodes: Sequence[fx.Node], hook: NodeHook | None = None) -> None:
        """Run `nodes`, updating `values` in place and freeing each value after its last use."""
        for node in nodes:
            if node not in values:
                values[node] = self.evaluate_node(node, values)
            if hook:
                hook(node, values)
            for source in self.last_uses[node]:
                del values[source]

    @cached_property
    def _attribute_nodes(self) -> dict[str, fx.Node]:
        return {str(node.target): node for node in self.fx_graph.find_nodes(op="get_attr")}

    def __call__(
        self, *inputs: Tensor, hook: NodeHook | None = None, tensors: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, ...]:
        """Run the graph. `tensors` override those of the same names."""
        values = self.bind_inputs(inputs) | self.bind_tensors(tensors or {})
        if hook:
            for node in self.inputs:
                hook(node, values)
        self.run_nodes(values, self.nodes, hook)
        return tuple(self.get_value(node, values) for node in self.outputs)

    @cached_property
    def shapes(self) -> dict[fx.Node, torch.Size]:
        """The shape, on the example inputs, of each float32 value that depends on the input data."""
        values = self.bind_inputs(self.example_inputs)
        shapes = {node: value.shape for node, value in values.items() if value.dtype == torch.float32}
        input_dependent = set(values)

        def record_shape(node: fx.Node, values: Values) -> None:
            if isinstance(values[node], Tensor | tuple | list) and input_dependent.intersection(node.all_input_nodes):
                input_dependent.add(node)
                if isinstance(values[node], Tensor) and values[node].dtype == torch.float32:
                    shapes[node] = values[node].shape

        with torch.no_grad():
            self.run_nodes(values, self.nodes, record_shape)
        return shapes

    def count_elements(self, node: fx.Node) -> float:
        """The element count of `node`'s value per sample, or 0 if it is not in `shapes`."""
        return self.shapes[node].numel() / len(self.example_inputs[0]) if node in self.shapes else 0.0


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by their schema names, with defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    explicit = {argument.name: value for argument, value in zip(schema, node.args, strict=False)} | dict(node.kwargs)
    return {argument.name: explicit.get(argument.name, argument.default_value) for argument in schema}


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run a large float32 product as a convolution: unlike PyTorch's BLAS, oneDNN uses AVX-512 on AMD too."""
    is_large = weight.ndim == 2 and weight.numel() >= _MIN_ONEDNN_WEIGHTS and x.shape[:-1].numel() >= _MIN_ONEDNN_ROWS
    is_large = is_large and (bias is None or bias.shape == weight.shape[:1])
    if not (is_large and _HAS_AVX512 and x.is_cpu and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    y = torch.conv2d(x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2), weight[:, :, None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


# For smaller products, the convolution's overhead outweighs its gain.
_MIN_ONEDNN_WEIGHTS, _MIN_ONEDNN_ROWS = 2**16, 64
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# A traced view assumes the memory format of the trace; reshape accepts any.
_OPERATOR_OVERRIDES: dict[object, Callable[..., Any]] = {
    torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    torch.ops.aten._unsafe_view.default: torch.ops.aten.reshape.default,
    torch.ops.aten.linear.default: _run_linear,
}


def get_axis_sizes(inputs: Sequence[Any], dynamic_axes: DynamicAxes) -> dict[str, int]:
    return {name: x.shape[axis] for x, axes in zip(inputs, dynamic_axes, strict=True) for axis, name in axes.items()}


def resize_inputs(inputs: Inputs, dynamic_axes: DynamicAxes, sizes: Mapping[str, int]) -> Inputs:
    """Crop or tile the named axes to `sizes`."""
    resized = list(inputs)
    for index, axes in enumerate(dynamic_axes):
        for axis, name in axes.items():
            if name in sizes:
                x = resized[index]
                resized[index] = x.index_select(axis, torch.arange(sizes[name], device=x.device) % x.shape[axis])
    return tuple(resized)


def count_length(inputs: Inputs) -> int:
    """The element count of one sample's largest input, as in `Dataset.lengths`."""
    return max(x[0].numel() for x in inputs)
