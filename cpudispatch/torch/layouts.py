"""Keeps images channels last from part to part, and from the forward graph to the backward one.

A part lays out each tensor as the example in its node's `meta` is. So the examples are changed, and the
caller and most of PyTorch's operators get a copy in the layout that they expect.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from .arrays import memory_order
from .interpolation import interpolate_backward
from .partition import native_nodes
from .translation import is_tensor

aten = torch.ops.aten
# PyTorch's operators that take either layout, and are no slower with channels last.
_EITHER_WAY = {
    getattr(aten, name + suffix).default
    for name in """
        max_pool2d_with_indices max_pool3d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d
        """.split()
    for suffix in ("", "_backward")
} | {interpolate_backward._opoverload}


def keep_channels_last(forward: Any, backward: Any, results: int) -> None:
    """Of the forward graph's outputs, the first `results` are the caller's, and the others are saved."""
    if any("as_strided" in str(node.target) for node in (*forward.nodes, *backward.nodes)):
        return
    saved = {node.name for node in _change(forward, set(), results)}
    given = {node for node in backward.find_nodes(op="placeholder") if node.name in saved}
    _change(backward, given, len(backward.output_node().args[0]))


def _change(graph: Any, given: set[Any], results: int) -> set[Any]:
    """Returns the nodes that have channels last. The `given` inputs do."""
    nodes = list(graph.nodes)
    takers = native_nodes(nodes) | set(filter(_takes_either, nodes))
    images = set(given)
    for node in nodes:
        if (_source(node) in takers and _is_image(node, images)) or node in given:
            images.add(node)
    changed = {
        node for node in images if memory_order(node.meta["val"]) == tuple(range(node.meta["val"].ndim))
    }
    for node in (node for node in nodes if node in changed):
        usual, users = node.meta["val"], [user for user in node.users if user not in takers]
        node.meta = node.meta | {"val": _with_channels_last(usual)}
        if not users:
            continue
        with graph.inserting_before(min(users)):
            copy = graph.call_function(
                aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
            )
        copy.meta["val"] = usual
        for user in users:
            if user.op == "output":
                user.args = (
                    tuple(copy if x is node and at < results else x for at, x in enumerate(user.args[0])),
                )
            else:
                user.replace_input_with(node, copy)
    return changed


def _takes_either(node: Any) -> bool:
    """A pool of three axes refuses channels last where there is no batch."""
    return node.target in _EITHER_WAY and ("3d" not in str(node.target) or node.args[0].meta["val"].ndim == 5)


def _source(node: Any) -> Any:
    """The operator that makes this tensor."""
    return node.args[0] if node.target is operator.getitem else node


def _is_image(node: Any, images: set[Any]) -> bool:
    """Whether it is a convolution's result, or is made from one with the same axes."""
    source = _source(node)
    if not is_tensor(node) or (
        getattr(source.target, "is_view", False) and source.target is not aten.slice.Tensor
    ):
        return False
    if source.target is aten.convolution_backward.default:
        return node.args[1] == 0
    ranks = [x.meta["val"].ndim for x in source.all_input_nodes if x in images]
    return source.target is aten.convolution.default or node.meta["val"].ndim in ranks


def _with_channels_last(like: Any) -> Any:
    strides, step = [0] * like.ndim, 1
    for axis in (1, *range(like.ndim - 1, 1, -1), 0):
        strides[axis], step = step, step * like.shape[axis]
    return like.new_empty_strided(like.shape, strides)
