"""A way into very short programs that checks the arrays natively.

Checks in Python and a call through ctypes take some 3 µs, many times what a 16×16 product does. A shortcut
is a built-in function of CPython's, `shortcut(y, *inputs)`. If the arrays are exactly what the program
wants it runs and returns True. Otherwise it does nothing, and the caller takes the long way, which converts
arrays and words errors. It keeps the GIL, so all shortcuts can share one block of memory.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from ..codegen.compiler import Generator
from ..codegen.value import INDEX, INT32, Value
from ..codegen.vector import Builder
from ..isa import ISAS
from . import memory, scheduler
from .program import Program
from .system import ARRAY_DATA, TUPLE_ITEMS, keep_for_ever

# Beyond this the long way's cost matters less than a second core, and other threads should have the GIL.
_MAX_SECONDS = 12e-6
_MEMORY_BYTES = 2 << 20

# Fixed by the binary interfaces of CPython and NumPy.
_TYPE = ARRAY_DATA - 8
_NDIM, _SHAPE, _DTYPE, _FLAGS = (ARRAY_DATA + 8 * word for word in (1, 2, 5, 6))
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_METH_FASTCALL = 0x80

# A shortcut's table of integers: this head, and then for each array these fields and its extents.
_HEAD = ("to_bool", "launch", "program", "memory", "ndarray", "count")
_ARRAY = ("dtype", "flags", "nbytes", "ndim")


@Generator
def _check_and_launch(k: Builder) -> None:
    """The built-in's body. Its `self` is a tuple that begins with the table."""
    own, arrays, count = k.arguments(2, 1, returns=True)
    table = k.load_pointer(k.load_pointer(own + TUPLE_ITEMS) + ARRAY_DATA)
    head = {name: k.load_index(table + 8 * i) for i, name in enumerate(_HEAD)}
    slots = k.load_pointer(table + 8 * _HEAD.index("memory")) + 16

    def call(function: Value, *arguments: Value | int) -> Value:
        pointer = k.ir.inttoptr(function.raw, ir.FunctionType(INDEX, [INDEX] * len(arguments)).as_pointer())
        return k.wrap(k.ir.call(pointer, [k.index(argument).raw for argument in arguments]))

    def require(condition: Value) -> None:
        with k.ir.if_then((~condition).raw):
            k.give(call(head["to_bool"], 0))

    require(count.equals(head["count"]))
    first = table + 8 * len(_HEAD)
    output_bytes = k.load_index(first + 8 * _ARRAY.index("nbytes"))
    cursor = [first]
    with k.loop(count, carry=cursor) as i:
        wanted = {name: k.load_index(cursor[0] + 8 * field) for field, name in enumerate(_ARRAY)}
        array, extents = k.load_pointer(arrays + i * 8), cursor[0] + 8 * len(_ARRAY)
        require(k.load_index(array + _TYPE).equals(head["ndarray"]))
        ndim, flags = (k.read(array + field, INT32).cast("zext", INDEX) for field in (_NDIM, _FLAGS))
        require(k.load_index(array + _DTYPE).equals(wanted["dtype"]) & ndim.equals(wanted["ndim"]))
        require((flags & wanted["flags"]).equals(wanted["flags"]))
        with k.loop(ndim * 8, step=8) as at:
            require(k.load_index(k.load_pointer(array + _SHAPE) + at).equals(k.load_index(extents + at)))
        start = k.load_index(array + ARRAY_DATA)
        k.write(start, slots + i * 8)
        output = k.load_index(slots)
        require(i.equals(0) | (start + wanted["nbytes"] <= output) | (start >= output + output_bytes))
        cursor[0] = extents + ndim * 8
    call(head["launch"], head["program"], head["memory"], 1, 0, 0)
    k.give(call(head["to_bool"], 1))


@cache
def _shared() -> tuple[np.ndarray, np.ndarray]:
    """CPython's definition of the built-in, and the memory that it runs in."""
    code, name = _check_and_launch(ISAS["uni"], np.int64), np.frombuffer(b"shortcut\0", np.uint8)
    definition = np.array([name.ctypes.data, code.address, _METH_FASTCALL, 0], np.int64)
    block = memory.empty(_MEMORY_BYTES)
    keep_for_ever((code, name, definition, block))
    return definition, block


def shortcut(
    program: Program, arrays: Sequence[tuple[tuple[int, ...], np.dtype]]
) -> Callable[..., bool] | None:
    """A shortcut for arrays of these shapes and types, the output first; None if `program` is not short."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    is_short = len(program.launches) == 1 and sum(step.seconds for step in program.steps) <= _MAX_SECONDS
    if not (has_gil and is_short and program.memory_bytes(1) <= _MEMORY_BYTES):
        return None
    definition, block = _shared()
    to_bool = ctypes.cast(ctypes.pythonapi.PyBool_FromLong, ctypes.c_void_p).value
    launch = scheduler.launch.code.address
    table: list[Any] = [to_bool, launch, program.launches[0], block.ctypes.data, id(np.ndarray), len(arrays)]
    for index, (shape, dtype) in enumerate(arrays):
        flags = _C_CONTIGUOUS if index else _C_CONTIGUOUS | _WRITEABLE
        table += [id(dtype), flags, math.prod(shape) * dtype.itemsize, len(shape), *shape]
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_builtin(definition.ctypes.data, (np.array(table, np.int64), program, tuple(arrays)), None)
