"""Turns the raw scores of a classifier or a regressor into its output."""

from __future__ import annotations

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from ...operators.registry import Call

# SOFTMAX_ZERO leaves out the scores that are this close to zero.
_ZERO = 1e-7


def logistic(scores: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-scores))


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _softmax_zero(scores: np.ndarray) -> np.ndarray:
    return _softmax(np.where(abs(scores) <= _ZERO, -np.inf, scores))


def _probit(scores: np.ndarray) -> np.ndarray:
    quantiles = np.select([scores == 0, scores == 1], [-np.inf, np.inf], np.nan)
    inside = (scores > 0) & (scores < 1)
    quantiles[inside] = list(map(NormalDist().inv_cdf, scores[inside].tolist()))
    return quantiles


# In the order of the numbers that TreeEnsemble has for them.
TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "NONE": np.asarray,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(call: Call, scores: np.ndarray) -> np.ndarray:
    """The node's `post_transform` of each row, in float32."""
    return TRANSFORMS[call.choice("post_transform", *TRANSFORMS)](scores).astype(np.float32)


def is_raw(call: Call) -> bool:
    return call.attribute("post_transform", "NONE") == "NONE"


def for_both_classes(call: Call, score: np.ndarray, *, is_probability: bool) -> np.ndarray:
    """Two columns from the one score of a binary classifier, which is a probability or else a margin."""
    return transformed(call, np.stack([1 - score if is_probability else -score, score], 1))
