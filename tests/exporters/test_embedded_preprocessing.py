import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from onnxpress.exporters.embedded_preprocessing import check_embeddable, embed_preprocessing
from onnxpress.exporters.serialization import SerializedModel
from onnxpress.runtime.data.preprocessing import Preprocessing

NORMALIZATION = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}


@pytest.mark.parametrize(
    "recipe",
    [
        Preprocessing((3, 32, 32), crop_share=0.875, interpolation="bicubic", **NORMALIZATION),
        Preprocessing((3, 24, 40), crop_share=0.9, rounds_crop_down=True, **NORMALIZATION),
        Preprocessing((3, 32, 32), crop_mode="border", **NORMALIZATION),
        Preprocessing((1, 20, 28), crop_mode="squash"),
    ],
)
def test_graph_equals_the_recipe_within_rounding(recipe):
    shape = ", ".join(map(str, recipe.shape))
    text = f'<ir_version: 10, opset_import: ["": 18]> g (float[N, {shape}] x) => (float[N, {shape}] y) {{ y = Neg(x) }}'
    model = embed_preprocessing(SerializedModel(onnx.parser.parse_model(text).SerializeToString(), {}), recipe)
    onnx.checker.check_model(model.model_bytes, full_check=True)
    session, generator = onnxruntime.InferenceSession(model.model_bytes), np.random.default_rng(0)
    for size in [(36, 36), (101, 67), (45, 150), (13, 17), (300, 299)]:
        image = Image.fromarray(generator.integers(40, 216, (*size, 3), np.uint8))
        (actual,) = session.run(None, {"x": np.stack([recipe.convert_to_pixels(image)] * 2)})
        levels = np.abs(actual + recipe.normalize(recipe.crop(image)[None])) * 255 * np.reshape(recipe.std, (-1, 1, 1))
        assert levels.max() < 1.6, size


@pytest.mark.parametrize("recipe", [None, Preprocessing((784,)), Preprocessing((3, 8, 8), interpolation="lanczos")])
def test_recipe_that_no_graph_can_hold_is_refused(recipe):
    with pytest.raises(ValueError, match="--embed-preprocessing"):
        check_embeddable(recipe, 1)
