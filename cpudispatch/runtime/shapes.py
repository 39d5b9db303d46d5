"""The native code that runs a shape program."""

import numpy as np

from ..compile.drivers import Driver, Record, fields, helper, pointer
from ..program.image import HEADER_FIELDS
from ..program.shapes import (
    ADD,
    ADD_NUMBER,
    ADDRESS,
    FAILED,
    FIRST_SYMBOL,
    INSIDE,
    LEAST,
    NEGATIVE,
    QUOTIENT,
    REMAINDER,
    TIMES,
    TIMES_NUMBER,
)


@helper
def _execute(address: int, instructions: int, count: int) -> None:
    words, code = pointer(address, np.int64), pointer(instructions, np.int64)
    for at in range(0, 4 * count, 4):
        operation, target, a, b = code[at], code[at + 1], code[at + 2], code[at + 3]
        if operation == ADD_NUMBER:
            words[target] = words[a] + b
        elif operation == TIMES_NUMBER:
            words[target] = words[a] * b
        elif operation == ADD:
            words[target] = words[a] + words[b]
        elif operation == TIMES:
            words[target] = words[a] * words[b]
        elif operation == QUOTIENT:
            words[target] = words[a] // words[b] if words[b] else 0
        elif operation == REMAINDER:
            words[target] = words[a] % words[b] if words[b] else 0
        elif operation == LEAST:
            words[target] = min(words[a], words[b])
        elif operation == NEGATIVE:
            words[target] = words[a] < 0
        elif not a <= words[target] <= b if operation == INSIDE else words[target] == a:
            words[FAILED] = 1


def _fill(program: Record, address: int, values: int) -> None:
    words, template = pointer(address, np.int64), pointer(program.template, np.int64)
    for i in range(program.words):
        words[i] = template[i]
    words[ADDRESS] = address
    for i in range(program.symbols):
        words[FIRST_SYMBOL + i] = pointer(values, np.int64)[i]
    _execute(address, program.code, program.instructions)


fill = Driver(_fill, fields(HEADER_FIELDS), None, None)
