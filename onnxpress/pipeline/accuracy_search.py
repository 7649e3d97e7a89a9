"""The search for the smallest file within a loss bound: near-lossless, or `--max-drop`.

The sensitivity analysis predicts the loss only roughly. So the search varies the predicted loss that it requests, and
brackets the value at which the measured loss reaches the bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxpress.compressor.quantization.bit_allocation import MIN_DISTORTION
from onnxpress.compressor.root_finding import Bracket
from onnxpress.pipeline.candidate_builder import Candidate, CandidateBuilder, QuantizationPlan

ACTIVATION_LOSS_FRACTION = 0.6  # The part of the requested loss that int8 activations may use.
_MIN_WEIGHT_LOSS_FRACTION = 0.1  # The weights get this much even if forced int8 activations use more.
_SAME_FILE_TOLERANCE = 0.02  # Predictions this close give practically the same file, which is not built again.
_SATURATION_RATIO = 1.05  # A prediction this far above the request shows that `qmax` limits the precision.
_MAX_TRIALS = 7  # A trial can take minutes.
_MAX_TRIALS_AFTER_PASS = 5  # The limit once any trial has met the goal.
_TYPICAL_TRIALS = 3  # The limit once a trial has met it near the bound.
TARGET_LOSS = 0.88  # The measured loss to aim at, relative to the bound.


class _Evaluation(NamedTuple):
    candidate: Candidate
    predicted_loss: float
    measured_loss: float


def search_for_accuracy(
    builder: CandidateBuilder,
    measure_loss: Callable[[Candidate], float],
    expected_bound: float,
    min_accepted_loss: float,
    is_expired: Callable[[], bool],
) -> Candidate | None:
    """The smallest candidate found for which `measure_loss` is at most 1, if there is any.

    Under `--method int8` every quantized layer keeps its full precision, and the first passing candidate is taken.

    Args:
        expected_bound: The predicted loss at which `measure_loss` is initially assumed to reach 1.
        min_accepted_loss: A passing trial with at least this loss ends the search.
    """
    bracket = Bracket(TARGET_LOSS)
    request = TARGET_LOSS * expected_bound
    best, evaluation, is_saturated = None, None, False
    for _ in range(_MAX_TRIALS):
        evaluation = _evaluate(builder, request, measure_loss, evaluation)
        candidate, predicted_loss, loss = evaluation
        if loss <= 1:
            best = min(best or candidate, candidate, key=lambda passed: len(passed.serialized))
            # At full precision a little more loss saves many bytes, so the search goes on from the real prediction.
            max_request = bracket.upper.x if bracket.upper else math.inf
            is_saturated = _SATURATION_RATIO * request < predicted_loss < max_request
            request = predicted_loss if is_saturated else request
        bracket = bracket.add(request, loss)
        has_converged = bracket.has_converged(TARGET_LOSS if is_saturated else min_accepted_loss)
        is_exhausted = _is_exhausted(bracket, min_accepted_loss)
        if best and (has_converged or not builder.is_variable_rate or is_exhausted or is_expired()):
            break
        request = _propose_request(bracket, candidate.int8_plan.loss, expected_bound)
    return best


def plan_for_loss(
    builder: CandidateBuilder, loss: float, weight_loss: float | None = None
) -> tuple[QuantizationPlan, float]:
    """The plan and distortion for a predicted `loss`. By default the weights get what the activations leave."""
    plan = builder.plan_quantization(
        lambda layers: layers.select_for_loss(loss, builder.is_variable_rate), ACTIVATION_LOSS_FRACTION * loss
    )
    weight_loss = weight_loss or max(loss - plan.int8_plan.loss, _MIN_WEIGHT_LOSS_FRACTION * loss)
    return plan, plan.allocation.find_distortion_for_loss(weight_loss) if builder.is_variable_rate else MIN_DISTORTION


def _evaluate(
    builder: CandidateBuilder, request: float, measure_loss: Callable[[Candidate], float], previous: _Evaluation | None
) -> _Evaluation:
    """Build and measure the candidate whose predicted loss is about `request`."""
    plan, distortion = plan_for_loss(builder, request)
    predicted_loss = plan.int8_plan.loss + plan.allocation.predict_loss(distortion)
    if previous and math.isclose(previous.predicted_loss, predicted_loss, rel_tol=_SAME_FILE_TOLERANCE):
        return previous._replace(predicted_loss=predicted_loss)
    candidate = builder.build_quantized(plan, distortion)
    return _Evaluation(candidate, predicted_loss, measure_loss(candidate))


def _propose_request(bracket: Bracket, activation_loss: float, expected_bound: float) -> float:
    """If the first trial fails and the int8 plan will stay, only the weights' part of the loss needs correcting.

    That plan's loss has been measured, so the prediction's error lies in the weights.
    """
    proposal, (request, loss) = bracket.propose(), bracket.trials[0]
    if len(bracket.trials) > 1 or not loss > 1 or activation_loss > ACTIVATION_LOSS_FRACTION * min(proposal, request):
        return proposal
    activation_fraction = activation_loss / expected_bound
    ratio = (TARGET_LOSS - activation_fraction) / (loss - activation_fraction)
    return max(proposal, activation_loss + ratio * (request - activation_loss))


def _is_exhausted(bracket: Bracket, min_accepted_loss: float) -> bool:
    is_near_bound = any(min_accepted_loss / 4 <= trial.value <= 1 for trial in bracket.trials)
    return len(bracket.trials) >= (_TYPICAL_TRIALS if is_near_bound else _MAX_TRIALS_AFTER_PASS)
