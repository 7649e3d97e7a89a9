import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn

from onnxpress.compressor.calibration.activation_observer import ActivationQuantizationParams
from onnxpress.compressor.quantization.encodings import CompressedWeight, Scales, UniformEncoding
from onnxpress.exporters import verification
from onnxpress.exporters.targets.int8_partitioning import Int8Plan
from onnxpress.runtime.inference.session import Session
from tests.fixtures.models import trace_graph


def write_model(path, body, imports='"" : 21', result="float[N, 2]"):
    text = f"<ir_version: 10, opset_import: [{imports}]> g (float[N, 2] x) => ({result} y) {body}"
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_check_outputs_rejects_a_difference_from_pytorch(tmp_path):
    session, x = (
        Session(write_model(tmp_path / "m.onnx", "{ y = Neg(x) }")),
        [[np.ones((size, 2), np.float32)] for size in (1, 3)],
    )
    verification.check_outputs(session, x, lambda x: [-x])
    with pytest.raises(verification.CheckFailed, match=r"y differs by 0\.99%"):
        verification.check_outputs(session, x, lambda x: [-1.01 * x])
    verification.check_outputs(session, x, lambda x: [-1.01 * x], simulation=lambda x: [-x])
    with pytest.raises(verification.CheckFailed, match="differs"):
        verification.check_outputs(session, x, lambda x: [x], simulation=lambda x: [1.01 * x])


def test_check_outputs_covers_several_batch_sizes(tmp_path):
    session = Session(write_model(tmp_path / "m.onnx", "{ y = Identity(x) }"))
    with pytest.raises(verification.CheckFailed, match=r"shape \(3, 2\), y differs"):
        verification.check_outputs(
            session, [[np.ones((size, 2), np.float32)] for size in (1, 3)], lambda x: [x * len(x)]
        )


def test_check_folded_rejects_an_unfolded_decoder(tmp_path):
    body = "<int8[2] w = {1, 2}, float s = {0.5}> { d = DequantizeLinear(w, s) y = Add(x, d) }"
    plain = write_model(tmp_path / "plain.onnx", "{ y = Neg(x) }")
    with pytest.raises(verification.CheckFailed, match="unfolded"):
        verification.check_folded(write_model(tmp_path / "m.onnx", body), plain)


def test_check_portable_rejects_other_domains(tmp_path):
    path = write_model(tmp_path / "m.onnx", "{ y = com.microsoft.Gelu(x) }", '"" : 21, "com.microsoft" : 1')
    verification.check_format(path)
    with pytest.raises(verification.CheckFailed, match=r"com\.microsoft"):
        verification.check_portable(path)


def test_check_format_rejects_an_invalid_file(tmp_path):
    with pytest.raises(verification.CheckFailed, match="ONNX check"):
        verification.check_format(write_model(tmp_path / "m.onnx", "{ y = Neg(x) }", result="int64[N, 2]"))


def test_check_outputs_ignores_masked_positions_only(tmp_path):
    text = "g (float[N, 3, 2] x, int64[N, 3] mask) => (float[N, 3, 2] y) { y = Identity(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'), tmp_path / "m.onnx")
    session, batches = Session(tmp_path / "m.onnx"), [[np.ones((1, 3, 2), np.float32), np.array([[1, 1, 0]])]]
    verification.check_outputs(session, batches, lambda x, mask: [x * mask[:, :, None]], mask_index=1)
    with pytest.raises(verification.CheckFailed, match="differs"):
        verification.check_outputs(session, batches, lambda x, mask: [x * mask.flip(1)[:, :, None]], mask_index=1)


def test_int8_simulation_rounds_the_bias():
    model = nn.Linear(4, 2)
    model.bias.data = torch.tensor([0.3, -1.1])
    graph = trace_graph(model, torch.zeros(2, 4))
    weight = CompressedWeight(
        UniformEncoding(torch.zeros(2, 4, dtype=torch.int8)), Scales.from_lower_bounds(torch.ones(2), 0)
    )
    plan = Int8Plan(frozenset({"weight"}), {graph.inputs[0]: ActivationQuantizationParams(0.5, 0, 0.0)})
    assert verification.simulate_int8(graph, {"weight": weight}, plan)(torch.zeros(1, 4))[0].tolist() == [[0.5, -1.0]]
