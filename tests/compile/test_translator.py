"""A driver computes what the same function computes in Python."""

import ctypes
import functools
import itertools

import numpy as np
import pytest
import random_drivers

from cpudispatch.compile.drivers import Driver, address_of, fields, helper, pointer, record_at

PRIMES = (2, 3, 5)
INNER = fields("a b")
LAYOUT = fields("count", small=np.int16, byte=np.uint8, grid=(np.int32, (2, 3)), parts=(INNER, 2))


@helper
def arithmetic(x, y):
    quotient, rest = divmod(x, y or 7)
    return (
        quotient,
        rest,
        x // 4,
        x % -4,
        -x >> 1,
        (x << 3 ^ ~y) & 0xFF | 256,
        abs(x),
        min(x, y, 2),
        max((x, y)),
    )


@helper
def logic(x, y):
    return x and y, x or y or 9, not x, -2 < x <= y, x if x > y else -y, bool(y) + (x != y), y and x // y


@helper
def loops(x, y):
    total = turns = 0
    for i in range(x, y, 2 if x < 0 else -3):
        if i == 1:
            continue
        total += i
        i = 100  # which does not end the loop
    for prime, weight in ((PRIMES[x % 3], 1), (PRIMES[-1], y)):
        total = total * prime + weight
    while True:
        turns += 1
        if turns * turns > x:
            break
    return total, turns


@helper
def first_divisor(n, *, otherwise=-1):
    for prime in PRIMES:
        if n % prime == 0:
            return prime, n // prime
    return otherwise, n


@helper
def calls(x, y):
    x, y = y, x
    both = (*first_divisor(x), *first_divisor(y, otherwise=x))
    return (len(both), *both[1:])


def run(driver, *arguments):
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(driver.code.address)(*arguments)


def all_results(x, y, address):
    for item in (*arithmetic(x, y), *logic(x, y), *loops(x, y), *calls(x, y)):
        pointer(address, np.int64)[0] = item
        address += 8


def test_integers_and_control_follow_python():
    driver, found = Driver(all_results, None, None, None), np.zeros(22, np.int64)
    for x, y in itertools.product(range(-9, 10), repeat=2):
        run(driver, x, y, found.ctypes.data)
        assert found.tolist() == [*arithmetic(x, y), *logic(x, y), *loops(x, y), *calls(x, y)]


def divide(record, x, y):
    record.a, record.b = divmod(x, y)


@pytest.mark.parametrize(("x", "y", "expected"), [(5, 0, (0, 0)), (-(2**63), -1, (-(2**63), 0))])
def test_no_division_traps(x, y, expected):
    record = np.zeros((), INNER)
    run(Driver(divide, INNER, None, None), record.ctypes.data, x, y)
    assert record.item() == expected


def shuffle(record):
    record.parts[1].a = record.small + record.byte
    record.grid[1][record.count] -= record.grid[0][1]
    record_at(address_of(record, "parts"), INNER).b = record.grid[1][2]
    record.byte = 257


def test_fields_have_their_own_widths():
    record = np.array((2, -3, 200, [[1, -2, 3], [4, 5, 6]], [(0, 0), (0, 0)]), LAYOUT)
    run(Driver(shuffle, LAYOUT), record.ctypes.data)
    assert record["parts"].tolist() == [(0, 8), (197, 0)]
    assert (record["grid"].tolist(), record["small"], record["byte"]) == ([[1, -2, 3], [4, 5, 8]], -3, 1)


def with_a_list(record):
    record.a = [1][0]


def with_a_float(record):
    record.a = record.b * 0.5


def with_a_wrong_field(record):
    record.c = 1


def with_two_types(record):
    x = 1
    x = x, record.a


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (with_a_list, r"cannot compute `\[1\]`"),
        (with_a_float, "expected an integer, got float"),
        (with_a_wrong_field, "no field 'c'"),
        (with_two_types, "one type"),
    ],
)
def test_what_a_driver_cannot_do_is_named_with_its_place(function, cause):
    with pytest.raises(TypeError, match=f"(?s){cause}.*in {function.__name__}, line"):
        _ = Driver(function, INNER).code


def test_random_drivers_follow_python_or_are_refused(tmp_path):
    counts = [random_drivers.compare(seed, tmp_path) for seed in range(60)]
    assert 0 < counts.count(None) < 40 and sum(filter(None, counts)) > 600


def from_the_end(record, i):
    record.count = PRIMES[i % -3] * 100 + record.grid[-1][i] * 10 + (i >> 64 - i)


def test_negative_indices_and_long_right_shifts():
    record = np.array((0, 0, 0, [[1, 2, 3], [4, 5, 6]], [(0, 0), (0, 0)]), LAYOUT)
    run(Driver(from_the_end, LAYOUT, None), record.ctypes.data, -1)
    assert record["count"] == 500 + 60 - 1


def doubled(function):
    @functools.wraps(function)
    def wrapper(x):
        return 2 * function(x)

    return wrapper


@helper
@doubled
@helper
def twice_the_next(x):
    return x + 1


def with_a_wrapper(record):
    record.a = twice_the_next(record.b)


def test_a_wrapper_that_is_a_helper_runs_too():
    record = np.array((0, 4), INNER)
    run(Driver(with_a_wrapper, INNER), record.ctypes.data)
    assert record["a"] == 10


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return (2, 3, 5)[x]", "index must plainly lie within"),
        ("return (2, 3, 5)[x % 4]", "index must plainly lie within"),
        ("i = 0; i += x; return (2, 3, 5)[i]", "index must plainly lie within"),
        ("return (2, 3, 5)[3]", "IndexError"),
        ("return record.grid[2][0]", "outside an array of 2"),
        ("return SQUARES[x & 1]", "only a pointer, an array or a tuple"),
        ("if x:\n  y = 1\n return y", "`y` may be read before"),
        ("for y in range(x):\n  pass\n return y", "`y` may be read before"),
        ("while x:\n  y = 1\n  break\n return y", "`y` may be read before"),
        ("SQUARES += 1; return 0", "`SQUARES` may be read before"),
        ("if x:\n  return 1", "can reach its end"),
        ("for _ in range(x):\n  return 1", "can reach its end"),
        ("if x:\n  return\n return 1", "one type"),
        ("return 1 << x", "from 0 to 63"),
        ("return x << 64", "from 0 to 63"),
        ("return x >> -1", "negative"),
        ("return 1 << 63", "does not fit"),
        ("return x & 0xFFFF_FFFF_FFFF_FFFF", "does not fit"),
        ("return x + BYTE", "expected an integer, got uint8"),
        ("return x // 0", "divisor is 0"),
        ("return x.type", "cannot compute"),
        ("return wrapped(x)", "cannot compute"),
        ("return min(**x)", "cannot compute"),
        ("return f(record, x)", "recurse"),
        ("range = abs\n for x in range(x):\n  pass\n return x", "only a tuple or an array"),
        ("for x in range(0, 9, 0):\n  pass\n return x", "step"),
        ("for x in range(0, 9, 1, 1):\n  pass\n return x", "one to three"),
        ("x, y = 1, 2, 3; return x", "ValueError"),
    ],
)
def test_what_would_differ_from_python_is_refused(body, cause, tmp_path):
    path = tmp_path / "driver.py"
    path.write_text(
        f"def f(record, x):\n {body}\ndef driver(record):\n record.count = f(record, record.count)"
    )
    names = {"SQUARES": {0: 0, 1: 1}, "BYTE": np.uint8(200), "wrapped": doubled(twice_the_next)}
    exec(compile(path.read_text(), path, "exec"), names)
    helper(names["f"])
    with pytest.raises(TypeError, match=cause):
        _ = Driver(names["driver"], LAYOUT).code


def test_a_driver_returns_nothing_and_is_no_lambda():
    with pytest.raises(TypeError, match="cannot return a value"):
        _ = Driver(twice_the_next, None).code
    with pytest.raises(TypeError, match="made by `def`"):
        Driver(lambda: None)
