"""The softmax of attention, which meets its scores a block of keys at a time.

A *state* is what some queries have gathered so far: their greatest score `top`, the `total` of the weights
exp(score - top), and the `sums` of the values times those weights. When `top` grows, the other two shrink.

A state and a block of scores are made of *lines*, each `Scoring.width` vectors long. Usually every lane is
a query, so a line of scores is one key and nothing ever crosses lanes. With `along_keys` a state is one
query's, and a line is as many keys, or elements of a value, as a vector has lanes.
"""

import math
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from ...compile import functions
from ...compile.compiler import Generator
from ...compile.value import INT32, Value
from ...compile.vector import Builder

# The lines of a state. The sums and then the queries follow. A lane's limit is an int32: it sees the lines
# whose first key has a lower number. In a window, that number must also reach the lane's floor.
TOP, TOTAL, LIMITS, FLOORS, SUMS = range(5)
# Lines that are taken side by side, to hide the exponential's latency. A block needs room to be rounded up.
CHAINS = 4
_SCALE, _SOFTCAP, _HIDDEN_SCORE, _HIDDEN_ROW = range(4)


def constants(
    dtype: np.dtype, scale: float, softcap: float | None, hidden_score: float, hidden_row: float
) -> np.ndarray:
    """The argument of that name. `hidden_row` is the result of a query that sees no key."""
    with np.errstate(over="ignore"):
        return np.array([scale / (softcap or 1), softcap or 1, hidden_score, hidden_row], dtype)


@dataclass(frozen=True)
class Scoring:
    """How a block of scores lies, and what is done to it before the exponential."""

    width: int
    along_keys: bool
    mask: str = ""  # "boolean" or "additive". It lies like the scores, and has their type.
    is_capped: bool = False
    is_windowed: bool = False
    is_scaled: bool = False  # each key and each value has a factor


def _constant(k: Builder, address: Value, number: int) -> Value:
    return k.broadcast(address + number * k.itemsize)


def _weight(k: Builder, difference: Value) -> Value:
    """Its exponential. Far below the rounding it is 0, since subnormal products take a hundred cycles."""
    negligible = difference < 0.7 * math.log(np.finfo(k.dtype).smallest_normal)
    return functions.exp_of_negative(k, k.select(negligible, k.splat(-math.inf), difference))


def _limits(k: Builder, scoring: Scoring, state: Value, vector: Value) -> list[Value]:
    """And the floors, if there is a window."""
    start, kind = state + vector * (4 * k.lanes), ir.VectorType(INT32, k.lanes)
    lines = (LIMITS, FLOORS) if scoring.is_windowed else (LIMITS,)
    return [k.read(start + line * scoring.width * k.vector_bytes, kind) for line in lines]


def _is_within(k: Builder, scoring: Scoring, limits: list[Value], first_key: Value, line: Value) -> Value:
    key = k.spread((first_key + line * (k.lanes if scoring.along_keys else 1)).cast("trunc", INT32))
    return (key < limits[0]) & (key >= limits[1]) if scoring.is_windowed else key < limits[0]


@Generator
def begin(k: Builder, width: int, along_keys: bool) -> None:
    """Start a state. Its queries are scaled, and those past the first `count` lanes become 0.

    With `has_sink`, the top is there already, as a first score without a value.
    """
    state, numbers, count, sum_lines, query_lines, has_sink = k.arguments(2, 4)
    pitch, scale = width * k.vector_bytes, _constant(k, numbers, _SCALE)
    for j in range(width):
        top, total = (state + line * pitch + j * k.vector_bytes for line in (TOP, TOTAL))
        first = [k.splat(-math.inf), k.splat(0)]
        with k.when(has_sink.differs(0), carry=first):
            first[:] = k.load(top, count - j * k.lanes), k.splat(1 / k.lanes if along_keys else 1)
        k.store(first[0], top)
        k.store(first[1], total)
    with k.loop(sum_lines + SUMS, start=SUMS) as line:
        for j in range(width):
            k.store(k.splat(0), state + line * pitch + j * k.vector_bytes)
    with k.loop(query_lines) as line:
        for j in range(width):
            at = state + (line + sum_lines + SUMS) * pitch + j * k.vector_bytes
            k.store(k.load(at, count - j * k.lanes) * scale, at)


@Generator
def sees_any(k: Builder, scoring: Scoring) -> None:
    """Whether a block's mask leaves some score to a state's queries."""
    mask, state, first_key, lines, vectors = k.arguments(2, 3, returns=True)
    lowest = float(np.finfo(k.dtype).min)
    with k.loop(lines) as line, k.loop(vectors) as j:
        own = k.load(mask + (line * scoring.width + j) * k.vector_bytes)
        is_open = own.differs(0 if scoring.mask == "boolean" else -math.inf)
        if scoring.mask == "additive":
            # Exporters hide with the lowest number. That leaves no weight once any usual score has been met.
            top = k.load(state + (j + TOP * scoring.width) * k.vector_bytes)
            is_open &= ~((own < lowest / 2) & (top > lowest * 2.0**-32))
        is_seen = is_open & _is_within(k, scoring, _limits(k, scoring, state, j), first_key, line)
        with k.ir.if_then(k.any(is_seen).raw):
            k.give(k.index(1).differs(0))
    k.give(k.index(0).differs(0))


@Generator
def weigh(k: Builder, scoring: Scoring) -> None:
    """Turn a block of scores into weights, and bring the state up to date but for adding to its sums.

    `is_cut` says that some limit or floor may lie within the block. The scales are the block's.
    """
    scores, mask, state, numbers, k_scales, v_scales, *integers = k.arguments(6, 5)
    first_key, lines, vectors, sum_lines, is_cut = integers
    pitch, wide = scoring.width * k.vector_bytes, k.widened(CHAINS)

    def scaled(x: Value, scales: Value, line: Value) -> Value:
        if not scoring.is_scaled:
            return x
        return x * (
            k.load(scales + line * pitch) if scoring.along_keys else k.broadcast(scales + line * k.itemsize)
        )

    def adjusted(score: Value, offset: Value) -> Value:
        if scoring.is_capped:
            score = functions.tanh(k, score) * _constant(k, numbers, _SOFTCAP)
        if scoring.mask == "boolean":
            return k.select(k.load(mask + offset).equals(0), _constant(k, numbers, _HIDDEN_SCORE), score)
        return score + k.load(mask + offset) if scoring.mask else score

    def parts(x: Value) -> list[Value]:
        return [k.shuffle(x, x, range(at, at + k.lanes)) for at in range(0, wide.lanes, k.lanes)]

    with k.loop(vectors) as j:
        column, own = scores + j * k.vector_bytes, state + j * k.vector_bytes
        limits = _limits(k, scoring, state, j)
        is_adjusted = bool(scoring.mask or scoring.is_capped or scoring.is_scaled)
        with k.when(is_cut.differs(0) | int(is_adjusted)), k.loop(lines) as line:
            score = scaled(k.load(column + line * pitch), k_scales, line)
            score = adjusted(score, line * pitch + j * k.vector_bytes)
            is_within = _is_within(k, scoring, limits, first_key, line)
            k.store(k.select(is_within, score, -math.inf), column + line * pitch)
        for i in range(CHAINS - 1):
            k.store(k.splat(-math.inf), column + (lines + i) * pitch)

        # A NaN gets lost in the maximum, but comes back in the total.
        old_top = k.load(own + TOP * pitch)
        tops = [old_top] * CHAINS
        with k.loop(lines, step=CHAINS, carry=tops) as line:
            start = column + line * pitch
            tops[:] = [k.at_least(top, k.load(start + i * pitch)) for i, top in enumerate(tops)]
        top = tops[0]
        for other in tops[1:]:
            top = k.at_least(top, other)
        top = k.across(top, k.at_least) if scoring.along_keys else top
        shift = k.select(top.equals(-math.inf), k.splat(0), top)

        totals, shifts = [wide.splat(0)], k.join([shift] * CHAINS, k.lanes)
        with k.loop(lines, step=CHAINS, carry=totals) as line:
            places = [column + line * pitch + i * pitch for i in range(CHAINS)]
            weights = _weight(wide, k.join([k.load(at) for at in places], k.lanes) - shifts)
            totals[0] += weights
            for i, part in enumerate(parts(weights)):
                k.store(scaled(part, v_scales, line + i), places[i])

        shrink = _weight(k, old_top - shift)
        first, *others = parts(totals[0])
        k.store(k.fma(k.load(own + TOTAL * pitch), shrink, sum(others, first)), own + TOTAL * pitch)
        k.store(top, own + TOP * pitch)
        with k.when(k.any((top > old_top) & (old_top > -math.inf))), k.loop(sum_lines) as line:
            at = own + (line + SUMS) * pitch
            k.store(k.load(at) * shrink, at)


@Generator
def divide(k: Builder, width: int) -> None:
    """Turn the sums of a state with a query in each lane into its results."""
    state, numbers, vectors, sum_lines = k.arguments(2, 2)
    pitch, hidden_row = width * k.vector_bytes, _constant(k, numbers, _HIDDEN_ROW)
    with k.loop(vectors) as j:
        own = state + j * k.vector_bytes
        total = k.load(own + TOTAL * pitch)
        factor = 1 / total
        with k.loop(sum_lines) as line:
            at = own + (line + SUMS) * pitch
            k.store(k.select(total.equals(0), hidden_row, k.load(at) * factor), at)


@Generator
def merge(k: Builder, output_dtype: np.dtype) -> None:
    """Store one query's result from its `count` states, `stride` apart, which each met a part of the keys."""
    states, y, numbers, count, stride, size = k.arguments(3, 3)
    pitch, tops, totals = k.vector_bytes, [k.splat(-math.inf)], [k.splat(0)]
    with k.loop(count, carry=tops) as part:
        tops[0] = k.at_least(tops[0], k.load(states + part * stride + TOP * pitch))
    shift = k.select(tops[0].equals(-math.inf), k.splat(0), tops[0])
    with k.loop(count, carry=totals) as part:
        state = states + part * stride
        share = _weight(k, k.load(state + TOP * pitch) - shift)
        totals[0] = k.fma(k.load(state + TOTAL * pitch), share, totals[0])
        k.store(share, state + TOP * pitch)
    total = k.across(totals[0], Value.__add__)
    with k.loop(size, step=k.lanes) as column:
        sums = [k.splat(0)]
        with k.loop(count, carry=sums) as part:
            state = states + part * stride
            own = k.load(state + SUMS * pitch + column * k.itemsize)
            sums[0] = k.fma(own, k.load(state + TOP * pitch), sums[0])
        result = k.select(total.equals(0), _constant(k, numbers, _HIDDEN_ROW), sums[0] / total)
        k.store(result, y + column * output_dtype.itemsize, size - column, output_dtype)
