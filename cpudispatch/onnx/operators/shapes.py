"""Operators that make a tensor from sizes, and the integer arithmetic that only shapes need."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ...base.symbols import is_symbolic, larger, smaller
from ...graph.builder import GraphBuilder
from ...graph.shape_arithmetic import elements, mapped, objects, truncated_quotient
from ...graph.tensors import Tensor, constant
from ...planning.signature import is_plain
from .registry import NUMBERS, STORABLE, Call, Declined, on_sizes, operator, same_type

_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "ReduceProd": math.prod,
    "ReduceSum": sum,
    "ReduceMin": lambda sizes: reduce(smaller, sizes),
    "ReduceMax": lambda sizes: reduce(larger, sizes),
}


@on_sizes("Div", "Mod")
def divide(g: GraphBuilder, call: Call) -> Tensor:
    same_type(*call.tensors())
    a, b = (elements(tensor) for tensor in call.tensors())
    if a is None or b is None or call.attribute("broadcast") or 0 in list(b.flat):
        raise Declined
    call.dismiss("axis")  # without `broadcast`
    truncates = call.attribute("fmod")

    def result(x: int, y: int) -> int:
        if call.node.operator == "Div":
            return truncated_quotient(x, y)
        return x - y * truncated_quotient(x, y) if truncates else x % y

    return g.sizes(mapped(result, a, b), call.x.dtype)


@on_sizes(*_REDUCTIONS)
def reduce_sizes(g: GraphBuilder, call: Call) -> Tensor:
    sizes, axes = elements(call.x), call.setting(1, "axes")
    if sizes is None or sizes.ndim != 1 or not sizes.size or axes not in (None, [0], [-1]):
        raise Declined
    if call.attribute("noop_with_empty_axes"):
        raise Declined
    total = _REDUCTIONS[call.node.operator](list(sizes))
    return g.sizes(objects([total], (1,) if call.attribute("keepdims", 1) else ()), call.x.dtype)


@operator("Constant", types=None)
def constant_(g: GraphBuilder, call: Call) -> Tensor:
    """Those of the main graph have become weights. These stand in a subgraph."""
    (name,) = call.node.attributes
    value = call.attribute(name)
    if name.startswith(("value_float", "value_int")):
        value = np.array(value, np.float32 if "float" in name else np.int64)
    if not is_plain(value):
        raise Declined
    return constant(value)


@operator("ConstantOfShape", types=("int64",), settings=(0,), is_free=True)
def constant_of_shape(g: GraphBuilder, call: Call) -> Tensor:
    value, shape = call.attribute("value", np.zeros(1, np.float32)), tuple(call.required_sizes(0, "shape"))
    if value.dtype.name not in STORABLE:
        raise Declined
    if is_symbolic(shape):
        return g.expand(constant(value.reshape(())), shape)
    return g.table(_filled, shape, value.dtype, shape, value.dtype, value.tobytes())


def _filled(shape: tuple[int, ...], dtype: np.dtype, value: bytes) -> np.ndarray:
    return np.broadcast_to(np.frombuffer(value, dtype).reshape(()), shape)


@operator("Range", types=NUMBERS, settings=(0, 1, 2))
def arange(g: GraphBuilder, call: Call) -> Tensor:
    same_type(*call.tensors())
    call.dismiss("stash_type")  # whole numbers are counted exactly
    (start,), (limit,), (step,) = (call.required_sizes(position, "a bound") for position in range(3))
    if any(isinstance(number, float) and number % 1 for number in (start, limit, step)) or step == 0:
        raise Declined
    start, limit, step = (n if is_symbolic(n) else int(n) for n in (start, limit, step))
    return g.arange(larger(-((start - limit) // step), 0), start, step, call.x.dtype)


@operator("Trilu", "com.microsoft.Trilu", types=STORABLE)
def triangle(g: GraphBuilder, call: Call) -> Tensor:
    x, shift = call.x, call.optional(1)
    if x.ndim < 2:
        raise ValueError(f"the input must have at least two axes, got shape {x.shape}")
    rows, columns = g.reshape(g.arange(x.shape[-2]), (x.shape[-2], 1)), g.arange(x.shape[-1])
    if shift:
        # Beyond this the result no longer changes, and a sum could wrap.
        rows = g.apply("add", rows, g.apply("clip", g.reshape(shift, ()), -(2**40), 2**40))
    pair = (rows, columns) if call.attribute("upper", 1) else (columns, rows)
    return g.apply("where", g.apply("less_equal", *pair), x, 0)
