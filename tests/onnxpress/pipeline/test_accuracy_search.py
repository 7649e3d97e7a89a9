from types import SimpleNamespace

import pytest

from onnxpress.pipeline.accuracy_search import TARGET_LOSS, search_for_accuracy


class FakeBuilder:
    """A builder, plan and allocation in one. The weights' loss is the distortion, but at least `min_loss`."""

    def __init__(self, min_loss=0.0, activation_loss=0.0, is_variable_rate=True):
        self.min_loss, self.is_variable_rate = min_loss, is_variable_rate
        self.int8_plan, self.allocation = SimpleNamespace(loss=activation_loss), self
        self.build_count = 0

    def allocate_all_layers(self, *_):
        return self

    select_for_loss = plan_quantization = allocate_all_layers

    def predict_loss(self, distortion):
        return max(distortion, self.min_loss)

    find_distortion_for_loss = predict_loss

    def build_quantized(self, plan, distortion):
        self.build_count += 1
        serialized = bytes(int(1000 / max(distortion, 1e-3)))
        return SimpleNamespace(serialized=serialized, distortion=distortion, int8_plan=self.int8_plan)


def search(builder, compute_loss, is_expired=lambda: False, min_accepted_loss=0.6):
    return search_for_accuracy(builder, lambda file: compute_loss(file.distortion), 1, min_accepted_loss, is_expired)


@pytest.mark.parametrize("power", [1, 2])
def test_search_continues_from_full_precision_while_the_bound_allows(power):
    best = search(FakeBuilder(1.0, 0.2), lambda distortion: 0.55 * distortion**power)
    assert 0.7 < 0.55 * best.distortion**power <= 1


def test_search_interpolates_between_a_pass_and_a_failure():
    best = search(FakeBuilder(0.0, 0.19), lambda distortion: 3.2 * distortion, min_accepted_loss=0.8)
    assert 3.2 * best.distortion == pytest.approx(TARGET_LOSS, abs=0.01)


def test_second_trial_corrects_only_the_weights_part_of_the_loss():
    builder = FakeBuilder(activation_loss=0.15)
    best = search(builder, lambda distortion: 0.15 + 3.5 * distortion)
    assert 0.15 + 3.5 * best.distortion == pytest.approx(TARGET_LOSS)
    assert builder.build_count == 2


@pytest.mark.parametrize(("min_accepted_loss", "expected_loss"), [(0.6, 0.75 * TARGET_LOSS), (0.8, TARGET_LOSS)])
def test_search_continues_below_the_min_accepted_loss(min_accepted_loss, expected_loss):
    best = search(FakeBuilder(), lambda distortion: 0.75 * distortion, min_accepted_loss=min_accepted_loss)
    assert 0.75 * best.distortion == pytest.approx(expected_loss)


def test_search_returns_none_and_builds_a_saturated_file_once():
    builder = FakeBuilder(min_loss=5.0)
    assert search(builder, lambda distortion: 2.0) is None
    assert builder.build_count == 1


def test_search_keeps_a_passing_file_when_later_trials_fail():
    best = search(FakeBuilder(), lambda distortion: 0.1 if distortion < 0.9 else 50.0)
    assert best.distortion < 0.9


@pytest.mark.parametrize(("is_variable_rate", "is_expired"), [(False, False), (True, True)])
def test_search_stops_at_the_first_pass_without_rate_or_time(is_variable_rate, is_expired):
    builder = FakeBuilder(is_variable_rate=is_variable_rate)
    assert search(builder, lambda distortion: 0.01, lambda: is_expired)
    assert builder.build_count == 1
