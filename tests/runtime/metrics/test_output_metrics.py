import numpy as np
import pytest

from onnxpress.runtime.metrics import confidence_intervals
from onnxpress.runtime.metrics.confidence_intervals import Estimate
from onnxpress.runtime.metrics.evaluation import Accuracy, MetricAccumulator
from onnxpress.runtime.metrics.kind_inference import infer_output_kinds
from onnxpress.runtime.metrics.output_kinds import create_metric
from onnxpress.runtime.metrics.tolerances import compute_loss


def compute_metrics(kind, output, reference, labels=None):
    accumulator = MetricAccumulator(kind)
    accumulator.add(np.array(output), np.array(reference), None if labels is None else np.array(labels))
    return {name: estimate.value for name, estimate in accumulator.compute_metrics().items()}


@pytest.mark.parametrize(("kind", "form"), [("scores", np.log), ("probabilities", np.array)])
def test_class_score_metrics_match_their_definitions(kind, form):
    actual = compute_metrics(kind, form([[0.4, 0.6], [0.1, 0.9]]), form([[0.7, 0.3], [0.1, 0.9]]), [0, 1])
    kl = (0.7 * np.log(0.7 / 0.4) + 0.3 * np.log(0.3 / 0.6)) / 2
    expected = {"top1": 50, "reference_top1": 100, "drop": 50, "agreement": 50, "estimated_drop": 20, "kl": kl}
    worst_class = (0.3 * np.log(0.3 / 0.6) + 0.3) / 1.2, (0.7 * np.log(0.7 / 0.4) - 0.3) / 0.8
    expected |= {"tail_kl": 2 * kl, "class_kl": max(worst_class) / np.sqrt(2)}
    assert actual == pytest.approx(expected, rel=1e-3)


def test_relative_error_uses_the_worst_channel_and_ignores_offsets():
    reference = np.array([[100.0, 1001.0], [-100.0, 999.0]])
    assert compute_metrics("values", reference + 0.1, reference) == pytest.approx(
        {"relative_error": 10, "tail_error": 7.0711}, rel=1e-4
    )


def test_cosine_matches_its_definition():
    assert compute_metrics("embedding", [[2.0, 0.0], [0.0, 0.0]], [[1.0, 1.0], [0.0, 0.0]]) == pytest.approx(
        {"cosine": (0.5**0.5 + 1) / 2, "tail_cosine": 0.5**0.5}
    )


def test_label_outside_the_classes_is_rejected():
    with pytest.raises(ValueError, match="label 2"):
        compute_metrics("scores", [[0.0, 1.0]], [[0.0, 1.0]], [2])


def test_labels_identify_the_class_score_output():
    outputs = {"features": -np.eye(3), "logits": 2 * np.eye(3), "best": np.arange(3)}
    assert infer_output_kinds(outputs, np.arange(3), {}) == {
        "features": "values",
        "logits": "scores",
        "best": "integers",
    }
    assert infer_output_kinds({"y": np.eye(3)}, np.arange(3), {}) == {"y": "probabilities"}
    assert infer_output_kinds({"y": np.eye(3)}, np.arange(3) / 2, {}) == {"y": "values"}


def test_paired_interval_covers_the_true_drop():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        outcome = generator.choice(4, 500, p=[0.7, 0.03, 0.02, 0.25])
        drop = confidence_intervals.estimate_paired_drop(outcome <= 1, outcome % 2 == 0)
        covered += drop.low <= 1.0 <= drop.high
    assert 930 <= covered <= 980


def test_intervals_are_not_empty_without_disagreement():
    assert confidence_intervals.estimate_paired_drop(np.ones(50, bool), np.ones(50, bool)).high > 1
    assert confidence_intervals.estimate_percentage(np.ones(50, bool)).low < 95


def compute_file_loss(kind, output, reference):
    accumulator = MetricAccumulator(kind)
    accumulator.add(output, reference, None)
    return compute_loss(Accuracy(len(output), {"output": accumulator.compute_metrics()}))


def test_estimated_drop_of_a_few_agreeing_samples_has_a_wide_interval():
    accumulator = MetricAccumulator("scores")
    accumulator.add(np.eye(4), np.eye(4), None)
    drop = accumulator.compute_metrics()["estimated_drop"]
    assert (drop.value, drop.low) == (0, 0)
    assert drop.high > 40


@pytest.mark.parametrize(("sample_count", "student_t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_mean_interval_follows_student_t(sample_count, student_t):
    estimate = confidence_intervals.estimate_from_moments(0.0, sample_count - 1.0, sample_count)
    assert estimate.high == pytest.approx(student_t, rel=0.05)


def test_outlier_rows_do_not_hide_the_error_of_ordinary_rows():
    reference = np.random.default_rng(0).normal(size=(1000, 4))
    reference[::50] *= 1e4
    assert compute_metrics("values", reference + 0.5, reference)["relative_error"] == pytest.approx(50, rel=0.1)
    assert compute_file_loss("values", reference * 1.005, reference) < 1


@pytest.mark.parametrize(("kind", "error"), [("values", 0.2), ("embedding", 0.7)])
def test_a_few_bad_rows_exceed_the_tolerance_although_the_mean_does_not(kind, error):
    reference = np.random.default_rng(0).normal(size=(1000, 16))
    output = reference.copy()
    output[:10] += error
    metrics = {key: Estimate(x, x, x) for key, x in compute_metrics(kind, output, reference).items()}
    assert create_metric(kind).compute_mean_loss(metrics) < 1 < compute_file_loss(kind, output, reference)


def test_losing_a_rare_class_exceeds_the_tolerance_although_the_mean_does_not():
    logits = 7 * np.random.default_rng(0).normal(size=(5000, 1)) - 20
    metrics = compute_metrics("binary_scores", logits - 1, logits)
    assert (metrics["kl"] < 0.001, metrics["estimated_drop"] < 0.1) == (True, True)
    assert compute_file_loss("binary_scores", logits - 1, logits) > 3


def test_single_logit_equals_two_classes():
    generator = np.random.default_rng(0)
    output, reference, labels = generator.normal(size=(50, 1)), generator.normal(size=(50, 1)), np.arange(50) % 2
    expected = compute_metrics("scores", *(np.hstack([0 * y, y]) for y in (output, reference)), labels)
    assert compute_metrics("binary_scores", output, reference, labels) == pytest.approx(expected)
    probabilities = (1 / (1 + np.exp(-y)) for y in (output, reference))
    assert compute_metrics("binary_probabilities", *probabilities, labels) == pytest.approx(expected)


def test_segmentation_is_scored_per_pixel_without_the_ignored_ones():
    scores = np.moveaxis(np.eye(3)[[[[0, 1], [2, 2]]] * 2], -1, 1)
    assert compute_metrics("scores", scores, scores, [[[0, 1], [0, 255]]] * 2)["top1"] == pytest.approx(200 / 3)


def test_labels_overrule_an_estimated_drop_that_they_refute():
    estimates = {"estimated_drop": Estimate(0.8, 0.4, 1.2), "kl": Estimate(0, 0, 0), "class_kl": Estimate(0, 0, 0)}
    losses = [
        create_metric("scores").compute_drop_loss(estimates | {"drop": Estimate(x, x - 4, x + 4)}, 2) for x in (2, 4.5)
    ]
    assert losses == pytest.approx([0.5, 2.25])
    estimates["tail_kl"] = estimates["kl"]
    assert create_metric("scores").compute_loss(estimates | {"drop": Estimate(4.5, 0.5, 8.5)}) == 9
