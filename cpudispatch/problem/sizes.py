"""From a node whose sizes are symbolic to plain ones."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..base.symbols import current_scope, example, is_symbolic
from ..errors import ArgumentError
from .node import Node


def with_sizes(node: Node, value: Callable[[Any], Any]) -> Node:
    """The node with `value(size)` for each symbolic size."""
    arguments = node.arguments
    if not is_symbolic(list(arguments.values())):
        return node
    return type(node)(**{name: _mapped(value, given) for name, given in arguments.items()})


def _mapped(value: Callable[[Any], Any], given: Any) -> Any:
    if isinstance(given, tuple):
        return tuple(_mapped(value, item) for item in given)
    return value(given) if is_symbolic(given) else given


def pinned_if_needed(node: Node) -> Node:
    """The node, or where its example makes no layer, the plain node for the sizes at hand."""
    with suppress(ArgumentError):
        found = example_of(node)
        if found is node or (with_sizes(node, example) and 0 not in found.output_shape + found.input_shape):
            return node
    return with_sizes(node, int)


def example_of(node: Node) -> Node:
    """The plain node that selection sees."""
    return with_sizes(node, _example_within_guards)


def _example_within_guards(size: int) -> int:
    low, high = current_scope().narrowed(size)
    return min(max(example(size), low), high)
