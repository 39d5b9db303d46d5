"""Decision trees as flat arrays, which all samples descend together, a level at a time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# In the order of the numbers that TreeEnsemble has for them.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
MEMBER = MODES.index("BRANCH_MEMBER")
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")

# Pairs of a sample and a tree that descend together. Their arrays then stay in the cache.
_BLOCK = 1 << 15


@dataclass(frozen=True)
class Branches:
    """An element for each branch. A link is a branch's number, or for a leaf the complement of its number."""

    modes: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    nan_is_true: np.ndarray
    links: np.ndarray  # where to go if the test is false, and if it is true
    members: np.ndarray  # the sets of BRANCH_MEMBER, as complex numbers: branch + value * 1j

    def test(self, at: np.ndarray, values: np.ndarray, modes: list[int]) -> np.ndarray:
        """The outcomes of the branches `at`, whose modes are among `modes`."""
        outcomes, thresholds = np.isnan(values), self.thresholds[at]
        if outcomes.any():
            outcomes &= self.nan_is_true[at]
        for mode in modes:
            if mode == MEMBER:
                is_true = np.isin(at + values * 1j, self.members)
            else:
                is_true = _COMPARISONS[mode](values, thresholds)
            outcomes |= is_true if len(modes) == 1 else is_true & (self.modes[at] == mode)
        return outcomes


@dataclass(frozen=True)
class Votes:
    """An element for each weight that a leaf gives to a target."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Forest:
    def __init__(
        self, roots: np.ndarray, branches: Branches, leaves: int, votes: Votes, targets: int
    ) -> None:
        _check_range("a link", np.append(roots, branches.links), -leaves, len(branches.modes))
        _check_range("a mode", branches.modes, 0, len(MODES))
        _check_range("a feature", branches.features, 0, np.iinfo(np.int32).max)
        _check_range("a target", votes.targets, 0, targets)
        _check_ends(branches.links)
        self._roots, self._branches, self._targets = roots, branches, targets
        self._modes = np.unique(branches.modes).tolist()
        self._features = branches.features.max(initial=-1) + 1
        # A row of votes for each leaf. Short rows are filled up with votes for one more target.
        order = np.argsort(votes.leaves, kind="stable")
        rows = votes.leaves[order]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        self._voted = np.full((leaves, columns.max(initial=0) + 1), targets)
        self._weights = np.zeros(self._voted.shape)
        self._voted[rows, columns], self._weights[rows, columns] = votes.targets[order], votes.weights[order]

    def scores(self, x: np.ndarray, aggregate: str = "SUM") -> np.ndarray:
        """A row for each row of `x`, and a column for each target. One without a vote is 0."""
        if x.shape[1] < self._features:
            raise ValueError(f"the trees read {self._features} features, but the input has shape {x.shape}")
        x = x.astype(np.float32 if x.dtype.kind == "i" else x.dtype, copy=False)
        blocks = np.array_split(x, max(min(len(x) * len(self._roots) // _BLOCK, len(x)), 1))
        return np.concatenate([self._count(self._descend(block), aggregate) for block in blocks])

    def _descend(self, x: np.ndarray) -> np.ndarray:
        """The leaf of each sample in each tree."""
        branches, trees, flat = self._branches, len(self._roots), x.ravel()
        places = np.tile(self._roots, len(x))
        pending = np.flatnonzero(places >= 0)
        at, rows = places[pending], pending // trees * x.shape[1]
        while pending.size:
            outcomes = branches.test(at, flat[rows + branches.features[at]], self._modes)
            at = branches.links.take(2 * at + outcomes)
            if at.min() < 0:
                places[pending] = at
                goes_on = np.flatnonzero(at >= 0)
                pending, at, rows = pending[goes_on], at[goes_on], rows[goes_on]
        return ~places.reshape(len(x), trees)

    def _count(self, leaves: np.ndarray, aggregate: str) -> np.ndarray:
        count, width = len(leaves), self._targets + 1
        cells = (self._voted[leaves] + np.arange(count)[:, None, None] * width).ravel()
        weights = self._weights[leaves].ravel()
        if aggregate in ("MIN", "MAX"):
            totals = np.zeros(count * width)
            totals[cells] = weights
            (np.minimum if aggregate == "MIN" else np.maximum).at(totals, cells, weights)
        else:
            trees = len(self._roots) if aggregate == "AVERAGE" else 1
            totals = np.bincount(cells, weights, count * width) / trees
        return totals.reshape(count, width)[:, :-1]


def _check_range(what: str, values: np.ndarray, low: int, end: int) -> None:
    if values.size and not low <= values.min() <= values.max() < end:
        raise ValueError(f"{what} of its trees is out of range")


def _check_ends(links: np.ndarray) -> None:
    """Cut off the branches that no other leads to, until none is left or all that are left lie on a cycle."""
    parents = np.bincount(links[links >= 0], minlength=len(links))
    free = np.flatnonzero(parents == 0)
    while free.size:
        children = links[free][links[free] >= 0]
        np.subtract.at(parents, children, 1)
        free = np.unique(children[parents[children] == 0])
    if parents.any():
        raise ValueError("a branch of its trees leads back to itself")
