"""Saves less for the backward graph than eager PyTorch does.

What a BatchNorm, an activation or a dropout makes of saved tensors is worked out again. That one pass costs
about what writing it to fresh memory does, and it makes up for all that a part holds on to until it ends.
"""

from __future__ import annotations

import operator
from itertools import dropwhile, takewhile
from typing import Any

import torch
from torch.fx.node import map_arg

from .translation import is_tensor, tensor_arguments

aten = torch.ops.aten
_ACTIVATIONS = {
    getattr(aten, name).default for name in ("relu", "hardtanh", "leaky_relu", "hardswish", "silu")
}
_CHEAP = _ACTIVATIONS | {aten.gelu.default, aten.mul.Tensor}


def save_less(joint: Any) -> None:
    """In the joint graph. A checkpoint is the user's own choice of what to save."""
    if any("recompute" in node.meta for node in joint.nodes):
        return
    # The gradient of `amax` looks for the elements that equal it, and a second pass may round them otherwise.
    comparisons = joint.find_nodes(op="call_function", target=aten.eq.Tensor)
    if any(node.args[0].meta["val"].is_floating_point() for node in comparisons):
        return
    for norm in joint.find_nodes(op="call_function", target=aten._native_batch_norm_legit_functional.default):
        results = {user.args[1]: user for user in norm.users if user.target is operator.getitem}
        if results.keys() >= {0, 1, 2} and norm.args[5] and norm.meta["val"][0].dtype.itemsize >= 4:
            _redo_norm(joint, norm, results, set(_backward(joint)))
    joint.eliminate_dead_code()
    _redo_cheap(joint, _backward(joint))


def _backward(joint: Any) -> list[Any]:
    """The nodes from the first that reads a gradient on."""
    given = (node for node in joint.find_nodes(op="placeholder") if node.name.startswith("tangents"))
    first = min((user for node in given for user in node.users), default=joint.output_node())
    return list(dropwhile(lambda node: node is not first, joint.nodes))[:-1]


def _base(node: Any) -> Any:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _redo_cheap(joint: Any, backward: list[Any]) -> None:
    """Where all that it takes is saved anyway."""
    saved = {_base(x) for node in backward for x in tensor_arguments(node)}.difference(backward)
    can_redo: set[Any] = set()
    for node in takewhile(lambda node: node not in backward[:1], joint.nodes):
        is_at_hand = all(_base(x) in saved or x in can_redo for x in tensor_arguments(node))
        if is_tensor(node) and ((node.target in _CHEAP and is_at_hand) or _base(node) in can_redo):
            can_redo.add(node)
    twins: dict[Any, Any] = {}

    def again(node: Any) -> Any:
        if node in can_redo and node not in twins:
            twins[node] = joint.node_copy(node, again)
            twins[node].meta = {"val": node.meta.get("val")}
        return twins.get(node, node)

    for reader in backward:
        with joint.inserting_before(reader):
            reader.args, reader.kwargs = map_arg((reader.args, reader.kwargs), again)


def _redo_norm(joint: Any, norm: Any, results: dict[int, Any], backward: set[Any]) -> None:
    def call(target: Any, *arguments: Any) -> Any:
        node = joint.call_function(target, arguments)
        node.meta["val"] = target(*map_arg(arguments, lambda x: x.meta["val"]))
        return node

    def per_channel(vector: Any) -> Any:
        return call(aten.view.default, vector, [-1, *[1] * (x.meta["val"].ndim - 2)])

    x, scale, bias = norm.args[:3]
    activations = [user for user in results[0].users if user.target in _ACTIVATIONS]
    same = [results[0], *(user for user in results[0].users if user.target is aten.clone.default)]
    readers = {user for node in (*same, *activations) for user in node.users if user in backward}
    if not readers:
        return
    with joint.inserting_before(min(readers)):  # the forward pass's own steps, which give the same bits
        factor = call(aten.mul.Tensor, results[2], scale) if scale else results[2]
        y = call(aten.mul.Tensor, call(aten.sub.Tensor, x, per_channel(results[1])), per_channel(factor))
        y = call(aten.add.Tensor, y, per_channel(bias)) if bias else y
        again = dict.fromkeys(same, y) | {node: call(node.target, y, *node.args[1:]) for node in activations}
    for reader in readers:
        for node, twin in again.items():
            reader.replace_input_with(node, twin)
        if reader.target is aten.hardtanh_backward.default:  # its result tells as much as its input
            clipped = (again[node] for node in activations if node.args[1:] == reader.args[2:])
            reader.replace_input_with(y, next(clipped, y))
