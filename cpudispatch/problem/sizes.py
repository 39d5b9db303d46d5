"""From a node whose sizes are symbolic to plain ones."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..base.symbols import current_scope, example, is_symbolic, sizes_in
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
        return tuple([item if type(item) is int else _mapped(value, item) for item in given])
    return value(given) if is_symbolic(given) else given


def with_example(node: Node) -> tuple[Node, Node]:
    """The node and its example. Where that makes no layer, both are the plain node for the sizes at hand."""
    with suppress(ArgumentError):
        if (found := example_of(node)) is node:
            return node, node
        # Estimates in steps go by the ranges' examples, which the guards may have ruled out.
        is_same = all(
            example(size) == _example_within_guards(size) for size in sizes_in([*node.arguments.values()])
        )
        if (is_same or with_sizes(node, example)) and 0 not in found.output_shape + found.input_shape:
            return node, found
    pinned = with_sizes(node, int)
    return pinned, pinned


def example_of(node: Node) -> Node:
    """The plain node that selection sees."""
    return with_sizes(node, _example_within_guards)


def _example_within_guards(size: Any) -> int:
    low, high = current_scope().narrowed(size)
    return min(max(example(size), low), high)
