"""Kernels that need a whole row before they can give any of it: reductions, Softmax and LayerNorm."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...compile import functions
from ...compile.compiler import Generator
from ...compile.value import INDEX, INT32, Value
from ...compile.vector import Builder, typed
from . import scalar_functions
from .frame import Rows, combiner, narrowed


def _length(k: Builder, rows: Rows) -> Value:
    return k.spread(rows.length.cast("sitofp", k.vector.element))


def _summing(k: Builder, is_long: bool) -> Builder:
    return typed(k, "float64") if is_long else k


@Generator
def reduce_rows(k: Builder, width: int, combine: str, is_long: bool) -> None:
    """One number from each row. `is_long` adds up in float64."""
    rows = Rows(k, 2, width)
    wide = _summing(k, is_long)
    with rows.each_row() as (y, x):
        total = rows.fold(lambda at: rows.load(wide, x + at * k.itemsize, k.dtype), *combiner(wide, combine))
        k.store(narrowed(k, total / _length(wide, rows) if combine == "mean" else total), y, 1)


def _store_extremes(rows: Rows, x: Value, y: Value) -> None:
    k = rows.k
    for place, (combine, neutral) in enumerate([combiner(k, "min"), (k.at_least, k.splat(-math.inf))]):
        extreme = rows.fold(lambda at: rows.load(k, x + at * k.itemsize), combine, neutral)
        k.store(extreme, y + place * k.itemsize, 1)


@Generator
def extremes_rows(k: Builder, width: int) -> None:
    """Two floats from each row: the lowest, which is NaN if any is, and the highest."""
    rows = Rows(k, 2, width)
    with rows.each_row() as (y, x):
        _store_extremes(rows, x, y)


@Generator
def locate_rows(k: Builder, width: int, combine: str, last: bool) -> None:
    """The int64 position of each row's extreme. As in NumPy, a NaN counts as one."""
    rows = Rows(k, 2, width)
    with rows.each_row() as (y, x):

        def load(at: Value) -> Value:
            return rows.load(k, x + at * k.itemsize)

        extreme = rows.fold(load, *combiner(k, combine), chains=1)
        nowhere = rows.lane().like(-1 if last else 2**31 - 1)

        def position(at: Value) -> Value:
            value = load(at)
            here = rows.lane() + k.spread(at.cast("trunc", INT32))
            return k.select(value.equals(extreme) | value.differs(value), here, nowhere)

        found = rows.fold(position, k.at_least if last else k.at_most, nowhere, chains=1)
        k.write(k.shuffle(found, found, [0]).cast("sext", INDEX), y)


@Generator
def running_sum_rows(k: Builder, width: int) -> None:
    """Each element is the sum of the row up to there, added in order."""
    rows, element = Rows(k, 2, width), k.vector.element
    with rows.each_row() as (y, x):
        total = [k.wrap(element(None))]
        with k.loop(rows.length, carry=total) as at:
            total[0] = total[0] + k.read(x + at * k.itemsize, element)
            k.write(total[0], y + at * k.itemsize)


def _total(rows: Rows, term: Callable[[Value], Value], is_long: bool) -> Value:
    """The sum of a row's terms, in every lane."""
    k, wide = rows.k, _summing(rows.k, is_long)
    return narrowed(k, rows.fold(lambda at: wide.convert(term(at), k.dtype), *combiner(wide, "sum")))


def _shifted(k: Builder, rows: Rows, x: Value) -> Callable[[Value], Value]:
    """How to load the row less its maximum. A NaN may get lost in that maximum, but comes back in a sum."""
    top = rows.fold(lambda at: rows.load(k, x + at * k.itemsize), k.at_least, k.splat(-math.inf))
    return lambda at: rows.load(k, x + at * k.itemsize) - top


@Generator
def softmax_rows(k: Builder, width: int, is_long: bool) -> None:
    rows = Rows(k, 2, width)
    with rows.each_row() as (y, x):
        shifted = _shifted(k, rows, x)

        def exponential(at: Value) -> Value:
            power = functions.exp_of_negative(k, shifted(at))
            rows.store(power, y + at * k.itemsize)
            return power

        factor = 1 / _total(rows, exponential, is_long)
        # This pass works in place, so the last vector is read before its neighbour changes it.
        end = rows.length - width if width else k.index(0)
        last = rows.load(k, y + end * k.itemsize)
        with k.loop(end, step=k.lanes) as at:
            k.store(k.load(y + at * k.itemsize) * factor, y + at * k.itemsize)
        rows.store(last * factor, y + end * k.itemsize)


@Generator
def log_softmax_rows(k: Builder, width: int) -> None:
    """The maximum's own 1 is kept out of the sum, so that a probability near 1 keeps its digits."""
    rows = Rows(k, 2, width)
    with rows.each_row() as (y, x):
        shifted = _shifted(k, rows, x)

        def smaller(at: Value) -> Value:
            return k.select(shifted(at).equals(0), k.splat(0), functions.exp(k, shifted(at)))

        ties = rows.fold(lambda at: k.select(shifted(at).equals(0), k.splat(1), 0), *combiner(k, "sum"))
        logarithm = scalar_functions.log1p(k, rows.fold(smaller, *combiner(k, "sum"), chains=1) + (ties - 1))
        with rows.each_vector() as at:
            rows.store(shifted(at) - logarithm, y + at * k.itemsize)


@Generator
def layer_norm_rows(
    k: Builder, width: int, centres: bool, is_long: bool, kinds: tuple[tuple[str, bool], ...]
) -> None:
    """`kinds` names each further operand, "scale" or "bias", and says whether it is uniform along a row.

    One that is named "extremes" gets those of the result, as from `extremes_rows`.
    The parameter is epsilon, as the bits of a float64. Unless it `centres`, the mean counts as 0.
    """
    rows = Rows(k, 2 + len(kinds), width)
    epsilon = narrowed(k, typed(k, "float64").broadcast(rows.parameters))
    share = 1 / _length(k, rows)
    with rows.each_row() as (y, x, *others):
        places = {name: address for (name, _), address in zip(kinds, others, strict=True)}
        rough_mean = (
            _total(rows, lambda at: rows.load(k, x + at * k.itemsize), is_long) * share if centres else 0
        )

        def centred(at: Value) -> Value:
            return rows.load(k, x + at * k.itemsize) - rough_mean

        # What rounding took from the mean. It matters in a row that lies far from zero.
        drift = _total(rows, centred, is_long) * share if centres else 0
        variance = _total(rows, lambda at: centred(at) * centred(at), is_long) * share - drift * drift
        factor = 1 / k.unary("sqrt", k.at_least(variance, 0) + epsilon)
        with rows.each_vector() as at:
            given = {
                name: k.broadcast(places[name])
                if is_uniform
                else rows.load(k, places[name] + at * k.itemsize)
                for name, is_uniform in kinds
                if name != "extremes"
            }
            result = k.fma((centred(at) - drift) * factor, given.get("scale", 1), given.get("bias", 0))
            rows.store(result, y + at * k.itemsize)
        if "extremes" in places:
            _store_extremes(rows, y, places["extremes"])
