import numpy as np
import pytest

from onnxpress.runtime.data.dataset import Batch, make_array_dataset
from onnxpress.runtime.metrics.kind_inference import infer_output_kinds, infer_score_kind, recognize_conventional_kind

GENERATOR = np.random.default_rng(0)
LOGITS = 3 * GENERATOR.normal(size=(16, 6, 4))
LOG_PROBABILITIES = LOGITS - np.log(np.exp(LOGITS).sum(2, keepdims=True))


@pytest.mark.parametrize(
    ("output", "labels", "expected"),
    [
        (LOGITS[:, 0, :1], LOGITS[:, 0, 0] > 0, "binary_scores"),
        (LOGITS[:, 0, 0], np.zeros(16), "binary_scores"),
        (1 / (1 + np.exp(-LOGITS[:, 0, 0])), LOGITS[:, 0, 0] > 0, "binary_probabilities"),
        ((LOGITS[:, 0, 0] > 0) + LOGITS[:, 1, 0] / 30, LOGITS[:, 0, 0] > 0, "binary_probabilities"),
        (LOGITS[:, 0], LOGITS[:, 0] > 0, "binary_scores"),
        (LOGITS[:, 0], np.eye(4)[LOGITS[:, 0].argmax(1)], "scores"),
        (LOGITS.reshape(16, 6, 2, 2), LOGITS.argmax(1).reshape(16, 2, 2), "scores"),
        (LOGITS, LOGITS.argmax(2), "token_scores"),
        (LOGITS, np.ones((16, 3), int), "token_scores"),
        (LOG_PROBABILITIES, None, "token_scores"),
        (np.exp(LOG_PROBABILITIES), None, "token_probabilities"),
        (LOGITS, None, "values"),
        (LOGITS[:, 0, :1], np.arange(16), "values"),
        (LOGITS[:, 0], LOGITS[:, 1], "values"),
    ],
)
def test_kind_follows_from_the_output_and_labels(output, labels, expected):
    assert infer_output_kinds({"y": output}, labels, {}) == {"y": expected}


def test_counts_that_begin_with_zeros_and_ones_are_values():
    labels = np.r_[np.arange(16) % 2, 3]
    dataset = make_array_dataset((None,), Batch((np.zeros((17, 1)),), labels))
    assert infer_output_kinds({"y": LOGITS[:, 0, 0]}, labels[:16], {}, dataset.has_binary_labels) == {"y": "values"}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (LOGITS[:, 0], "scores"),
        (LOGITS[:, 0, :1], "binary_scores"),
        (LOGITS, "token_scores"),
        (LOGITS[:, None], "binary_scores"),
        (LOGITS.reshape(16, 6, 2, 2), "scores"),
    ],
)
def test_declared_scores_take_the_kind_of_their_shape(output, expected):
    assert infer_score_kind(output, None) == expected


@pytest.mark.parametrize(("transform", "expected"), [(np.abs, "token_probabilities"), (np.log, "token_scores")])
def test_padding_does_not_hide_a_softmax(transform, expected):
    output = transform(np.random.default_rng(0).dirichlet(np.ones(9), (4, 6)))
    output[0, 3:] = 0
    assert infer_output_kinds({"y": output}, None, {}) == {"y": expected}


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({"logits": np.ones((2, 3))}, "scores"),
        ({"y": np.full((2, 4), 0.25)}, "scores"),
        ({"last_hidden_state": np.ones((2, 5, 3)), "sentence_embedding": np.ones((2, 3))}, "embedding"),
        ({"logits": np.ones((2, 1))}, None),
        ({"logits": np.ones((2, 5, 3)), "pred_boxes": np.ones((2, 5, 4))}, None),
        ({"y": np.ones((2, 3))}, None),
    ],
)
def test_kind_of_a_foreign_file_follows_from_names_or_a_softmax(outputs, expected):
    assert recognize_conventional_kind(outputs) == expected
