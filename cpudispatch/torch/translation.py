"""Adds the nodes of PyTorch's graph to one of ours. Its symbolic sizes become ours."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from ..base.symbols import Scope, larger, smaller
from ..graph.builder import GraphBuilder
from ..graph.ops import Origin
from ..graph.tensors import Tensor
from .operators import OPERATORS, Call, Declined

_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in "float32 float64 int8 int16 int32 int64 uint8 bool".split()
}
# By the names of SymPy's classes.
_ON_SIZES: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, exponent: math.prod([base] * exponent) if exponent > 0 else _decline(),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def _decline() -> Any:
    raise Declined


def is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def tensor_arguments(node: Any) -> list[Any]:
    """The nodes that it reads, but for those that are sizes."""
    return [x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.SymInt)]


def _symbolic_sizes(node: Any) -> list[Any]:
    values = torch.utils._pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    sizes = [size for value in values for size in getattr(value, "shape", [value])]
    return [size.node for size in sizes if isinstance(size, torch.SymInt)]


def symbols_of(node: Any) -> set[Any]:
    return {symbol for size in _symbolic_sizes(node) for symbol in size.expr.free_symbols}


class Translation:
    """`symbols` has our size for each of PyTorch's symbols, and `values` our tensor for each node so far."""

    def __init__(self, g: GraphBuilder, symbols: Mapping[Any, int], values: dict[Any, Any]) -> None:
        self._g, self._symbols, self.values = g, symbols, values

    def add(self, node: Any) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        like = node.meta["val"] if is_tensor(node) else node.meta["val"][0]
        self._g.origin = Origin(node.name, str(node.target))
        call = Call(self._g, node.target.overloadpacket.__name__, *self.form(like))
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self._value)
        y = OPERATORS[call.name](call, *arguments, **keywords)
        if y.shape != call.shape or y.dtype != call.dtype:
            raise Declined
        self.values[node] = y if is_tensor(node) else [y]

    def form(self, like: Any) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the type of one of PyTorch's tensors."""
        is_plain = (
            isinstance(like, torch.Tensor) and like.layout == torch.strided and like.device.type == "cpu"
        )
        if not is_plain or like.dtype not in _TYPES:
            raise Declined
        return tuple(n if isinstance(n, int) else self._size(n.node.expr) for n in like.shape), _TYPES[
            like.dtype
        ]

    def _value(self, node: Any) -> Any:
        value = node.meta.get("val")
        return self._size(value.node.expr) if isinstance(value, torch.SymInt) else self.values[node]

    def _size(self, formula: Any) -> int:
        if formula.is_Integer or formula.is_Symbol:
            return int(formula) if formula.is_Integer else self._symbols[formula]
        return _ON_SIZES.get(type(formula).__name__, lambda *_: _decline())(*map(self._size, formula.args))


def can_translate(node: Any) -> bool:
    """Whether we have this form of the operator. It is tried on the sizes that PyTorch has seen."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace not in ("aten", "prims"):
        return False
    name = node.target.overloadpacket.__name__
    if name not in OPERATORS or (node.target.namespace == "prims") != (name == "convert_element_type"):
        return False
    if not is_tensor(node) and any(u.target is not operator.getitem or u.args[1] for u in node.users):
        return False  # of several results we give the first
    hints = {
        s: int(size.shape_env.optimization_hint(s))
        for size in _symbolic_sizes(node)
        for s in size.expr.free_symbols
    }
    translation = Translation(GraphBuilder(), hints, {})
    try:
        with Scope():
            translation.values |= {
                x: Tensor(*translation.form(x.meta.get("val"))) for x in tensor_arguments(node)
            }
            translation.add(node)
    except (Declined, ValueError, TypeError):  # the last is for arguments of another overload
        return False
    return True
