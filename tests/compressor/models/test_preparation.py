import numpy as np
import pytest
import torch
from torch import nn

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.models.loading import LoadedModel, load_model
from onnxpress.compressor.models.preparation import prepare_model
from onnxpress.compressor.presets import DEFAULT_PRESET, OCR_PRESET
from tests.fixtures.models import FunctionModel


def prepare(values, **options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(values[0].size, 2))
    return prepare_model(load_model(model), values.astype(np.uint8), InputOptions(**options), None, 0)


@pytest.mark.parametrize(
    ("shape", "top", "options", "expected"),
    [((32,), 1, {}, 1), ((8, 4), 1, {}, 1), ((784,), 255, {}, 1), ((9, 9), 255, {}, 1), ((32,), 51, {"std": [1]}, 0.2)],
)
def test_uint8_flags_keep_their_values_and_pixels_are_scaled(shape, top, options, expected):
    assert prepare(np.full((8, *shape), top), **options).example_inputs[0].max() == pytest.approx(expected)


@pytest.mark.parametrize(("shape", "top"), [((32,), 255), ((8, 8), 6)])
def test_uint8_counts_are_ambiguous(shape, top):
    with pytest.raises(ValueError, match="may be pixels or features"):
        prepare(np.full((8, *shape), top))


@pytest.mark.parametrize(("shape", "expected"), [((8, 1, 4, 6), OCR_PRESET), ((8, 4, 6), DEFAULT_PRESET)])
def test_image_model_with_scores_for_each_frame_reads_lines(shape, expected):
    model = FunctionModel(lambda self, x: x.reshape(-1, 4, 6).softmax(2))
    assert prepare_model(LoadedModel(model), torch.randn(shape), InputOptions(), None, 0).preset is expected
