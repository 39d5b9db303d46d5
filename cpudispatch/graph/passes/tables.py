"""Replaces a costly function from 8 bits to 8 bits, however many operations spell it, by its table.

NumPy works the table out, in float64 where it rounds, so it is the same on every CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...base.dtypes import is_8bit
from ...kernels.ops.formula import is_costly
from ..graph import Graph
from ..integers import dequantized, grid_of, quantized
from ..ops import Elementwise, LookUp, Op, Origin
from ..tensors import Tensor, constant, derived

_erfc = np.vectorize(math.erfc, otypes=[float])
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "relu": lambda x: np.maximum(x, 0),
    "clip": np.clip,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": lambda x: 1 - _erfc(x),
    "gelu": lambda x: x * _erfc(-x * math.sqrt(0.5)) / 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
# Bounds the list of nodes that a report names for one table.
MAX_ORIGINS = 16


class _Known(NamedTuple):
    """A tensor as a function of the bytes in `source`."""

    source: Tensor
    values: Tensor
    origins: tuple[Origin, ...] = ()
    is_costly: bool = False


def tabulate(graph: Graph) -> None:
    known: dict[Tensor, _Known] = {}
    changes: dict[Op, list[Op]] = {}
    for op in graph.ops(Elementwise):
        x = op.operands[0]
        if grid_of(op, "dequantize") and x not in known:
            known[x] = _Known(x, constant(np.arange(256, dtype=np.uint8).view(x.dtype)))
        if op.function not in (*_FUNCTIONS, "quantize", "dequantize"):
            continue
        parts = [known.get(item) for item in op.operands if item.scalar() is None]
        sources = {part and part.source for part in parts}
        if len(sources) != 1 or (source := sources.pop()) is None or source.ndim != op.y.ndim:
            continue
        if op.y.dtype != np.float32 and op.function != "quantize":
            continue
        operands = [known[item].values if item.scalar() is None else item for item in op.operands]
        values = derived(_applied, (256,), op.y.dtype, op.function, op.y.dtype, *operands)
        own = () if op.function == "dequantize" else op.origins
        origins = tuple(dict.fromkeys([*(o for part in parts if part for o in part.origins), *own]))
        costs = is_costly(op.function) or any(part.is_costly for part in parts if part)
        known[op.y] = _Known(source, values, origins[-MAX_ORIGINS:], costs)
        if costs and is_8bit(op.y.dtype):
            changes[op] = [LookUp(origins=known[op.y].origins, y=op.y, x=source, table=values)]
    graph.rewrite(changes)


def _applied(function: str, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
    flat = [operand.ravel() for operand in operands]
    if function == "quantize":
        return quantized(flat[0], flat[1], flat[2], dtype)
    if function == "dequantize":
        return dequantized(*flat)
    return _FUNCTIONS[function](*(operand.astype(np.float64) for operand in flat))
