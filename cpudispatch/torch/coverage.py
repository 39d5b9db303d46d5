"""Says, once in a process, that most of a graph's arithmetic stays in PyTorch."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .arrays import TYPES

# Less takes about a millisecond, like the graphs that lie between two breaks.
MIN_OPERATIONS = 10**7
_PRODUCTS = "mm bmm addmm _int_mm _scaled_mm _weight_int8pack_mm _grouped_mm linear".split()
_has_warned = False


def warn_if_mostly_pytorchs(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    """The arguments are the nodes of one graph."""
    global _has_warned
    if _has_warned:
        return
    left: Counter[str] = Counter()
    for node in theirs:
        left[str(node.target)] += _operations(node)
    kept = sum(map(_operations, ours))
    if left.total() <= max(kept, MIN_OPERATIONS):
        return
    _has_warned = True
    names = ", ".join(name for name, _ in left.most_common(3))
    types = {x.dtype for node in theirs for x in _tensors(node)}
    lacks_type = torch.bfloat16 in types - TYPES.keys()
    advice = "pip install 'cpudispatch[bfloat16]'" if lacks_type else "see cpudispatch.torch.report()"
    share = left.total() / (left.total() + kept)
    message = f"about {share:.0%} of a compiled graph's arithmetic stays in PyTorch, mostly in {names}"
    warnings.warn(f"{message}; {advice}", stacklevel=1)


def _tensors(*nodes: Any) -> list[Any]:
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [x for x in values if isinstance(x, torch.Tensor)]


def _count(sizes: Sequence[Any]) -> int:
    """At the sizes that PyTorch has seen. One that depends on data counts as 1."""
    return math.prod((n.node.hint or 1) if isinstance(n, torch.SymInt) else n for n in sizes)


def _operations(node: Any) -> int:
    """The multiplications of a product, a convolution or attention. Any other costs one for each result."""
    name, results, operands = (
        node.target.__name__.partition(".")[0],
        _tensors(node),
        _tensors(*node.all_input_nodes),
    )
    if not results or getattr(node.target, "is_view", False):
        return 0
    first = _count(results[0].shape)
    if name in _PRODUCTS:
        return first * _count(_tensors(node.args[name == "addmm"])[0].shape[-1:])
    if name in ("convolution", "convolution_backward"):
        is_backward = name != "convolution"
        (weights,) = _tensors(node.args[1 + is_backward])
        image = 2 * _count(operands[0].shape) if is_backward else first
        return image * _count(weights.shape[1:])
    if name.startswith("_scaled_dot_product"):
        return 2 * first * _count(_tensors(node.args[1 + name.endswith("backward")])[0].shape[-2:-1])
    return first
