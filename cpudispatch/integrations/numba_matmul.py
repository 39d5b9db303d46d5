"""`matmul` in `@njit` code, where shapes are known only at run time.

The first call with given types, shapes and strides goes through Python, which selects and generates as
usual and enters the program in a hash table. Later calls find it there without the GIL. The table is only
an index of `matmul`'s own programs, and is emptied when the settings change.
"""

# Numba wants an overload and its implementation to have the same parameters, annotations included.
# mypy: allow-untyped-defs

from typing import Any

import numba
import numpy as np
from numba.core import errors, types
from numba.extending import intrinsic, overload, register_jitable
from numba.np.numpy_support import as_dtype

from ..base import remembered
from ..base.dtypes import result_dtype
from ..functional import products
from ..functional.calls import current_settings
from ..machine.threads import on_thread_change
from ..runtime.system import keep_for_ever
from .numba_launch import (
    Handle,
    announce,
    holds,
    is_absent,
    is_apart,
    keep_until_here,
    launch,
    output_for,
    record_of,
    start_of,
    words,
)

# Another thread may be running any program that was ever in the table, so none is freed. Past this many,
# at some 20 kB each, new shapes keep going through Python.
MAX_PROGRAMS = 2048
_SLOTS = 2 * MAX_PROGRAMS  # so that a search always ends at an empty one
_SMALL_PRODUCT = 20**3  # multiplications that a plain loop does in the time of a trip through Python

_OWN_PROGRAM = (None, None, None, False, (), True)  # options of `products._call`: a handle passes no sizes

_table = np.zeros(_SLOTS, np.int64)  # of handles, by open addressing
_handles: dict[tuple[Any, ...], Handle] = {}  # by settings and key
keep_for_ever((_table, _handles))
on_thread_change(lambda threads: _table.fill(0))
remembered.listeners.append(lambda: _table.fill(0))


@intrinsic
def _table_address(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # A dynamic address, so that `cache=True` does not carry it into another process.
        address = context.add_dynamic_addr(builder, _table.ctypes.data, info="cpudispatch's products")
        return builder.ptrtoint(address, context.get_value_type(types.int64))

    return types.int64(), generate


@register_jitable
def _first_slot(key: tuple[int, ...]) -> int:
    mixed = 0
    for word in key:
        mixed = (mixed * 1_000_003 + word) & 0x7FFF_FFFF
    return (mixed * 40_503 >> 12) % _SLOTS


@register_jitable
def _find(key: tuple[int, ...]) -> int:
    """A key begins with the types and ranks, so one of another length differs before its end."""
    slot = _first_slot(key)
    while True:
        handle = words(_table_address())[slot]
        if handle == 0 or holds(record_of(handle).key, key):
            return handle
        slot = (slot + 1) % _SLOTS


def _multiply_and_enter(a: np.ndarray, b: np.ndarray, out: Any, key: tuple[int, ...]) -> np.ndarray:
    y = products.matmul(a, b, out=out)
    name = (current_settings(), key)
    if name not in _handles and len(_handles) < MAX_PROGRAMS:
        # By the key's strides: on the way to Python, NumPy may have changed those of axes of extent 1.
        a_strides, b_strides = key[-a.ndim - b.ndim : -b.ndim], key[-b.ndim :]
        call = products._call((a.shape, a_strides, a.dtype, b.shape, b_strides, b.dtype), _OWN_PROGRAM)
        if call.runner.program is not None and not any(side.needs_copy for side in call.sides):
            _handles.setdefault(name, Handle(call.runner, key, swaps_inputs=call.is_mirrored))
    if name in _handles and (address := _handles[name].ready()):
        slot = _first_slot(key)
        while _table[slot] not in (0, address):
            slot = (slot + 1) % _SLOTS
        _table[slot] = address  # if threads race for a slot, the loser enters its handle at its next call
    return y


@register_jitable
def _with_a_dense_axis(x: np.ndarray) -> np.ndarray:
    """`x`, or a copy if the kernels could not read it where it lies."""
    for axis in range(max(x.ndim - 2, 0), x.ndim):
        if x.shape[axis] > 1 and x.strides[axis] == x.itemsize:
            return x
    return np.ascontiguousarray(x)


@overload(products.matmul)
def _compile_matmul(a, b, out=None):
    for name, kind in (("a", a), ("b", b)):
        if not (isinstance(kind, types.Array) and isinstance(kind.dtype, types.Number | types.Boolean)):
            raise errors.TypingError(f"{name} must be an array of numbers, got {kind}")
    if not (a.ndim and b.ndim):
        raise errors.TypingError(f"a and b must each have at least one axis, got {a} and {b}")
    if not (is_absent(out) or isinstance(out, types.Array)):
        raise errors.TypingError(f"out must be an array, got {out}")

    a_type, b_type = as_dtype(a.dtype), as_dtype(b.dtype)
    dtype = result_dtype(a_type, b_type)
    ndim = max(a.ndim, b.ndim, 2) - (a.ndim == 1) - (b.ndim == 1)
    result = types.Array(numba.from_dtype(dtype), ndim, "C") if is_absent(out) else out
    kinds = int.from_bytes(bytes([a_type.num, b_type.num, a.ndim, b.ndim]))

    @numba.njit
    def through_python(a, b, out, key):
        with numba.objmode(y=result):
            y = _multiply_and_enter(a, b, out, key)
        return y

    def by_kernels(a, b, out=None):
        left, right = _with_a_dense_axis(a), _with_a_dense_axis(b)
        key = (kinds,) + left.shape + right.shape + left.strides + right.strides
        handle = _find(key)
        if handle:
            y, fits = output_for(handle, out, dtype, ndim)
            if fits and is_apart(y, left) and is_apart(y, right):
                first, second = start_of(left), start_of(right)
                if record_of(handle).swaps_inputs:
                    first, second = second, first
                launch(handle, (start_of(y), first, second))
                keep_until_here((left, right))
                return y
        return through_python(left, right, out, key)

    has_kernels = dtype.kind == "f" or a_type.itemsize == b_type.itemsize == 1 < dtype.itemsize
    if has_kernels or not (a.ndim == b.ndim == 2 and is_absent(out)):
        return by_kernels
    element, is_complex = dtype.type, dtype.kind == "c"

    def by_loops(a, b, out=None):
        (m, k), n = a.shape, b.shape[1]
        # NumPy multiplies large complex matrices with its BLAS, but integers no faster than this.
        if k != b.shape[0] or (is_complex and m * n * k > _SMALL_PRODUCT):
            return through_python(a, b, out, (kinds,) + a.shape + b.shape + a.strides + b.strides)
        y = np.zeros((m, n), dtype)
        for i in range(m):
            for depth in range(k):
                factor = element(a[i, depth])
                for j in range(n):
                    y[i, j] += factor * element(b[depth, j])
        return y

    return by_loops


announce()
