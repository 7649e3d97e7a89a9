import re

import numpy as np
import pytest
from PIL import Image

from onnxpress.runtime.data.class_order import infer_classes
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.data.images import ImageDirectory, list_image_suffixes
from onnxpress.runtime.data.preprocessing import Preprocessing

SMALL = Preprocessing((3, 4, 4))


def open_images(path, preprocessing=SMALL):
    return ImageDirectory(FileListing.scan(path, list_image_suffixes())).to_dataset(preprocessing.crop)


def save_image(path, colour=(200, 200, 200), mode="RGB", size=(6, 5)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path)


def test_every_image_mode_loads_and_other_files_are_skipped(tmp_path):
    for name, mode in {"a.JPG": "RGB", "b.png": "L", "c.gif": "P", "d.png": "RGBA", "e.tiff": "CMYK"}.items():
        save_image(tmp_path / name, (204, 204, 204), mode)
    Image.fromarray(np.full((5, 5), 204 * 257, np.uint16)).save(tmp_path / "f.png")
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "._a.jpg").write_text("not an image")
    Image.fromarray(np.full((5, 5), 0.8, np.float32)).save(tmp_path / "g.tif")
    Image.fromarray(np.full((5, 5), 204 * 257, np.uint16)).save(tmp_path / "h.pgm")
    save_image(tmp_path / "i.jfif", (204, 204, 204))
    dataset = open_images(tmp_path)
    np.testing.assert_allclose(dataset.read_head(99).inputs[0], np.full((9, 3, 4, 4), 204), atol=1)
    assert re.match(r"2 hidden .* \(1 \.jpg, 1 \.txt\)", dataset.notes[0])


def test_exif_rotation_is_applied(tmp_path):
    image, exif = Image.fromarray(np.array([[0, 255]], np.uint8)), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    (pixels,) = open_images(tmp_path, Preprocessing((1, 2, 1))).read_head(1).inputs
    assert pixels.ravel().tolist() == [0, 255]


def test_subset_of_classes_gets_the_models_indices(tmp_path):
    for name in ("Dog", "ant"):
        save_image(tmp_path / name / "a.png")
    assert open_images(tmp_path).encode_labels(["cat", "bee", "ant", "dog"]).read_head(2).labels.tolist() == [
        3,
        2,
    ]
    assert [*map(open_images(tmp_path).string_labels.list_class_orders, (2, 4))] == [[("Dog", "ant")], []]
    with pytest.raises(ValueError, match=r"Dog in .* is not one of the model's classes"):
        open_images(tmp_path).encode_labels(["cat", "ant"])


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("sort_key", [int, str])
def test_numeric_directories_take_the_order_that_the_model_predicts(tmp_path, first, sort_key):
    order = tuple(sorted(map(str, range(first, first + 12)), key=sort_key))
    for index, name in enumerate(order):
        save_image(tmp_path / name / "a.png", (index,) * 3)
    assert infer_classes(open_images(tmp_path), 12, lambda inputs: inputs[0].max()) == order
    with pytest.raises(ValueError, match=r"may be in the order .* give --classes"):
        infer_classes(open_images(tmp_path), 12, lambda inputs: 5)


@pytest.mark.parametrize("directories", [["train/ants", "val/ants"], ["Train", "Test"], ["train/ants", "extra/ants"]])
def test_split_directories_are_not_classes(tmp_path, directories):
    for name in directories:
        save_image(tmp_path / name / "a.png")
    with pytest.raises(ValueError, match=r"splits of a dataset, not classes; give .*rain"):
        open_images(tmp_path)


def test_class_may_be_named_train(tmp_path):
    for name in ("bus", "train"):
        save_image(tmp_path / name / "a.png")
    assert open_images(tmp_path).string_labels.distinct == ["bus", "train"]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_image_without_a_white_level_is_rejected(tmp_path, dtype):
    Image.fromarray(np.full((5, 5), 300, dtype)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif holds .* white level"):
        open_images(tmp_path).read_head(1)


def test_corrupt_image_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        open_images(tmp_path).read_head(1)


@pytest.mark.parametrize("size", [(50, 37), (41, 90), (20, 20)])
@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_preprocessing_matches_timm(size, crop_mode):
    from timm.data import create_transform

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    reference = create_transform(
        (3, 24, 24), crop_pct=0.875, crop_mode=crop_mode, interpolation="bicubic", mean=mean, std=std
    )
    actual = Preprocessing((3, 24, 24), mean, std, 0.875, crop_mode, "bicubic")
    np.testing.assert_allclose(actual.normalize(actual.crop(image)[None])[0], reference(image), atol=1e-5)
