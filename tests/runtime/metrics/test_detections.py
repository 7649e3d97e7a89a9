import numpy as np
import pytest

from onnxpress.runtime.metrics.evaluation import MetricAccumulator
from onnxpress.runtime.metrics.kind_inference import infer_output_kinds, refine_kind

DETECTIONS = np.array([[0, 0, 2, 2, 0.8, 1], [5, 5, 9, 9, 0.6, 2]])


def measure(kind, output, reference):
    accumulator = MetricAccumulator(kind)
    accumulator.add(np.array(output, float), reference, None)
    return {key: estimate.value for key, estimate in accumulator.compute_metrics().items()}


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (DETECTIONS[::-1], 0),
        (DETECTIONS[:1], 100 * 0.36 / 1.64),
        (DETECTIONS[:0], 100),
        ([[0, 0, 2, 2, 0.8, 3], DETECTIONS[1]], 64),
        ([[0, 0, 2, 1, 0.8, 1], DETECTIONS[1]], 32),
        ([*DETECTIONS, DETECTIONS[1]], 100 * 0.36 / 2.36),
    ],
)
def test_detections_are_matched_by_class_and_overlap(output, error):
    assert measure("ranked_detections", output, DETECTIONS)["detection_error"] == pytest.approx(error)


def test_detector_is_recognized_by_its_output_names():
    outputs = {"boxes": np.ones((3, 4)), "labels": np.ones(3, int), "scores": np.ones(3)}
    assert [*infer_output_kinds(outputs, None, {}).values()] == ["boxes", "box_classes", "ranked_detections"]


def test_rows_of_a_set_are_matched_in_any_order():
    rows = np.random.default_rng(0).normal(size=(10, 3))
    assert measure("row_set", rows[:0:-1], rows) == {"relative_error": 0, "unmatched": 10, "tail_error": 0}
    assert measure("row_set", rows[:0], rows) == {"unmatched": 100}


@pytest.mark.parametrize(
    ("kind", "axes", "expected"),
    [
        ("values", "batch static dynamic dynamic", "values"),
        ("values", "batch static dynamic", "channels_first_values"),
        ("values", "static batch static", "channels_last_values"),
        ("values", "batch dynamic dynamic", "pooled_values"),
        ("scores", "batch dynamic static", "token_scores"),
        ("binary_scores", "batch dynamic", "pooled_binary_scores"),
        ("integers", "data", "row_set"),
        ("values", "data", "row_set"),
        ("values", "batch static data", "signal"),
    ],
)
def test_channels_lie_along_a_static_axis(kind, axes, expected):
    assert refine_kind(kind, axes.split()) == expected
