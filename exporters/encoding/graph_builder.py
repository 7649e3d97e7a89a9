"""Builds ONNX subgraphs from constants, and measures their serialized size."""

import itertools
import string
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

_MAX_SHARED_BYTES = 64  # Shapes and scalars repeat; larger constants rarely do, and are not worth hashing.


class GraphBuilder:
    """Nodes and initializers under construction. Small constants are deduplicated."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._shared: dict[Hashable, ir.Value] = {}

    @property
    def values(self) -> list[ir.Value]:
        return [*self.initializers, *(value for node in self.nodes for value in node.outputs)]

    def add_node(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: ir.Value | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        self.nodes.append(ir.node(op_type, inputs, attributes, num_outputs=output_count))
        return self.nodes[-1].outputs

    def add_cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.add_node("Cast", value, to=int(dtype))

    def add_constant(self, values: Any, dtype: Any = None) -> ir.Value:
        array = np.asarray(values, dtype, order="C")
        if array.nbytes > _MAX_SHARED_BYTES:
            return self._add_initializer(ir.tensor(array))
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = (
                self.add_varints(array) if array.dtype == np.int64 else self._add_initializer(ir.tensor(array))
            )
        return self._shared[key]

    def add_shared[T: Hashable](self, add_value: Callable[[GraphBuilder, T], ir.Value], argument: T) -> ir.Value:
        """The result of ``add_value(self, argument)``, which is called only once for each argument."""
        if (key := (add_value, argument)) not in self._shared:
            self._shared[key] = add_value(self, argument)
        return self._shared[key]

    def add_int64(self, values: Any) -> ir.Value:
        """Add an int64 constant, such as a shape, an axis or a bound."""
        return self.add_constant(values, np.int64)

    def add_varints(self, array: np.ndarray) -> ir.Value:
        """Add an int64 constant stored as protobuf varints, in which a value below 128 takes one byte."""
        proto = onnx.helper.make_tensor("", onnx.TensorProto.INT64, array.shape, array.ravel())
        return self._add_initializer(ir.tensor(proto))

    def insert_into(self, graph: ir.Graph, names: Iterator[str]) -> None:
        """Add the nodes and initializers to `graph`, with `names` for those that have none, and sort it."""
        for value in self.values:
            value.name = value.name or next(names)
        for value in self.initializers:
            graph.register_initializer(value)
        graph.extend(self.nodes)
        graph.sort()

    def count_bytes(self, name_length: int) -> int:
        """The serialized size of the nodes and initializers, if every value's name has `name_length` characters."""
        for value in self.values:
            value.name = "x" * name_length
        graph = onnx.GraphProto()
        graph.node.extend(ir.to_proto(node) for node in self.nodes)
        graph.initializer.extend(ir.to_proto(value.const_value) for value in self.initializers if value.const_value)
        return graph.ByteSize()

    def _add_initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        self.initializers.append(ir.Value(const_value=tensor, type=ir.TensorType(tensor.dtype)))
        return self.initializers[-1]


def generate_short_names(taken: Container[str | None]) -> Iterator[str]:
    """Identifiers not in `taken`, shortest first. Each value's name is stored at least twice."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_letters, repeat=length):
            if (name := "".join(letters)) not in taken:
                yield name
