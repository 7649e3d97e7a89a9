import numpy as np
import onnx_ir as ir
import pytest

from onnxpress.exporters.generative.serialization import serialize_graphs
from onnxpress.generative.output import stage_directory
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata

SIZE = 1001  # The tensors' bytes are no multiple of the alignment.


def build_sum(*arrays):
    x = ir.val("x", ir.DataType.FLOAT, [SIZE])
    weights = [ir.val(f"w{index}", const_value=ir.tensor(array)) for index, array in enumerate(arrays)]
    node = ir.node("Sum", [x, *weights], outputs=[ir.val("y", ir.DataType.FLOAT, [SIZE])])
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=weights, opset_imports={"": 21}, name="sum")
    return ir.Model(graph, ir_version=10)


@pytest.mark.parametrize(("limit_bytes", "external_count"), [(10**6, 1), (5000, 3)])
def test_common_and_oversized_weights_are_stored_once_as_external_data(
    tmp_path, monkeypatch, limit_bytes, external_count
):
    monkeypatch.setattr("onnxpress.exporters.generative.serialization.MAX_PROTOBUF_BYTES", limit_bytes)
    common, first, second = np.random.default_rng(0).random((3, SIZE), np.float32)
    graphs = {"onnx/a.onnx": build_sum(first, common), "onnx/b.onnx": build_sum(common, second)}
    files = serialize_graphs(graphs, dict.fromkeys(graphs, Metadata()))
    (external,) = [content for name, content in files.items() if name not in graphs]
    assert len(external) // common.nbytes == external_count
    assert sum(map(len, files.values())) // common.nbytes == 3
    with stage_directory(files, tmp_path / "model") as staged:
        for name, own in zip(graphs, (first, second), strict=True):
            np.testing.assert_allclose(Session(staged / name)([0 * own])[0], own + common)
