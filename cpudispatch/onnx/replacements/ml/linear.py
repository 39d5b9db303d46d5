"""LinearRegressor and LinearClassifier."""

from __future__ import annotations

import numpy as np

from ...operators.registry import Call
from ..registry import Function, prepares
from .attributes import DOMAIN, matrix, numbers, same_length, samples, typed
from .scores import for_both_classes, is_raw, transformed


def _affine(call: Call, outputs: int) -> Function:
    weights = matrix(numbers(call, "coefficients"), outputs, "coefficients")
    intercepts = numbers(call, "intercepts") if call.attribute("intercepts") else np.zeros(outputs)
    same_length(intercepts=intercepts, outputs=weights)
    return lambda x: samples(x, weights.shape[1]) @ weights.T + intercepts


@prepares(f"{DOMAIN}.LinearRegressor")
def regressor(call: Call) -> Function:
    affine = _affine(call, call.attribute("targets", 1))
    return lambda x: transformed(call, affine(x))


@prepares(f"{DOMAIN}.LinearClassifier")
def classifier(call: Call) -> Function:
    labels = typed(call, "classlabels")
    outputs = len(call.attribute("intercepts") or labels)
    if outputs != len(labels) and (outputs, len(labels)) != (1, 2):
        raise ValueError(f"it has {len(labels)} labels, but {outputs} intercepts")
    affine = _affine(call, outputs)

    def classify(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = affine(x)
        if outputs > 1:
            return labels[scores.argmax(1)], transformed(call, scores)
        is_positive = (scores[:, 0] > 0).astype(np.int64)
        if len(labels) == 2:
            return labels[is_positive], for_both_classes(call, scores[:, 0], is_probability=is_raw(call))
        return np.array(["0", "1"]).astype(labels.dtype)[is_positive], transformed(call, scores)

    return classify
