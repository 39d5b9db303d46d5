"""Has `index_copy_` write into an input, such as a static cache, where PyTorch traced two whole copies."""

from __future__ import annotations

from typing import Any

import torch

from .arrays import memory_order

aten = torch.ops.aten


def write_in_place(graph: Any) -> None:
    """Only where nothing else reads the old contents, so a part that fails halfway can run again."""
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        cache, update = store.args[:2]
        if update.target is not aten.index_copy.default or cache.op != "placeholder" or store.users:
            continue
        is_dense = memory_order(cache.meta["val"]) == tuple(range(cache.meta["val"].ndim))
        is_only_target = is_dense and update.args[0] is cache and cache not in update.args[1:]
        if is_only_target and set(cache.users) == {store, update} and not _escapes(update, store):
            graph.erase_node(store)
            update.target = aten.index_copy_.default


def _escapes(node: Any, store: Any) -> bool:
    """Whether the caller or another input would get the cache's own memory, or see its strides."""
    return any(
        user.op == "output"
        or writes(user)
        or "as_strided" in str(user.target)
        or (getattr(user.target, "is_view", False) and _escapes(user, store))
        for user in node.users
        if user is not store
    )


def writes(node: Any) -> bool:
    """Whether it changes one of its arguments."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
