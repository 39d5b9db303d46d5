"""A driver computes what the same function computes in Python."""

import ctypes
import itertools

import numpy as np
import pytest

from cpudispatch.runtime.native import Driver, address_of, fields, helper, pointer, record_at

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
