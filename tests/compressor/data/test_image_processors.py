import re

import numpy as np
import pytest
import timm
import transformers
from PIL import Image
from transformers.models.auto import image_processing_auto, modeling_auto

from onnxpress.compressor.data.image_processors import ImagePipeline, describe_timm_transform
from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.processors import create_processor, describe_processor
from onnxpress.compressor.data.sources import convert_source, open_data
from onnxpress.runtime.metadata import Metadata, Processor
from onnxpress.runtime.tensor_spec import TensorSpec

TASKS = [name for name in vars(modeling_auto) if re.match("MODEL_FOR_.*(IMAGE_CLASS|SEGMENT|DETECT).*_NAMES", name)]
MODEL_TYPES = {model_type for task in TASKS for model_type in getattr(modeling_auto, task)} - {"timm_wrapper"}
PROCESSORS = sorted(
    {
        backends.get("torchvision") or backends["pil"]
        for model_type, backends in image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.items()
        if model_type in MODEL_TYPES
    }
)
REFUSED = ["ImageGPTImageProcessor", "Siglip2ImageProcessor"]
IMAGE = Image.fromarray(np.random.default_rng(1).integers(256, size=(75, 131, 3), dtype=np.uint8))


def read_as_eval_does(tmp_path, pipeline):
    """Through a file's metadata, from an image file."""
    IMAGE.save(tmp_path / "a.png")
    known = Metadata.from_properties(
        Metadata(preprocessing=pipeline.recipe, processor=pipeline.processor).to_properties()
    )
    source = open_data(tmp_path, ["x"], 1, InputOptions(), known)
    specs = [TensorSpec("x", "float32", (None,) * 4)]
    return convert_source(source, specs, known.preprocessing, known.processor).read_head(1).inputs[0]


@pytest.mark.parametrize("name", PROCESSORS)
def test_input_equals_the_pixel_values_of_every_registered_processor(tmp_path, name):
    processor = getattr(transformers, name)()
    if name in REFUSED:
        with pytest.raises(ValueError, match=name):
            ImagePipeline.probe(describe_processor(processor), InputOptions())
        return
    actual = read_as_eval_does(tmp_path, ImagePipeline.probe(describe_processor(processor), InputOptions()))
    np.testing.assert_allclose(actual, processor(IMAGE, return_tensors="pt")["pixel_values"], atol=1e-3)


@pytest.mark.parametrize(("name", "has_recipe"), [("ViT", True), ("CLIP", True), ("MobileViT", False), ("Detr", False)])
def test_recipe_is_recorded_only_if_it_reproduces_the_processor(name, has_recipe):
    pipeline = ImagePipeline.probe(describe_processor(getattr(transformers, f"{name}ImageProcessor")()), InputOptions())
    assert bool(pipeline.recipe) == has_recipe


@pytest.mark.parametrize(("crop_pct", "crop_mode"), [(0.875, "center"), (1.3, "center"), (0.9, "border")])
def test_input_equals_timm(tmp_path, crop_pct, crop_mode):
    config = timm.data.resolve_data_config({"input_size": (3, 48, 48), "crop_pct": crop_pct, "crop_mode": crop_mode})
    actual = read_as_eval_does(tmp_path, ImagePipeline.probe(describe_timm_transform(config), InputOptions()))
    np.testing.assert_allclose(actual[0], timm.data.create_transform(**config)(IMAGE), atol=1e-3)


def test_overrides_reach_the_processor(tmp_path):
    options = InputOptions(shape=(1, 3, 60, 80), mean=[0.0], std=[0.5])
    pipeline = ImagePipeline.probe(describe_processor(transformers.DetrImageProcessor()), options)
    actual = read_as_eval_does(tmp_path, pipeline)
    assert (min(actual.shape[2:]), actual.min() >= 0, actual.max() > 1.5) == (57, True, True)


def test_recorded_type_must_be_a_processor():
    with pytest.raises(ValueError, match="no image processor or feature extractor named AutoModel"):
        create_processor(Processor("AutoModel", {}))
