import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from onnxpress.exporters.encoding.entropy_decoder import add_unpacking
from onnxpress.exporters.encoding.entropy_encoder import SparseCodes, TupleCodes, compute_total_entropy, pack_codes
from onnxpress.exporters.encoding.graph_builder import GraphBuilder
from onnxpress.runtime.inference.optimized_graph import load_optimized_graph
from tests.fixtures.decoders import serialize_graph


def serialize_decoder(codes):
    builder = GraphBuilder()
    return serialize_graph(builder, [add_unpacking(builder, pack_codes(codes), codes.shape)], [codes])


def assert_round_trip(codes):
    file = serialize_decoder(codes)
    onnx.checker.check_model(file, full_check=True)
    (decoded,) = onnxruntime.InferenceSession(file).run(None, {})
    np.testing.assert_array_equal(decoded, codes, strict=True)


def make_gaussian_codes(count, deviation):
    return np.random.default_rng(0).normal(0, deviation, count).round().astype(np.int8)


@given(hnp.arrays(st.sampled_from([np.int8, np.uint8, np.int32]), hnp.array_shapes(min_side=0, max_side=40)))
def test_any_small_array_round_trips(codes):
    assert_round_trip(codes)


@given(
    dtype=st.sampled_from([np.int8, np.uint8, np.int32]),
    count=st.integers(1, 150_000),
    distinct=st.sampled_from([1, 2, 3, 5, 16, 17, 100, 256, 2048, 100_000]),
    skew=st.sampled_from([0, 0.5, 1, 2, 4, 9]),
    seed=st.integers(0, 2**32),
)
def test_any_distribution_round_trips(dtype, count, distinct, skew, seed):
    generator = np.random.default_rng(seed)
    alphabet = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, distinct, dtype, endpoint=True)
    odds = np.arange(1.0, distinct + 1) ** -skew
    assert_round_trip(generator.choice(alphabet, count, p=odds / odds.sum()))


@pytest.mark.parametrize(
    ("deviation", "ratio"), [(0.42, 1.08), (0.9, 1.05), (1.9, 1.05), (3.8, 1.05)], ids=["1 bit", "2", "3", "4"]
)
def test_independent_codes_pack_close_to_their_entropy_and_fold(deviation, ratio, tmp_path):
    codes = make_gaussian_codes(1_000_003, deviation)
    (tmp_path / "codes.onnx").write_bytes(serialize_decoder(codes))
    assert (tmp_path / "codes.onnx").stat().st_size <= ratio * compute_total_entropy(np.unique_counts(codes).counts) / 8
    assert set(load_optimized_graph(tmp_path / "codes.onnx").operators) <= {"Identity"}
    assert_round_trip(codes)


@pytest.mark.parametrize("first_gap", [0, 254, 255, 256, 510, 511, 100_000])
def test_sparse_codes_round_trip_with_gaps_of_any_length(first_gap):
    codes = np.concatenate([np.zeros(first_gap, np.int8), [-3], make_gaussian_codes(200_000, 0.22)], dtype=np.int8)
    assert isinstance(pack_codes(codes), SparseCodes)
    assert_round_trip(codes)


def test_uniform_codes_are_bit_packed():
    packed = pack_codes(np.random.default_rng(0).integers(0, 16, 10_000).astype(np.uint8))
    assert isinstance(packed, TupleCodes)
    assert (packed.extra_bits, packed.prefix_symbols.nbytes) == (None, 5_000)


def test_incompressible_codes_do_not_grow():
    codes = np.random.default_rng(0).integers(-128, 128, 10_000).astype(np.int8)
    assert len(serialize_decoder(codes)) < codes.nbytes + 100
