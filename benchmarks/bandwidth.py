"""How fast this machine reads memory, with no other work: the most that a decoding step could draw."""

from __future__ import annotations

from time import perf_counter

import numpy as np

from cpudispatch.compile.compiler import Generator
from cpudispatch.compile.drivers import Record, call, fields, task
from cpudispatch.compile.vector import Builder
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.runtime.program import Program, Step, resolve, slot

_BYTES, _PIECE = 256 << 20, 8 << 20


@Generator
def _read(k: Builder, streams: int) -> None:
    source, result = k.arguments(2)
    sums = [k.splat(0)] * streams
    with k.loop(_PIECE // streams, step=k.vector_bytes, carry=sums) as at:
        sums[:] = [total + k.load(source + (at + _PIECE // streams * i)) for i, total in enumerate(sums)]
    k.store(sum(sums[1:], sums[0]), result)


@task(fields("kernel source"))
def _read_piece(args: Record, frame: int, item: int, scratch: int) -> None:
    call(args.kernel, resolve(frame, args.source) + item * _PIECE, scratch)


def bytes_per_second() -> float:
    """On cpudispatch's threads, each reading the number of streams side by side that suits the CPU best."""
    data, medians = np.ones(_BYTES, np.uint8), []
    for streams in (1, 2, 4, 8):
        args = {"kernel": _read(usable_isas()[0], np.int32, streams), "source": slot(0)}
        program, seconds = Program([Step(_read_piece, args, _BYTES // _PIECE, 0.01, 64)]), []
        for _ in range(7):
            start = perf_counter()
            program.run(data)
            seconds.append(perf_counter() - start)
        medians.append(float(np.median(seconds)))
    return _BYTES / min(medians)
