"""Symbolic sizes agree with plain integers wherever their guards hold, in Python and natively."""

import operator
import random
from functools import lru_cache

import numpy as np
import pytest

from cpudispatch.base import symbols
from cpudispatch.base.symbols import Scope, Valuation, bucket, choose, least, lower, most, symbol, upper
from cpudispatch.compile.drivers import fields, pointer, task
from cpudispatch.planning.guards import Guards
from cpudispatch.runtime.program import Program, Step, resolve, slot

BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, least, most, min]
TESTS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def calculation(seed, a, b):
    """The same random arithmetic, with branches, on sizes or on ints."""
    rng, values = random.Random(seed), [a, b, a + 3, 2 * b]
    for _ in range(8):
        x, y, function = rng.choice(values), rng.choice([*values, -3, 2, 4, 6, 40]), rng.choice(BINARY)
        if function in (operator.floordiv, operator.mod) and y == 0:
            y = 5
        values.append(function(x, y) % 1000 if function is operator.mul else function(x, y))
    values.append(choose(values[-1], values[-2], values[-3], 7))
    values.append(-values[-1] if rng.choice(TESTS)(rng.choice(values), rng.randrange(60)) else 1)
    return tuple(values)


@pytest.mark.parametrize("seeds", [range(0, 150), range(150, 300)])
def test_formulas_bounds_and_guards_agree_with_integers(seeds):
    a, b, served = symbol("a"), symbol("b"), 0
    for seed in seeds:
        with Scope({a: bucket(33 + seed % 32), b: bucket(5 + seed % 4)}) as scope:
            sizes = calculation(seed, a, b)
            bounds = [(lower(size), upper(size)) for size in sizes]
        guards = Guards([a, b], scope.guards, [sizes])
        assert scope.admits({a: 33 + seed % 32, b: 5 + seed % 4})
        for values in [(i, j) for i in range(33, 65, 3) for j in range(5, 9)]:
            shapes = guards.shapes(values)
            assert scope.admits(dict(zip((a, b), values, strict=True))) == guards.admits(values)
            if shapes:
                expected = calculation(seed, *values)
                assert Valuation(zip((a, b), values, strict=True))(sizes) == expected
                assert shapes == [expected]
                assert all(low <= x <= high for x, (low, high) in zip(expected, bounds, strict=True))
                served += 1
    assert served > 20 * len(seeds)


def test_the_usual_arithmetic_of_shapes_has_one_form():
    n, h = symbol("n"), symbol("h")
    assert -(-n // 4) is (n + 3) // 4
    assert ((n - 1) // 2 + 1 - 1) // 2 + 1 is (n + 3) // 4
    assert (n * (h - 2) * 384) // (12 * (h - 2)) is 32 * n
    assert (n * 64 + 3) % 8 == 3
    assert symbols.formula(2 * n * h + 1) == "2*n*h + 1"


def test_a_plain_number_pins_the_size_and_no_cache_hides_that():
    n, cached = symbol("n"), lru_cache(lambda size: len(range(size)))
    for value in (40, 50):
        with Scope({n: bucket(value)}) as scope:
            assert cached(n) == value
        assert [size for size in range(70) if scope.admits({n: size})] == [value]


@task(fields("y table", inner=fields("step"), pair=(np.int64, 2)))
def _write(args, frame, item, scratch):
    first = pointer(args.table, np.int64)[1] + args.pair[1]
    pointer(resolve(frame, args.y), np.int64)[item] = first + item * args.inner.step


@pytest.mark.parametrize("seconds", [1e-6, 0.3])
def test_one_program_serves_a_bucket(seconds):
    n = symbol("n")
    with Scope({n: bucket(40)}) as scope:
        args = {"y": slot(0) + 8 * n, "table": np.array([0, n // 3], object), "inner": {"step": n}}
        program = Program([Step(_write, args | {"pair": (0, 2 * n)}, n - 33, seconds)], 8 * n, [n])
    assert not scope.guards
    for size in (33, 34, 50, 64):
        y, expected = np.zeros(128, np.int64), np.zeros(128, np.int64)
        program.run(y, sizes=[size])
        expected[size : 2 * size - 33] = size // 3 + 2 * size + size * np.arange(size - 33)
        np.testing.assert_array_equal(y, expected)
