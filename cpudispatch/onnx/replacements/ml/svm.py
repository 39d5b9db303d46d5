"""Support vector machines, in the form that LIBSVM trains: a binary machine for each pair of classes."""

from __future__ import annotations

import numpy as np

from ...operators.registry import Call
from ..registry import Function, prepares
from .attributes import DOMAIN, matrix, numbers, same_length, samples, typed
from .scores import for_both_classes, logistic, transformed

# Values of the kernel that are held at once.
_BLOCK = 1 << 20
# LIBSVM's constants for probabilities. With others, a model would not give what it gave when it was trained.
_LEAST_PROBABILITY = 1e-7
_TOLERANCE = 0.005
_MAX_SWEEPS = 100


def _machines(call: Call, weights: np.ndarray) -> Function:
    """From samples to the sums of their kernels, by `weights` of shape (support vectors, machines)."""
    vectors = matrix(numbers(call, "support_vectors"), len(weights), "support_vectors")
    kind = call.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, offset, degree = call.attribute("kernel_params") or (0.0, 0.0, 0.0)
    # Distances come from products, which lose fewer digits about the vectors' centre.
    centre = vectors.mean(0) * (kind == "RBF")
    vectors = vectors - centre
    squares = np.square(vectors).sum(1)

    def kernel(x: np.ndarray) -> np.ndarray:
        dots = x @ vectors.T
        if kind == "RBF":
            return np.exp(-gamma * (np.square(x).sum(1, keepdims=True) - 2 * dots + squares))
        if kind == "POLY":
            return (gamma * dots + offset) ** degree
        return np.tanh(gamma * dots + offset) if kind == "SIGMOID" else dots

    def sums(x: np.ndarray) -> np.ndarray:
        x = samples(x, vectors.shape[1]) - centre
        blocks = np.array_split(x, len(x) * len(vectors) // _BLOCK + 1)
        return np.concatenate([kernel(block) @ weights for block in blocks])

    return sums


def _planes(call: Call, count: int) -> Function:
    """Without support vectors, the coefficients are the normals of planes."""
    normals = matrix(numbers(call, "coefficients"), count, "coefficients")
    return lambda x: samples(x, normals.shape[1]) @ normals.T


@prepares(f"{DOMAIN}.SVMRegressor")
def regressor(call: Call) -> Function:
    count, rho = call.attribute("n_supports", 0), numbers(call, "rho")[0]
    weights = matrix(numbers(call, "coefficients"), count or 1, "coefficients")
    sums = _machines(call, weights[:, :1]) if count else _planes(call, 1)
    if call.attribute("one_class"):
        return lambda x: np.where(sums(x) + rho > 0, np.float32(1), np.float32(-1))
    return lambda x: transformed(call, sums(x) + rho)


@prepares(f"{DOMAIN}.SVMClassifier")
def classifier(call: Call) -> Function:
    labels, counts = typed(call, "classlabels"), numbers(call, "vectors_per_class", int, required=False)
    return _by_pairs(call, labels, counts) if counts.any() else _by_planes(call, labels)


def _by_planes(call: Call, labels: np.ndarray) -> Function:
    planes, rho = _planes(call, len(labels)), numbers(call, "rho")[0]

    def classify(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = planes(x) + rho
        return labels[scores.argmax(1)], transformed(call, scores)

    return classify


def _by_pairs(call: Call, labels: np.ndarray, counts: np.ndarray) -> Function:
    same_length(classlabels=labels, vectors_per_class=counts)
    first, second = np.triu_indices(len(labels), 1)
    rho = numbers(call, "rho")
    slopes, offsets = (numbers(call, name, required=False) for name in ("prob_a", "prob_b"))
    same_length(pairs=first, rho=rho, **({"prob_a": slopes, "prob_b": offsets} if slopes.size else {}))

    # A vector has a coefficient against each class but its own.
    coefficients = matrix(numbers(call, "coefficients"), len(labels) - 1, "coefficients").T
    if len(coefficients) != counts.sum():
        raise ValueError(f"it has {counts.sum()} support vectors, but coefficients for {len(coefficients)}")
    owner = np.repeat(np.arange(len(labels)), counts)[:, None]
    weights = (owner == first) * coefficients[:, second - 1] + (owner == second) * coefficients[:, first]
    machines, ballots = _machines(call, weights), np.eye(len(labels))

    def classify(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margins = machines(x) + rho
        wins = margins > 0
        winners = labels[(wins @ ballots[first] + ~wins @ ballots[second]).argmax(1)]
        if slopes.size:
            chances = logistic(-(slopes * margins + offsets)).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            beats = np.zeros((len(margins), len(labels), len(labels)))
            beats[:, first, second], beats[:, second, first] = chances, 1 - chances
            return winners, transformed(call, _coupled(beats))
        if len(labels) == 2:
            return winners, for_both_classes(call, margins[:, 0], is_probability=False)
        return winners, transformed(call, margins)

    return classify


def _coupled(beats: np.ndarray) -> np.ndarray:
    """Each class's probability, from the chance `beats[sample, i, j]` of i against j alone.

    It is the second method of Wu, Lin and Weng (2004): minimise p·Qp among distributions, a class at a time.
    """
    count, classes, _ = beats.shape
    q = -beats * beats.transpose(0, 2, 1) + np.square(beats).sum(1)[:, None] * np.eye(classes)
    p = np.full((count, classes), 1 / classes)

    def slopes() -> np.ndarray:
        qp = np.einsum("sij,sj->si", q, p)
        return qp - (p * qp).sum(1, keepdims=True)

    for _ in range(_MAX_SWEEPS):
        goes_on = abs(slopes()).max(1) >= _TOLERANCE / classes
        if not goes_on.any():
            break
        for i in range(classes):
            p[:, i] -= goes_on * slopes()[:, i] / q[:, i, i]
            p /= p.sum(1, keepdims=True)
    return p
