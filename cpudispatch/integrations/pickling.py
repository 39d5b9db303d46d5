"""Implementations and primitives pickle as a node and its constants, and select again where they land.

Neither code, plans nor packed weights travel: they suit only the CPU and the thread count they were made
for. Stored pickles name `select` and `prepare`, so those keep their place and their arguments.
"""

import copyreg
from typing import Any

import numpy as np

from ..dispatch.impl import Impl
from ..dispatch.primitive import Primitive, Product
from ..problem import Node


def select(node: Node, priority: list[str]) -> Impl:
    from .. import select_impl  # by way of the package, which connects the integrations

    return select_impl(node, priority=priority)


def prepare(
    impl: Impl, weights: np.ndarray | None, bias: np.ndarray | None, quantization: dict[str, np.ndarray]
) -> Primitive:
    return impl.prepare(weights, bias, **quantization)


def _reduce_impl(impl: Impl) -> tuple[Any, ...]:
    return select, (impl.node, [impl.name] if impl.source == "priority" else [])


def _reduce_primitive(primitive: Primitive) -> tuple[Any, ...]:
    runner = primitive._runner
    weights, bias = (None, None) if runner.packed is None else (runner.packed.weights(), runner.packed.bias)
    return prepare, (primitive.impl, weights, bias, runner._constants)


copyreg.pickle(Impl, _reduce_impl)
copyreg.pickle(Primitive, _reduce_primitive)
copyreg.pickle(Product, _reduce_primitive)
