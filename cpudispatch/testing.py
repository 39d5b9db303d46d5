"""For test and benchmark suites: made-up operands, our check of a result, and the list of implementations.

```py
@cpudispatch.testing.each_impl([cd.GemmNode(64, 48, 32)])
def test_speed(impl, benchmark):
    cpudispatch.testing.check(impl)
    benchmark(cpudispatch.testing.prepared(impl))
```
"""

from collections import namedtuple
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .dispatch.impl import Impl
from .dispatch.names import Priority, parse_priority
from .dispatch.ranking import Ranking
from .dispatch.workload import Workload
from .errors import ArgumentTypeError
from .problem import Node

__all__ = ["check", "each_impl", "operands", "prepared"]


def operands(node: Node) -> Any:
    """Return made-up arrays for a node, the same each time, as a named tuple: `(x, weights)` for most.

    A node with a residual has that as a third. Attention has q, k, v and any mask. Results are of size 1.

    >>> import cpudispatch as cd
    >>> a, b = operands(cd.GemmNode(2, 3, 4))
    >>> a.shape, b.shape
    ((2, 4), (4, 3))
    """
    workload = Workload(_checked(node, Node, "node"))
    arrays = workload.operands | {"weights": workload.weights}
    return namedtuple("Operands", list(arrays))(**arrays)  # type: ignore[misc]


def check(impl: Impl) -> None:
    """Run an implementation on its node, and raise `AssertionError` if it differs from the float64 reference.

    >>> import cpudispatch as cd
    >>> check(cd.select_impl(cd.ConvNode((1, 8, 9, 9), (8, 8, 3, 3))))
    """
    __tracebackhide__ = True  # for pytest
    workload = _with_reference(_checked(impl, Impl, "impl").node).sharing()
    if fault := workload.fault(workload.prepare(impl)):
        raise AssertionError(f"{impl.name} is wrong for {impl.node.label}: {fault}")


def prepared(impl: Impl) -> Callable[[], np.ndarray]:
    """Return a function to time, which runs an implementation on made-up operands and allocates nothing.

    >>> import cpudispatch as cd
    >>> prepared(cd.select_impl(cd.GemmNode(2, 3, 4)))().shape
    (2, 3)
    """
    node = _checked(impl, Impl, "impl").node
    workload = Workload(node)
    given = dict(workload.operands)
    keywords = {"residual": given.pop("residual")} if node.residual else {}
    if node.has_weights:
        del given["weights"]
        return partial(impl.prepare(workload.weights), *given.values(), out=workload.out, **keywords)
    return partial(impl.prepare(), *given.values(), out=workload.out, **keywords)


def each_impl(nodes: Node | Iterable[Node], *, names: Priority = None, max_isa: str | None = None) -> Any:
    """Return a pytest mark that runs a test with `impl` set to each implementation of each node.

    Kernels count if they are registered by then. `names` keeps only those implementations.

    >>> import cpudispatch as cd
    >>> each_impl([cd.GemmNode(2, 3, 4)], names="ref_any").kwargs["ids"]
    ['2x4:4x3-ref_any']
    """
    import pytest

    impls: list[Impl] = []
    for node in nodes if isinstance(nodes, Iterable) else [nodes]:
        ranking = Ranking(node, max_isa)
        found = ranking.in_order(None) if names is None else map(ranking.named, parse_priority(names))
        impls += filter(None, found)
    return pytest.mark.parametrize("impl", impls, ids=[f"{impl.node.label}-{impl.name}" for impl in impls])


@lru_cache(maxsize=1)  # the implementations of one node come one after another
def _with_reference(node: Node) -> Workload:
    workload = Workload(node, has_bias=True)
    workload.expect_reference()
    return workload


def _checked(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise ArgumentTypeError(f"{name} must be of type {kind.__name__}, got {value!r}")
    return value
