"""A way into short programs that checks the arrays natively.

Checks in Python and a call through ctypes take some 3 µs, many times what a 16×16 product does. A shortcut
is a built-in function of CPython's, `shortcut(y, *inputs)`. If the arrays are exactly what the program
wants it runs and returns True. Otherwise it does nothing, and the caller takes the long way, which converts
arrays and words errors. Shortcuts share one block of memory; one that finds it in use does nothing either.
"""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from ..compile.compiler import Generator
from ..compile.value import INDEX, INT32, Value
from ..compile.vector import Builder
from ..machine.isa import ISAS
from ..machine.threads import MAX_THREADS
from . import scheduler
from .pool import pool
from .program import FAILURE, Program
from .system import ARRAY_DATA, TUPLE_ITEMS, keep_for_ever

_MAX_SECONDS = 1e-3  # beyond this the long way's cost does not matter
_SECONDS_ALONE = 8e-6  # up to this a program keeps the GIL and needs no second core
_MEMORY_BYTES = 64 << 20  # scratch for some sixty threads; only the pages in use are ever touched

# Fixed by the binary interfaces of CPython and NumPy.
_TYPE = ARRAY_DATA - 8
_NDIM, _SHAPE, _DTYPE, _FLAGS = (ARRAY_DATA + 8 * word for word in (1, 2, 5, 6))
_SCALAR_TYPE, _BYTE_ORDER = ARRAY_DATA, ARRAY_DATA + 10  # in a dtype
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_METH_FASTCALL = 0x80

# A shortcut's table of integers: this head, and then for each array these fields and its extents.
_HEAD = "to_bool drop_gil take_gil launch program memory in_use threads ndarray count".split()
_ARRAY = ("type", "flags", "nbytes", "ndim")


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

    # `in_use` changes only under the GIL. `threads` is 0 for a program that keeps the GIL.
    in_use = k.load_pointer(table + 8 * _HEAD.index("in_use"))
    require(count.equals(head["count"]) & k.load_index(in_use).equals(0))
    first = table + 8 * len(_HEAD)
    output_bytes = k.load_index(first + 8 * _ARRAY.index("nbytes"))
    cursor = [first]
    with k.loop(count, carry=cursor) as i:
        wanted = {name: k.load_index(cursor[0] + 8 * field) for field, name in enumerate(_ARRAY)}
        array, extents = k.load_pointer(arrays + i * 8), cursor[0] + 8 * len(_ARRAY)
        require(k.load_index(array + _TYPE).equals(head["ndarray"]))
        ndim, flags = (k.read(array + field, INT32).cast("zext", INDEX) for field in (_NDIM, _FLAGS))
        # Equal dtypes need not be one object, as after unpickling, but they share their scalar type.
        dtype = k.load_pointer(array + _DTYPE)
        require(k.load_index(dtype + _SCALAR_TYPE).equals(wanted["type"]) & ndim.equals(wanted["ndim"]))
        require(
            k.read(dtype + _BYTE_ORDER, ir.IntType(8)).differs(ord(np.dtype("f4").newbyteorder().byteorder))
        )
        require((flags & wanted["flags"]).equals(wanted["flags"]))
        with k.loop(ndim * 8, step=8) as at:
            require(k.load_index(k.load_pointer(array + _SHAPE) + at).equals(k.load_index(extents + at)))
        start = k.load_index(array + ARRAY_DATA)
        k.write(start, slots + i * 8)
        output = k.load_index(slots)
        require(i.equals(0) | (start + wanted["nbytes"] <= output) | (start >= output + output_bytes))
        cursor[0] = extents + ndim * 8
    failure = slots + (8 * FAILURE - 16)
    k.write(k.index(0), failure)
    with k.when(head["threads"].equals(0)):
        call(head["launch"], head["program"], head["memory"], 1, 0, 0)
    with k.when(head["threads"] > 0):
        k.write(k.index(1), in_use)
        thread_state = call(head["drop_gil"])
        call(head["launch"], head["program"], head["memory"], head["threads"], 0, 0)
        call(head["take_gil"], thread_state)
        k.write(k.index(0), in_use)
    require(k.load_index(failure).equals(0))  # the long way raises it
    k.give(call(head["to_bool"], 1))


@cache
def _shared() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """CPython's definition of the built-in, the memory that it runs in, and whether that is in use."""
    code, name = _check_and_launch(ISAS["uni"], np.int64), np.frombuffer(b"shortcut\0", np.uint8)
    definition = np.array([name.ctypes.data, code.address, _METH_FASTCALL, 0], np.int64)
    block, in_use = (
        np.frombuffer(mmap.mmap(-1, _MEMORY_BYTES, access=mmap.ACCESS_COPY), np.uint8),
        np.zeros(1, np.int64),
    )
    if hasattr(os, "register_at_fork"):  # the thread that was using the block is not in the child
        os.register_at_fork(after_in_child=lambda: in_use.fill(0))
    keep_for_ever((code, name, definition, block, in_use))
    return definition, block, in_use


def shortcut(
    program: Program, arrays: Sequence[tuple[tuple[int, ...], np.dtype]]
) -> Callable[..., bool] | None:
    """A shortcut for arrays of these shapes and types, the output first; None if `program` is not short."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    seconds = program.seconds
    threads = min(MAX_THREADS, (_MEMORY_BYTES - program.memory_bytes(0)) // program.scratch_stride)
    if not has_gil or len(program.launches) != 1 or seconds > _MAX_SECONDS or threads < 1:
        return None
    definition, block, in_use = _shared()
    functions = (
        ctypes.pythonapi.PyBool_FromLong,
        ctypes.pythonapi.PyEval_SaveThread,
        ctypes.pythonapi.PyEval_RestoreThread,
    )
    table: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    table += [scheduler.launch.code.address, program.launches[0], block.ctypes.data, in_use.ctypes.data]
    table += [
        0 if seconds <= _SECONDS_ALONE else threads if program.is_shared else 1,
        id(np.ndarray),
        len(arrays),
    ]
    for index, (shape, dtype) in enumerate(arrays):
        flags = _C_CONTIGUOUS if index else _C_CONTIGUOUS | _WRITEABLE
        table += [id(dtype.type), flags, math.prod(shape) * dtype.itemsize, len(shape), *shape]
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin = new_builtin(definition.ctypes.data, (np.array(table, np.int64), program, tuple(arrays)), None)

    def on_the_pool(*arrays: Any) -> bool:
        return (pool.threads or pool.start()) <= threads and builtin(*arrays)

    return on_the_pool if program.is_shared and seconds > _SECONDS_ALONE else builtin
