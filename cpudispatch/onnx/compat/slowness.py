"""Tells whether we would run a model mostly in Python: from its nodes, and then from its first runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..source import Source

# Shapes are not known yet, so these are rough. The unit is the time of one small node in Python.
_PRODUCTS_PER_UNIT = 250_000
_POSITIONS = 1024  # at which a convolution is taken to apply its weights
_NATIVE_NODE = 1 / 16
_ML_NODE = 4  # each takes many calls of NumPy
_PRODUCTS = ("Attention", "Conv", "Einsum", "Gemm", "MatMul")

# The runs that are watched: at least so many, and for so long.
_RUNS, _SECONDS = 3, 0.02


def mostly_python(source: Source) -> list[str]:
    """The operators that run in Python, if they are likely to outweigh the native ones."""
    sizes = {name: array.size for name, array in source.weights.items()}  # of the constants
    python: Counter[str] = Counter()

    native = _weigh(source.skeleton.graph.node, sizes, python)
    return [name for name, _ in python.most_common(3)] if python.total() > native else []


def _weigh(nodes: Iterable[Any], sizes: dict[str, int], python: Counter[str]) -> float:
    """The native nodes' units. Those of the others are added to `python`."""
    # Whoever has a source has imported these, and a start from stored plans must not.
    from ..operators import OPERATORS
    from ..source import subgraphs

    native = 0.0
    for node in nodes:
        operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        reads, graphs = list(filter(None, node.input)), list(subgraphs(node))
        weights = sum(sizes.get(name, 0) for name in reads)
        if not graphs and all(name in sizes for name in reads):
            stored = sum(attribute.t.ByteSize() // 4 for attribute in node.attribute)
            sizes.update(dict.fromkeys(node.output, weights + stored))
        elif operator in OPERATORS or operator == "If":
            native += _NATIVE_NODE + weights * (_POSITIONS if "Conv" in operator else 1) / _PRODUCTS_PER_UNIT
            native += not weights and any(kind in operator for kind in _PRODUCTS)
        else:
            python[operator] += _ML_NODE if node.domain == "ai.onnx.ml" else 1
        for graph in graphs:
            sizes.update({tensor.name: tensor.ByteSize() // 4 for tensor in graph.initializer})
            native += _weigh(graph.node, sizes, python)
    return native


class Watch:
    """Each run votes, so that one pause decides nothing. The first has no vote, since it may import."""

    def __init__(self) -> None:
        self._votes: list[bool] = []
        self._seconds = 0.0

    def add(self, seconds: float, in_python: float) -> bool | None:
        """Whether the runs are mostly in Python, or None if it is too early to tell."""
        self._seconds += seconds if self._votes else 0
        self._votes.append(2 * in_python > seconds)
        if len(self._votes) <= _RUNS or self._seconds < _SECONDS:
            return None
        return 2 * sum(self._votes[1:]) >= len(self._votes)
