import numpy as np
import pytest

from onnxpress.compressor.data.image_processors import make_black_and_white
from onnxpress.runtime.data.dataset import Batch, make_array_dataset
from onnxpress.runtime.data.perturbation import (
    create_perturbations,
    find_pixel_range,
    list_mixed_indices,
    mix_perturbations,
    perturb_dataset,
)
from onnxpress.runtime.data.preprocessing import Preprocessing


def perturb_all(inputs, preprocessing=None):
    dataset = make_array_dataset((None,) * len(inputs), Batch(inputs))
    perturbations = create_perturbations(dataset, find_pixel_range(dataset, make_black_and_white(preprocessing, None)))
    return [perturb_dataset(dataset, x).read_head(1000).inputs for x in perturbations]


def test_features_are_doubled_and_shifted_but_masks_and_integers_are_not():
    generator = np.random.default_rng(0)
    x = generator.normal([0, 2020], [1, 5], (1000, 2))
    others = generator.integers(9, size=(1000, 2)), generator.choice([0.0, 1.0], (1000, 2)), np.full((1000, 2), -np.inf)
    scaled, shifted = perturb_all((x, *others))
    assert scaled[0][:, 0] == pytest.approx(2 * x[:, 0])
    assert (scaled[0][:, 1].std(), scaled[0][:, 1].min()) == pytest.approx((2 * x[:, 1].std(), x[:, 1].min()))
    assert np.abs(shifted[0] - x).mean(0) == pytest.approx([1, 5], rel=0.1)
    assert (shifted[0] - x).mean(0) == pytest.approx(0, abs=0.1)
    assert all(np.array_equal(*pair) for pair in zip([*scaled[1:], *shifted[1:]], others * 2, strict=True))


def test_images_stay_within_the_pixel_range():
    preprocessing = Preprocessing((1, 1, 2), mean=(0.5,), std=(0.5,))
    (scaled,), _ = perturb_all((preprocessing.normalize(np.array([[[[51, 204]]]], np.uint8)),), preprocessing)
    assert scaled.ravel() == pytest.approx([-0.2, 1.0])


def test_mixing_perturbs_every_eighth_sample_whatever_the_batch():
    x = np.random.default_rng(0).normal(size=(32, 3))
    dataset = make_array_dataset((None,), Batch((x,)))
    mixed = mix_perturbations(dataset, create_perturbations(dataset, None))
    (actual,) = mixed.read_head(32).inputs
    assert np.flatnonzero((actual != x).any(1)).tolist() == list_mixed_indices(dataset).tolist() == [7, 15, 23, 31]
    assert np.array_equal(mixed.read(np.array([15, 3])).inputs[0], actual[[15, 3]])


def test_normalized_images_are_recognized_by_their_levels():
    preprocessing = Preprocessing((3, 128, 128), mean=(0.4, 0.5, 0.6), std=(0.2,))
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 128, 128), dtype=np.uint8)
    full, dark = (make_array_dataset((None,), Batch((preprocessing.normalize(x),))) for x in (pixels, pixels // 2))
    assert np.array_equal(find_pixel_range(full, None), preprocessing.make_black_and_white()[:, :, :1, :1])
    assert find_pixel_range(dark, None) is None
