import numpy as np
import pytest

from onnxpress.runtime.metrics.confidence_intervals import Estimate
from onnxpress.runtime.metrics.user_metric import UserMetricAccumulator


def estimate_metric(function, outputs, references, labels):
    accumulator = UserMetricAccumulator(function, ["y"])
    for indices in np.split(np.arange(len(labels))[::-1], 2):
        accumulator.add(indices, labels[indices], [outputs[indices]], [references[indices]])
    return accumulator.compute_estimates()


def test_drop_interval_is_paired():
    generator = np.random.default_rng(0)
    references = generator.normal(size=400)
    outputs = references - 0.1 + 0.02 * generator.normal(size=400)
    estimates = estimate_metric(lambda y, labels: y.mean(), outputs, references, np.zeros(400))
    assert estimates["value"].high - estimates["value"].low == pytest.approx(4 / 20, rel=0.2)
    assert estimates["drop"].high - estimates["drop"].low == pytest.approx(4 * 0.02 / 20, rel=0.2)
    assert estimates["drop"].value == pytest.approx(0.1, abs=0.005)


def test_metric_gets_the_rows_in_the_order_of_the_data():
    rows = np.arange(10)
    assert estimate_metric(lambda y, labels: y[-1] + labels[-1], rows, rows, rows)["value"].value == 18


def test_resamples_on_which_the_metric_is_undefined_are_skipped():
    labels = np.arange(20) == 0
    estimates = estimate_metric(lambda y, labels: y[labels].max(), np.ones(20), np.ones(20), labels)
    assert estimates["value"] == Estimate(1, 1, 1)


@pytest.mark.parametrize(
    ("function", "cause"), [(lambda y, labels: y["x"], "IndexError"), (lambda y, labels: np.nan, "finite")]
)
def test_faulty_metric_is_named(function, cause):
    with pytest.raises(ValueError, match=f"the metric.*{cause}"):
        estimate_metric(function, np.ones(4), np.ones(4), np.ones(4))
