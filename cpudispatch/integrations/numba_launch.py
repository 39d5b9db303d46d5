"""Running a program from `@njit` code, without Python and without the GIL.

Compiled code knows a program by a *handle*: the address of a record, with 0 for none. It launches only
arrays that are exactly what the program wants. Every other call goes through Python, which converts arrays
and words errors, so both give the same answers.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload, register_jitable
from numba.np.numpy_support import as_dtype

from ..compile.drivers import fields
from ..dispatch.runner import Runner
from ..runtime import scheduler
from ..runtime.pool import pool
from ..runtime.scheduler import ALIGNMENT

# `launches`, `shape` and `key` are addresses of integers. `threads` is where the pool keeps its count, or 0.
_HANDLE = fields("launch launches launch_count threads fixed_bytes thread_bytes shape key swaps_inputs")
_INT = ir.IntType(64)


class Handle:
    """A runner's program for compiled code. `key` describes the inputs that it takes, in the user's terms."""

    def __init__(self, runner: Runner, key: Sequence[int], *, swaps_inputs: bool = False) -> None:
        self.address = 0
        self._program = program = runner.program
        if program is None or program.raises or runner._is_verbose or runner.checks_addends:
            return
        self._lists = [np.array(values, np.int64) for values in (program.launches, runner.shape, key)]
        self._record = record = np.zeros((), _HANDLE)
        record["launches"], record["shape"], record["key"] = (values.ctypes.data for values in self._lists)
        record["launch"] = scheduler.launch.code.address
        record["launch_count"] = len(program.launches)
        record["threads"] = pool.address + _offset(scheduler.POOL, "threads") if program.is_shared else 0
        record["fixed_bytes"] = program.memory_bytes(0)
        record["thread_bytes"] = program.memory_bytes(1) - program.memory_bytes(0)
        record["swaps_inputs"] = swaps_inputs
        self.address = record.ctypes.data

    def ready(self) -> int:
        """The address, after starting the workers, which compiled code cannot do."""
        if self._program is not None and self._program.is_shared and not pool.threads:
            pool.start()
        return self.address


def _offset(layout: np.dtype, name: str) -> int:
    assert layout.fields is not None
    return layout.fields[name][1]


def announce() -> None:
    """Have a compile that is under way see new definitions. A later one looks for them itself."""
    if global_compiler_lock.is_locked():
        cpu_target.typing_context.refresh()


def is_array(kind: Any, dtype: Any, ndim: int) -> bool:
    """Whether a Numba type is that of arrays with this element type and number of axes."""
    return isinstance(kind, types.Array) and kind.ndim == ndim and as_dtype(kind.dtype) == dtype


def is_absent(kind: Any) -> bool:
    """Whether an argument of this type is None or was left out."""
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


def _reinterpret(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[0], context.get_value_type(signature.return_type))


@intrinsic
def words(typing_context: Any, address: Any) -> Any:
    """The memory at an address, as 64-bit integers."""
    return types.CPointer(types.int64)(types.int64), _reinterpret


@intrinsic
def record_of(typing_context: Any, handle: Any) -> Any:
    return numba.from_dtype(_HANDLE)(types.int64), _reinterpret


@intrinsic
def _call(typing_context: Any, function: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_INT] * len(arguments))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def keep_until_here(typing_context: Any, value: Any) -> Any:
    """Numba frees an array after its last use, and taking its address would be that."""
    return types.none(value), lambda context, *_: context.get_dummy_value()


@intrinsic(prefer_literal=True)
def _tuple_at(typing_context: Any, address: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(values[0], kind.as_pointer()))

    if not isinstance(count, types.IntegerLiteral):
        return None
    return types.Tuple([types.int64] * count.literal_value)(types.int64, count), generate


@register_jitable
def holds(address: int, values: tuple[int, ...]) -> bool:
    """Whether the integers at an address are these."""
    for i in range(len(values)):
        if words(address)[i] != values[i]:
            return False
    return True


@register_jitable
def start_of(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@register_jitable
def is_apart(y: np.ndarray, x: np.ndarray) -> bool:
    """Whether `x`, with any strides, lies wholly outside the dense `y`."""
    low = high = start_of(x)
    for axis in range(x.ndim):
        reach = (x.shape[axis] - 1) * x.strides[axis]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return high + x.itemsize <= start_of(y) or low >= start_of(y) + y.nbytes


@register_jitable
def launch(handle: int, addresses: tuple[int, ...]) -> None:
    """Run a program on the arrays at these addresses, the output first. Each call has its own memory."""
    program = record_of(handle)
    threads = words(program.threads)[0] if program.threads else 1
    block = np.empty(program.fixed_bytes + threads * program.thread_bytes + ALIGNMENT, np.uint8)
    memory = start_of(block) + -start_of(block) % ALIGNMENT
    for i in range(len(addresses)):
        words(memory)[2 + i] = addresses[i]
    for i in range(program.launch_count):
        _call(program.launch, (words(program.launches)[i], memory, threads, 0, 0))
    keep_until_here(block)


def output_for(handle: int, out: Any, dtype: Any, ndim: int) -> tuple[np.ndarray, bool]:
    """In compiled code: `out` or a new array, and whether the program can write it. `ndim` is a literal."""
    raise TypeError("this operation exists only in compiled code")


@overload(output_for, prefer_literal=True)
def _output_for(handle, out, dtype, ndim):  # type: ignore[no-untyped-def]
    if not isinstance(ndim, types.IntegerLiteral):
        return None
    count = ndim.literal_value
    if is_absent(out):
        return lambda handle, out, dtype, ndim: (
            np.empty(_tuple_at(record_of(handle).shape, count), dtype),
            True,
        )
    if is_array(out, as_dtype(dtype.dtype), count) and out.mutable:
        return lambda handle, out, dtype, ndim: (
            out,
            out.flags.c_contiguous and out.shape == _tuple_at(record_of(handle).shape, count),
        )
    return lambda handle, out, dtype, ndim: (out, False)
