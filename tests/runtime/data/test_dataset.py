import numpy as np
import pytest

from onnxpress.compressor.data.sources import convert_source
from onnxpress.runtime.data.arrays import read_arrays
from onnxpress.runtime.data.dataset import Batch, convert_to_input_specs, make_array_dataset
from onnxpress.runtime.tensor_spec import TensorSpec

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def convert_array(array, dtype, shape):
    specs = [TensorSpec("x", dtype, (None, *shape))]
    return (
        convert_source(make_array_dataset((None,), Batch((array,))), specs, None, None).read_head(len(array)).inputs[0]
    )


def test_arrays_are_matched_to_inputs_by_name(tmp_path):
    np.savez(tmp_path / "d.npz", b=-X, Labels=np.arange(4), ids=np.zeros(4), a=X)
    specs = [TensorSpec(name, "float32", (None, 3)) for name in "ab"]
    batch = convert_to_input_specs(
        make_array_dataset(*read_arrays(tmp_path / "d.npz", ["a", "b"])), specs, None
    ).read_head(4)
    np.testing.assert_array_equal(batch.inputs, [X, -X])
    assert batch.labels.tolist() == [0, 1, 2, 3]


def test_y_is_an_input_if_the_model_has_that_argument(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=X)
    dataset = make_array_dataset(*read_arrays(tmp_path / "d.npz", ["x", "y"]))
    assert (dataset.input_names, dataset.read_head(1).labels) == (("x", "y"), None)


def test_floats_keep_their_values():
    np.testing.assert_array_equal(convert_array(X.astype(np.float64), "float32", (3,)), X, strict=True)


def test_uint8_images_are_scaled_and_transposed():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    np.testing.assert_allclose(
        convert_array(pixels, "float32", (3, 5, 6)), pixels.transpose(0, 3, 1, 2) / 255, rtol=1e-6
    )
    np.testing.assert_allclose(
        convert_array(pixels[..., 0], "float32", (1, 5, 6))[:, 0], pixels[..., 0] / 255, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("array", "dtype", "message"),
    [(X[:, :2], "float32", r"float32\[2\], but"), (X, "int64", "takes x: int64"), (X * np.nan, "float32", "NaN")],
)
def test_mismatched_data_is_rejected(array, dtype, message):
    with pytest.raises(ValueError, match=message):
        convert_array(array, dtype, (3,))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": np.arange(3)}, "one row per sample"),
        ({"x": X[:0]}, "no samples"),
        ({"y": X}, "no inputs"),
        ({"x": np.array(["a"])}, "must hold numbers"),
        ({"x": np.array([{}])}, "Python objects"),
    ],
)
def test_unusable_files_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        make_array_dataset(*read_arrays(tmp_path / "d.npz", ["x"]))


def test_truncated_file_is_rejected(tmp_path):
    np.savez(tmp_path / "d.npz", x=X)
    (tmp_path / "d.npz").write_bytes((tmp_path / "d.npz").read_bytes()[:100])
    with pytest.raises(ValueError, match="cannot read"):
        make_array_dataset(*read_arrays(tmp_path / "d.npz", ["x"]))
