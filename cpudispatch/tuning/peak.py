"""The machine's arithmetic limit, measured with a loop of nothing but multiply-adds on registers."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..compile.compiler import Generator
from ..compile.vector import Builder
from ..machine.isa import Isa

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_ITERATIONS = 1 << 23  # some 20 ms, which dwarfs the start of a thread


def _chains(isa: Isa) -> int:
    """Independent sums, which must outnumber latency times ports: every register but the operands' two."""
    return isa.registers - 2


@Generator
def _multiply_adds(k: Builder) -> None:
    memory, iterations = k.arguments(pointers=1, integers=1)
    factor, addend, *sums = [k.load(memory + index * k.vector_bytes) for index in range(k.isa.registers)]
    with k.loop(iterations, carry=sums):
        sums[:] = [k.fma(total, factor, addend) for total in sums]
    for index, total in enumerate(sums):
        k.store(total, memory + index * k.vector_bytes)


def measure_peak(isa: Isa, dtype: np.dtype, threads: int, runs: int) -> float:
    """The most floating-point operations per second that this many threads reached together."""
    code = _multiply_adds(isa, dtype)

    def work(_: int) -> None:
        values = np.full(isa.registers * isa.lanes(dtype), 0.5, dtype)
        _KERNEL(code.address)(values.ctypes.data, _ITERATIONS)

    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(runs):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return 2 * threads * _ITERATIONS * _chains(isa) * isa.lanes(dtype) / min(times)
