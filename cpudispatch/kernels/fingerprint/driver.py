"""Fingerprints of regions of memory, which tell whether any bit in them has changed."""

import os
from collections.abc import Sequence

import numpy as np

from ...compile.drivers import Record, call, fields, pointer, task
from ...machine.cpu import usable_isas
from ...runtime import memory
from ...runtime.program import Program, Step, resolve, slot
from .generator import DIGEST_WORDS, STREAMS, hash_bytes

_PIECE_BYTES = 256 << 10  # long streams, and a key that stays in cache
_WIDEST_VECTOR = 64
_BYTES_PER_SECOND = 20e9  # about what one core reads from memory

# Drawn in each process, so that there is no change that always goes unseen.
_KEY = memory.empty(_PIECE_BYTES // STREAMS + 2 * _WIDEST_VECTOR)
_KEY[:] = np.frombuffer(os.urandom(_KEY.size), np.uint8)


@task(fields("kernel key pieces digests"))
def _hash_piece(args: Record, frame: int, item: int, scratch: int) -> None:
    pieces = pointer(args.pieces, np.int64)
    source, size = pieces[2 * item], pieces[2 * item + 1]
    if size < _WIDEST_VECTOR:
        for at in range(_WIDEST_VECTOR):
            pointer(scratch, np.uint8)[at] = pointer(source, np.uint8)[at % size]
        source, size = scratch, _WIDEST_VECTOR
    call(args.kernel, source, args.key, resolve(frame, args.digests) + item * DIGEST_WORDS * 8, size)


class Fingerprinter:
    """Of regions, each an address and a size in bytes. They must be readable whenever `take` is called."""

    def __init__(self, regions: Sequence[tuple[int, int]], max_isa: str | None = None) -> None:
        pieces = [
            (number, address + start, min(size - start, _PIECE_BYTES))
            for number, (address, size) in enumerate(regions)
            for start in range(0, size, _PIECE_BYTES)
        ]
        table = np.array(pieces, np.int64).reshape(-1, 3)
        self._owners = table[:, 0]
        args = {
            "kernel": hash_bytes(max(usable_isas(max_isa), key=lambda isa: isa.level), np.int32),
            "key": _KEY,
            "pieces": table[:, 1:].copy(),
            "digests": slot(0),
        }
        seconds = int(table[:, 2].sum()) / _BYTES_PER_SECOND
        self._program = Program([Step(_hash_piece, args, len(table), seconds, _WIDEST_VECTOR)])

    def take(self) -> np.ndarray:
        digests = np.empty((len(self._owners), DIGEST_WORDS), np.int64)
        self._program.run(digests)
        return digests

    def changed(self, before: np.ndarray) -> set[int]:
        """The numbers of the regions that have changed since `before` was taken."""
        differs = self.take() != before
        return set(self._owners[differs.any(axis=1)].tolist()) if differs.any() else set()
