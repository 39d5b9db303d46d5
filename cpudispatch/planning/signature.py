"""Tells which sizes of a call's inputs become symbols, and what else a trace depends on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.symbols import Range, symbol

# A longer tensor is data, and no list of sizes.
MAX_SIZE_LIST = 64
# The sizes that a symbol stands for. 0 and 1 broadcast and vanish, so each gets a graph of its own.
SMALLEST, LARGEST = 2, 2**31 - 1
_LARGEST_IN_A_FLOAT = 2**24
# The example of a symbol while it is traced. Only a placeholder: passes must not depend on it.
_ANY_SIZE = 64

Label = int | Hashable | None
"""What is known of a size: an int if it is fixed, a name that it may share with others, or None."""


class Port(NamedTuple):
    """What a front end knows of an input before any call. Shared names and fixed sizes only save planning.

    The elements of a *setting*, such as the shape that a Reshape is given, count as sizes too.
    """

    axes: Sequence[Label] | None = None
    is_setting: bool = False
    elements: Sequence[Label] | None = None


def is_plain(value: Any) -> bool:
    """Whether this is an array of numbers, as against strings, a sequence, a map or nothing."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUST"


def signature_of(ports: Sequence[Port], values: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]]:
    """All that is not symbolic about the inputs, and the values of the symbols.

    An array's entry is its type, its shape and its contents, in which `~i` is the i-th symbol.
    """
    sizes: list[int] = []
    numbers: dict[Any, int] = {}

    def coded(labels: Sequence[Label] | None, lengths: Sequence[int]) -> tuple[int, ...]:
        codes = list(lengths)
        for axis, label in enumerate(labels if labels and len(labels) == len(codes) else [None] * len(codes)):
            if type(label) is not int and SMALLEST <= (length := codes[axis]) <= LARGEST:
                number = len(sizes) if label is None else numbers.setdefault((label, length), len(sizes))
                if number == len(sizes):
                    sizes.append(length)
                codes[axis] = ~number
        return tuple(codes)

    entries: list[Any] = []
    for port, value in zip(ports, values, strict=True):
        if not is_plain(value):
            entries.append(None)
        elif not port.is_setting or value.size > MAX_SIZE_LIST:
            entries.append((value.dtype, coded(port.axes, value.shape), None))
        elif (whole := _whole_numbers(value)) is None:
            entries.append((value.dtype, value.shape, value.tobytes()))
        else:
            # Negative numbers stay as they are, apart from the codes.
            codes = coded(port.elements, [max(number, 0) for number in whole])
            entries.append((value.dtype, value.shape, (codes, tuple(min(number, 0) for number in whole))))
    return tuple(entries), sizes


def _whole_numbers(value: np.ndarray) -> list[int] | None:
    numbers = value.ravel().tolist()
    if value.dtype.kind == "i":
        return numbers
    is_whole = value.dtype.kind == "f" and all(1 <= n <= _LARGEST_IN_A_FLOAT and n % 1 == 0 for n in numbers)
    return list(map(int, numbers)) if is_whole else None


def new_symbols(sizes: Sequence[int]) -> list[tuple[Any, Range]]:
    """What a scope takes to trace for the values that `signature_of` gave."""
    return [(symbol(f"n{i}"), Range(SMALLEST, LARGEST, _ANY_SIZE, size)) for i, size in enumerate(sizes)]
