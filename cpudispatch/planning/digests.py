"""Digests of files, weights and keys. They are XXH3's 128 bits, since a start hashes the whole model."""

import os
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128

from ..base.snapshots import release_pages

# Pages of a map are given back after each piece, so that reading it all adds little to the peak of memory.
_PIECE_BYTES = 4 << 20
_READ_BYTES = 256 << 10  # stays in L2


def name_of(*parts: Any) -> str:
    """For values whose `repr` is complete, and the same in every process."""
    return xxh3_128(repr(parts).encode()).hexdigest()


def pieces_of(content: Any) -> Iterator[memoryview]:
    """Of bytes, a map, or a flat array of bytes."""
    view = memoryview(content)
    for start in range(0, len(view), _PIECE_BYTES):
        yield view[start : start + _PIECE_BYTES]
        release_pages(content)


def digest_of(content: Any) -> bytes:
    whole = xxh3_128()
    for piece in pieces_of(content):
        whole.update(piece)
    return whole.digest()


def file_digest(path: str | os.PathLike[str]) -> bytes:
    """As `digest_of` its contents."""
    whole, piece = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(piece):
            whole.update(piece[:count])
    return whole.digest()
