"""Triton's classification extension: an output's top classes, as strings."""

import math
from collections.abc import Sequence

import numpy as np

from onnxpress.runtime.server.protocol import RequestError

_MAX_STRING_COUNT = 2**17


def format_top_classes(scores: np.ndarray, count: int, labels: Sequence[str] | None) -> np.ndarray:
    """`score:index:label` of the `count` highest scores along the last axis. A label needs one name per score."""
    scores = np.atleast_1d(scores)
    if (total := math.prod(scores.shape[:-1]) * min(count, scores.shape[-1])) > _MAX_STRING_COUNT:
        raise RequestError(f"classification would give {total:,} strings, past the limit of {_MAX_STRING_COUNT:,}", 413)
    indices = np.argsort(-scores.astype(np.float64), -1, kind="stable")[..., :count]
    values = np.take_along_axis(scores, indices, -1)
    suffixes = [f":{label}" for label in labels] if labels and len(labels) == scores.shape[-1] else None
    pairs = zip(values.ravel().tolist(), indices.ravel().tolist(), strict=True)
    texts = [f"{value:f}:{index}{suffixes[index] if suffixes else ''}" for value, index in pairs]
    return np.array(texts, object).reshape(indices.shape)
