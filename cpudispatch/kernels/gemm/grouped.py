"""A product whose rows come in groups, each with a right side of its own, as in a mixture of experts.

The groups are known only in the call. An item finds its group, and runs the usual driver on a copy of the
product's record that describes just those rows. So a matrix without rows is never read.
"""

from dataclasses import replace

import numpy as np

from ...base.symbols import least, upper
from ...compile.drivers import Record, address_of, call, ceil_div, fields, helper, pointer, record_at, task
from ...runtime.memory import aligned
from ...runtime.program import Step, resolve
from ..operands import Ref
from .driver import PRODUCT, multiply

_RECORD_WORDS = PRODUCT.itemsize // 8


def in_groups(step: Step, choices: Ref, matrices: int, matrix_bytes: int, threads: int) -> Step:
    """Change a step that multiplies all rows by the first of several matrices.

    `choices` has the number of each row's matrix, as int64 in rising order.
    """
    assert step.task is multiply
    product, width = step.args, step.args["panel_width"]
    columns = min(product["columns_per_item"], ceil_div(product["n"], threads * width) * width)
    parts, place = ceil_div(product["n"], columns), aligned(upper(step.scratch))
    args = {
        "multiply": multiply.code,
        "choices": choices,
        "matrix_bytes": matrix_bytes,
        "place": place,
        "product": product | {"columns_per_item": columns, "column_parts": parts, "row_parts": 1},
    }
    items = least(product["m"], matrices) * parts
    return replace(step, task=_multiply_group, args=args, items=items, scratch=place + PRODUCT.itemsize)


@helper
def _end_of_group(choices: int, start: int, stop: int) -> int:
    """The first row after `start` with another matrix, or `stop`."""
    numbers, low = pointer(choices, np.int64), start + 1
    while low < stop:
        middle = (low + stop) // 2
        if numbers[middle] == numbers[start]:
            low = middle + 1
        else:
            stop = middle
    return stop


@task(fields("multiply choices matrix_bytes place", product=PRODUCT))
def _multiply_group(args: Record, frame: int, item: int, scratch: int) -> None:
    group, part = divmod(item, args.product.column_parts)
    choices, top, bottom = resolve(frame, args.choices), 0, 0
    for _ in range(group + 1):
        top, bottom = bottom, _end_of_group(choices, bottom, args.product.m)
    if top == bottom:
        return
    source, copy = pointer(address_of(args, "product"), np.int64), pointer(scratch + args.place, np.int64)
    for word in range(_RECORD_WORDS):
        copy[word] = source[word]
    own = record_at(scratch + args.place, PRODUCT)
    own.m = own.rows_per_item = bottom - top
    own.a += top * own.a_row
    own.y += top * own.y_row
    own.b += pointer(choices, np.int64)[top] * args.matrix_bytes
    call(args.multiply, scratch + args.place, frame, part, scratch)
