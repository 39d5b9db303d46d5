"""Cutting extents into parts, whether they are numbers or symbolic."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ..base.symbols import example, is_symbolic, remembered_in_scope, upper
from ..problem import Node

_Node = TypeVar("_Node", bound=Node)


def sample(node: _Node) -> _Node:
    """The node with an example for each of its symbolic sizes. Plans and estimates are made for that."""
    if not is_symbolic((node.input_shape, node.weight_shape, node.output_shape)):
        return node
    return _sample(node)


@remembered_in_scope
def _sample(node: _Node) -> _Node:
    return node.with_options(**{name: example(value) for name, value in node.arguments.items()})


def stretched(part: int, extent: int) -> int:
    """A plan's `part` of an extent, and no more than that extent.

    For a symbolic one it grows, so that the largest size has no more parts than the example.
    """
    if not is_symbolic(extent):
        return min(part, extent)
    return -(-upper(extent) // max(1, -(-example(extent) // part)))


def table(words: Sequence[Any]) -> np.ndarray:
    """Integers, or tuples of them, as an argument of a step. They may be symbolic."""
    return np.array(words, object if is_symbolic(words) else np.int64)


def balanced(extent: int, limit: int, unit: int = 1) -> int:
    """The size of the fewest near-equal parts, each whole units and at most `limit`, that cover `extent`."""
    units = max(1, -(-extent // unit))
    parts = -(-units // max(1, limit // unit))
    return -(-units // parts) * unit
