import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from onnxpress.exporters.encoding import code_pool, folding_stages
from onnxpress.exporters.encoding.code_pool import ChunkedCodes, PoolingBuilder
from onnxpress.exporters.encoding.entropy_encoder import compute_total_entropy
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.decoders import serialize_graph


def pack_and_check(arrays):
    builder = PoolingBuilder()
    file = serialize_graph(builder, [builder.add_to_pool("codes", ChunkedCodes.from_array(x)) for x in arrays], arrays)
    onnx.checker.check_model(file, full_check=True)
    for decoded, codes in zip(onnxruntime.InferenceSession(file).run(None, {}), arrays, strict=True):
        np.testing.assert_array_equal(decoded, codes, strict=True)
    return file


def make_codes(shape, axis):
    """Gaussian codes whose deviation varies thirtyfold along `axis`."""
    generator = np.random.default_rng(0)
    deviations = generator.choice([0.1, 0.5, 3], [size if i == axis else 1 for i, size in enumerate(shape)])
    return generator.normal(0, deviations, shape).round().astype(np.int8)


@given(st.lists(hnp.arrays(np.int8, hnp.array_shapes(max_dims=4, max_side=12)), min_size=1, max_size=4))
def test_any_small_arrays_round_trip(arrays):
    pack_and_check(arrays)


@pytest.mark.parametrize(("shape", "axis"), [((1000, 777), 0), ((1000, 777), 1), ((512, 301, 9), 2)])
def test_classes_beat_one_table_along_any_axis_and_fold(shape, axis, tmp_path):
    codes = make_codes(shape, axis)
    (tmp_path / "m.onnx").write_bytes(file := pack_and_check([codes, make_codes((5, 3), 0), make_codes((130,), 0)]))
    assert len(file) < 0.85 * compute_total_entropy(np.unique_counts(codes).counts) / 8
    assert len(file) == pytest.approx(ChunkedCodes.from_array(codes).estimated_bytes, rel=0.1)
    assert set(load_optimized_graph(tmp_path / "m.onnx").operators) <= {"Identity"}


@pytest.mark.parametrize("stage_bytes", [1e4, 1e9])
def test_bounded_streams_and_groups_round_trip_and_fold_in_any_number_of_stages(stage_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(code_pool, "_MAX_STREAM_CHUNKS", 1500)
    monkeypatch.setattr(code_pool, "_MAX_GROUP_CHUNKS", 2000)
    monkeypatch.setattr(code_pool, "_MIN_PADDED_CHUNKS", 100)
    monkeypatch.setattr(folding_stages, "_STAGE_BYTES", stage_bytes)
    arrays = [make_codes(shape, 0) for shape in [(100, 777), (1000, 513), (5, 3), (300, 301), (400, 500)]]
    (tmp_path / "m.onnx").write_bytes(file := pack_and_check(arrays))
    operators = Counter(node.op_type for node in onnx.load_from_string(file).graph.node)
    assert operators["Concat"] == 4
    assert operators["If"] == (8 if stage_bytes == 1e4 else 0)
    assert set(load_optimized_graph(tmp_path / "m.onnx").operators) <= {"Identity"}


def test_decoder_memory_per_code_does_not_grow_with_the_array_count(monkeypatch):
    """onnxruntime copies each input of each node that it folds."""
    monkeypatch.setattr(code_pool, "_MAX_GROUP_CHUNKS", 512)

    def count_input_elements(array_count):
        file = pack_and_check([make_codes((128, 128), 0)] * array_count)
        graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(file)).graph
        sizes = {x.name: math.prod(dim.dim_value for dim in x.type.tensor_type.shape.dim) for x in graph.value_info}
        return sum(sizes.get(name, 0) for node in graph.node for name in node.input)

    assert 2 * 128 * 128 < count_input_elements(100) / 100 < 1.3 * count_input_elements(10) / 10
