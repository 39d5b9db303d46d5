"""The three operators for ensembles of trees, whose attributes each become a `Forest`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...operators.registry import Call
from ..registry import Function, prepares
from .attributes import DOMAIN, numbers, same_length, samples, typed
from .forest import AGGREGATES, MEMBER, MODES, Branches, Forest, Votes
from .scores import TRANSFORMS, for_both_classes, is_raw, transformed

_LEAF = -1
_MODE_NUMBERS = {mode: number for number, mode in enumerate(MODES)} | {"LEAF": _LEAF}


def _columns(call: Call, **types: type) -> list[np.ndarray]:
    """Attributes that describe the same things, and so have one length."""
    columns = {name: numbers(call, name, dtype) for name, dtype in types.items()}
    same_length(**columns)
    return list(columns.values())


def _nan_is_true(call: Call, count: int) -> np.ndarray:
    flags = numbers(call, "nodes_missing_value_tracks_true", bool, required=False)
    return np.concatenate([flags, np.zeros(count, bool)])[:count]


def _forest_by_ids(call: Call, voter: str, targets: int) -> Forest:
    """The older operators list branches and leaves together, and name each by its tree and an id in that."""
    trees, ids, features, thresholds, if_false, if_true = _columns(
        call,
        nodes_treeids=int,
        nodes_nodeids=int,
        nodes_featureids=int,
        nodes_values=float,
        nodes_falsenodeids=int,
        nodes_truenodeids=int,
    )
    modes = np.array([_MODE_NUMBERS.get(mode, len(MODES)) for mode in call.attribute("nodes_modes", ())], int)
    same_length(nodes_nodeids=ids, nodes_modes=modes)
    is_branch = modes != _LEAF
    links = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    names, positions = np.unique(trees + ids * 1j, return_index=True)
    if len(names) < len(ids):
        raise ValueError("two nodes of one tree have the same id")

    def link(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        found = np.searchsorted(names, tree + node * 1j).clip(max=len(names) - 1)
        if (names[found] != tree + node * 1j).any():
            raise ValueError("it refers to a node that its trees do not have")
        return links[positions[found]]

    branches = Branches(
        modes[is_branch],
        features[is_branch],
        thresholds[is_branch],
        _nan_is_true(call, len(ids))[is_branch],
        links=link(trees[is_branch, None], np.stack([if_false, if_true], 1)[is_branch]),
        members=np.arange(is_branch.sum()) + thresholds[is_branch] * 1j,
    )
    names_and_types = {"treeids": int, "nodeids": int, "ids": int, "weights": float}
    tree, node, target, weight = _columns(call, **{f"{voter}_{k}": v for k, v in names_and_types.items()})
    leaves = ~link(tree, node)
    votes = Votes(*(column[leaves >= 0] for column in (leaves, target, weight)))
    roots = links[np.unique(trees, return_index=True)[1]]  # a tree's first node
    return Forest(roots, branches, int((~is_branch).sum()), votes, targets)


def _base_values(call: Call, targets: int) -> np.ndarray:
    values = numbers(call, "base_values", required=False)
    if len(values) > targets:
        raise ValueError(f"it has {len(values)} base values for {targets} outputs")
    return np.pad(values, (0, targets - len(values)))


@prepares(f"{DOMAIN}.TreeEnsembleRegressor")
def regressor(call: Call) -> Function:
    targets = call.attribute("n_targets", 1)
    forest, base = _forest_by_ids(call, "target", targets), _base_values(call, targets)
    aggregate = call.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    return lambda x: transformed(call, forest.scores(samples(x), aggregate) + base)


@prepares(f"{DOMAIN}.TreeEnsembleClassifier")
def classifier(call: Call) -> Function:
    labels = typed(call, "classlabels")
    forest, base = _forest_by_ids(call, "class", len(labels)), _base_values(call, len(labels))
    voted = np.unique(numbers(call, "class_ids", int))
    # Converters give a binary classifier one score. They file it under class 0, but it speaks for class 1.
    has_one_score = len(labels) == 2 and len(voted) == 1
    is_probability = is_raw(call) and bool((numbers(call, "class_weights") >= 0).all())

    def classify(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = forest.scores(samples(x)) + base
        # Labels follow from the rounded scores, so that ten votes of 0.1 tie as the trainer's did.
        if not has_one_score:
            return labels[scores.astype(np.float32).argmax(1)], transformed(call, scores)
        score = scores[:, voted[0]]
        winners = labels[(score.astype(np.float32) > is_probability / 2).astype(int)]
        if voted[0] == 1:
            return winners, transformed(call, scores)
        return winners, for_both_classes(call, score, is_probability=is_probability)

    return classify


@prepares(f"{DOMAIN}.TreeEnsemble")
def ensemble(call: Call) -> Function:
    modes, features, splits, if_false, false_is_leaf, if_true, true_is_leaf = _columns(
        call,
        nodes_modes=int,
        nodes_featureids=int,
        nodes_splits=float,
        nodes_falsenodeids=int,
        nodes_falseleafs=bool,
        nodes_truenodeids=int,
        nodes_trueleafs=bool,
    )
    ids, is_leaf = np.stack([if_false, if_true], 1), np.stack([false_is_leaf, true_is_leaf], 1)
    nan_is_true, members = _nan_is_true(call, len(modes)), _members(call, np.flatnonzero(modes == MEMBER))
    branches = Branches(modes, features, splits, nan_is_true, np.where(is_leaf, ~ids, ids), members)
    targets, weights = _columns(call, leaf_targetids=int, leaf_weights=float)
    votes = Votes(np.arange(len(targets)), targets, weights)
    roots = numbers(call, "tree_roots", int)
    forest = Forest(roots, branches, len(targets), votes, call.attribute("n_targets", 1))
    aggregate = _numbered(call, "aggregate_function", AGGREGATES, "SUM")
    transform = TRANSFORMS[_numbered(call, "post_transform", list(TRANSFORMS), "NONE")]
    return lambda x: transform(forest.scores(samples(x), aggregate)).astype(x.dtype)


def _members(call: Call, owners: np.ndarray) -> np.ndarray:
    """The sets come in the order of their branches, with a NaN after each."""
    values = numbers(call, "membership_values", required=False)
    ends = np.isnan(values)
    sets = ends.cumsum()[~ends]
    if sets.max(initial=-1) >= len(owners) or ends.sum() < len(owners) - 1:
        raise ValueError(f"membership_values must hold {len(owners)} sets")
    return owners[sets] + values[~ends] * 1j


def _numbered(call: Call, name: str, words: Sequence[str], default: str) -> str:
    number = call.attribute(name, words.index(default))
    if not 0 <= number < len(words):
        raise ValueError(f"{name} must be from 0 to {len(words) - 1}, got {number}")
    return words[number]
