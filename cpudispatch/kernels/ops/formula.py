"""The kernel of an elementwise formula. Its constants are operands, so only its structure is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...compile import functions
from ...compile.compiler import Generator
from ...compile.value import Value, element_type
from ...compile.vector import Builder, typed
from . import scalar_functions, trigonometry
from .frame import Rows, compare, maximum, minimum

_BYTE = element_type(np.dtype(bool))


def _clip(k: Builder, x: Value, low: Value, high: Value) -> Value:
    x = k.select(compare(k, "<", x, low), low, x)
    return k.select(compare(k, ">", x, high), high, x)


# Each takes a builder of the operands' type.
_CHEAP: dict[str, Callable[..., Value]] = {
    "add": lambda k, a, b: a + b,
    "sub": lambda k, a, b: a - b,
    "mul": lambda k, a, b: a * b,
    "div": lambda k, a, b: a / b if a.is_float else scalar_functions.quotient(k, a, b),
    "neg": lambda k, x: -x,
    "abs": lambda k, x: k.unary("fabs", x) if x.is_float else k.select(compare(k, "<", x, x.like(0)), -x, x),
    "sqrt": lambda k, x: k.unary("sqrt", x),
    "max": maximum,
    "min": minimum,
    "clip": _clip,
    "relu": lambda k, x: k.at_least(x, 0),
    "leaky_relu": lambda k, x, slope: functions.activation(k, x, "leaky_relu", slope, slope),
    "hardswish": lambda k, x: functions.activation(k, x, "hardswish", x, x),
    "round": scalar_functions.nearest_even,
    "floor": scalar_functions.floor,
    "ceil": lambda k, x: -scalar_functions.floor(k, -x),
    "less": lambda k, a, b: compare(k, "<", a, b).cast("zext", _BYTE),
    "less_equal": lambda k, a, b: compare(k, "<=", a, b).cast("zext", _BYTE),
    "equal": lambda k, a, b: compare(k, "==", a, b).cast("zext", _BYTE),
    "is_nan": lambda k, x: x.differs(x).cast("zext", _BYTE),
    "sort_key": scalar_functions.sort_key,
    "where": lambda k, condition, a, b: k.select(condition.differs(0), a, b),
}
_COSTLY: dict[str, Callable[..., Value]] = {
    "exp": functions.exp,
    "erf": functions.erf,
    "gelu": functions.gelu,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "silu": functions.silu,
    "log": scalar_functions.log,
    "expm1": functions.expm1,
    "softplus": scalar_functions.softplus,
    "pow": scalar_functions.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "atan": trigonometry.atan,
}


class Term(NamedTuple):
    """One line of a formula. Arguments count the operands first, then the earlier terms."""

    function: str
    arguments: tuple[int, ...]
    dtype: str


def is_costly(function: str | None) -> bool:
    return function in _COSTLY


def formula_cost(formula: Sequence[Term]) -> float:
    """The time for an element, in copies of one."""
    return 1 + sum(4 if term.function in _COSTLY else 0.25 for term in formula)


@Generator
def formula_rows(
    k: Builder, width: int, formula: tuple[Term, ...], kinds: tuple[tuple[str, bool], ...]
) -> None:
    """`kinds` gives each input's type, and whether it is the same all along a row."""
    rows = Rows(k, 1 + len(kinds), width)
    builders = [typed(k, name) for name in (*(name for name, _ in kinds), *(term.dtype for term in formula))]
    with rows.each_row() as (y, *inputs):
        uniform = {
            number: k.spread(k.read(address, builders[number].vector.element))
            for number, address in enumerate(inputs)
            if kinds[number][1]
        }
        with rows.each_vector() as at:
            values = [
                uniform[number] if number in uniform else _load_raw(rows, builders[number], address, at)
                for number, address in enumerate(inputs)
            ]
            for function, arguments, dtype in formula:
                operands, builder = [values[number] for number in arguments], builders[arguments[-1]]
                if function == "cast":
                    values.append(scalar_functions.cast(k, operands[0], builder.dtype, np.dtype(dtype)))
                elif function == "quantize":
                    values.append(scalar_functions.quantize(builder, np.dtype(dtype), *operands))
                elif function == "dequantize":
                    steps, scale, zero = operands
                    values.append((builder.convert(steps, builders[arguments[0]].dtype) - zero) * scale)
                else:
                    values.append((_CHEAP | _COSTLY)[function](builder, *operands))
            rows.store(values[-1], y + at * builders[-1].itemsize)


def _load_raw(rows: Rows, k: Builder, row: Value, at: Value) -> Value:
    """A 16-bit float stays as its bits, until the formula casts it."""
    bits = k if k.itemsize != 2 else typed(k, "uint16")
    return rows.load(bits, row + at * k.itemsize)
