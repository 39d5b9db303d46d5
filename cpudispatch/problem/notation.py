"""The pieces of oneDNN's notation that several kinds of node read and write."""

import re
from string import ascii_lowercase
from typing import Any

from ..errors import ArgumentError

EXAMPLES = "expected one like mb1_ic64oc64_ih56oh56kh3ph1, mb8ic512oc100 or 128x768:768x3072"
AXES = "dhw"
# Input, output, kernel, stride, dilation (counted from 0) and leading padding.
AXIS_LETTERS = "ioksdp"
INNER_PRODUCT_KEYS = {"mb", "ic", "oc", "id", "ih", "iw"}

_KEYS = {"mb", "g", "ic", "oc"} | {letter + axis for letter in AXIS_LETTERS for axis in AXES}
_PAIR = re.compile(r"([a-z]+)(-?[0-9]+)")
_PAIRS = re.compile(r"(?:_*[a-z]+-?[0-9]+)+_*")


def read_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def join(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def layout(axes: int, channels_last: bool = False) -> str:
    """The letters of so many axes, in their order in memory."""
    letters = ascii_lowercase[:axes]
    return f"a{letters[2:]}b" if channels_last else letters


def read_pairs(text: str) -> dict[str, int]:
    """The sizes of a layer by their keys. Text in another notation has none."""
    text = text.partition("n")[0]  # no key has this letter, which starts the problem's name
    if not _PAIRS.fullmatch(text) or not re.search("[io]c", text):
        return {}
    sizes: dict[str, int] = {}
    for key, value in _PAIR.findall(text):
        if key not in _KEYS:
            raise ArgumentError(f"{key!r} is no key of a descriptor; {EXAMPLES}")
        if key in sizes:
            raise ArgumentError(f"{key} is given twice")
        lowest = 1 if key[0] in "gks" else 0
        if int(value) < lowest:
            raise ArgumentError(f"{key} must be at least {lowest}, got {value}")
        sizes[key] = int(value)
    if "ic" not in sizes or "oc" not in sizes:
        raise ArgumentError("it needs both ic and oc")
    return {"mb": 2} | sizes  # benchdnn's default


def read_axes(sizes: dict[str, int], required: str) -> list[dict[str, int]]:
    """The values of each spatial axis by letter. An axis that is left out copies the one before it."""
    axes: list[dict[str, int]] = []
    for axis in AXES:
        given = {letter: sizes[letter + axis] for letter in AXIS_LETTERS if letter + axis in sizes}
        if given and (missing := [letter + axis for letter in required if letter not in given]):
            raise ArgumentError(f"it needs {' and '.join(missing)}")
        if given or axes:
            axes.append(given or axes[-1])
    return axes


def input_shape(sizes: dict[str, int], axes: list[dict[str, int]], options: dict[str, Any]) -> list[int]:
    size = [axis["i"] for axis in axes]
    if options.get("channels_last"):
        return [sizes["mb"], *size, sizes["ic"]]
    return [sizes["mb"], sizes["ic"], *size]
