import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxpress.compressor.root_finding import Bracket, Trial, bisect_log_scale


def make_bracket(*trials):
    return Bracket(0.8, tuple(Trial(*trial) for trial in trials))


def test_bisection_returns_a_point_just_past_the_threshold():
    assert 0.3 <= bisect_log_scale(lambda x: x >= 0.3, 1e-6, 1e6, 20) < 0.30001


def test_bracket_ends_are_the_largest_pass_and_the_smallest_failure():
    bracket = make_bracket((1, 0.1), (9, 5.0), (2, 1.0), (4, 1.5), (6, math.nan))
    assert (bracket.lower, bracket.upper) == ((2, 1.0), (4, 1.5))


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([(1, 0.4)], 2.0),
        ([(1, 1.6)], 0.5),
        ([(1, 0.0)], 8.0),
        ([(1, 20.0)], 0.1),
        ([(1, math.inf)], 0.03),
        ([(1, math.nan)], 0.03),
        ([(2, 1.6), (1, 1.6)], 0.25),
        ([(1, 0.2), (5, 1.4)], 3.0),
        ([(1, 0.1), (4, 1e4)], 2.0),
    ],
    ids=["up", "down", "clamped", "quadratic", "infinite", "nan", "stalled", "false position", "bisection"],
)
def test_proposal_follows_the_rule_for_its_case(trials, expected):
    assert make_bracket(*trials).propose() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([(1, 1.1)], False),
        ([(1, 0.4)], False),
        ([(1, 0.6)], True),
        ([(1, 0.1), (1.2, 9)], True),
        ([(1, 0.1), (2, 9)], False),
    ],
)
def test_convergence_needs_a_close_pass_or_a_narrow_bracket(trials, expected):
    assert make_bracket(*trials).has_converged(0.5) == expected


@given(root=st.floats(0.02, 50), power=st.floats(0.7, 2))
def test_search_stays_inside_its_bracket_and_converges_on_power_laws(root, power):
    bracket, x = Bracket(0.8), 1.0
    for _ in range(7):
        bracket = bracket.add(x, (x / root) ** power)
        if bracket.has_converged(0.5):
            break
        x = bracket.propose()
        assert (bracket.lower.x if bracket.lower else 0) < x < (bracket.upper.x if bracket.upper else math.inf)
    assert 0.6 * 0.5 ** (1 / power) * root < bracket.lower.x <= root
