"""A file's graph after onnxruntime's load-time optimizations, and its size on disk."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.temporary_files import create_temporary_directory


@dataclass(frozen=True)
class OptimizedGraph:
    """A file's graph as it runs on this machine's CPU."""

    operators: Counter[str]
    weight_bytes: int
    unfolded_node_count: int  # Nodes with only constant inputs, such as decoders that were not folded.


def load_optimized_graph(path: str | Path) -> OptimizedGraph:
    """Load the file with default optimizations, and summarize the resulting graph."""
    with create_temporary_directory() as directory:
        optimized = directory / "optimized.onnx"
        Session(path, optimized_path=optimized)
        graph = onnx.load(optimized, load_external_data=False).graph
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    unfolded = []
    for node in (node for node in graph.node if node.input and set(node.input) <= constants):
        if node.op_type == "Cast":  # The CPU provider inserts these around float16 values, after constant folding.
            constants.update(node.output)
        else:
            unfolded.append(node)
    return OptimizedGraph(
        Counter(n.op_type for n in graph.node), sum(map(count_tensor_bytes, graph.initializer)), len(unfolded)
    )


def count_tensor_bytes(tensor: onnx.TensorProto) -> int:
    """The in-memory size of an initializer."""
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def count_file_bytes(path: Path) -> int:
    """The size on disk of a file, including its external data."""
    weights = onnx.load(path, load_external_data=False).graph.initializer
    external_files = {entry.value for tensor in weights for entry in tensor.external_data if entry.key == "location"}
    return sum(file.stat().st_size for file in [path, *(path.parent / name for name in external_files)])
