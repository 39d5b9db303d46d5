"""Large constants on disk, named by their digests. So the plans of all buckets hold one copy of a weight.

A pack is a file of many: their count, an index, and the constants. A large one is mapped. That lets
processes share its memory, and leaves on the disk what no call reads, such as most embeddings.
"""

from __future__ import annotations

import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.snapshots import MIN_MAPPED_BYTES
from ..runtime import memory
from . import disk
from .digests import digest_of, name_of, pieces_of

_SUFFIX = ".pack"
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<16sQQ")  # digest, offset and size


class Place(NamedTuple):
    pack: str
    offset: int
    nbytes: int


class Held(NamedTuple):
    """A constant whose pack is open, so that deleting the file takes nothing away."""

    digest: bytes
    place: Place
    content: np.ndarray  # of the pack


class Packs:
    """Those of one folder. Any number of threads may use this."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._indexes: dict[str, dict[bytes, Place]] = {}
        self._open: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._checked: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()

    def scan(self) -> None:
        """See what this and other processes have written and deleted."""
        indexes = {}
        with suppress(OSError):
            for name in sorted(os.listdir(self._folder)):
                if name.endswith(_SUFFIX):
                    indexes[name] = self._indexes.get(name) or self._read_index(name)
        self._indexes = indexes

    def place(self, digest: bytes) -> Place | None:
        return next((index[digest] for index in self._indexes.values() if digest in index), None)

    def hold(self, digest: bytes) -> Held:
        """Raises LookupError or OSError if the constant is not there."""
        if (place := self.place(digest)) is None:
            raise LookupError("a constant is missing")
        content = self._open.get(place.pack)
        if content is None:
            content = self._open.setdefault(place.pack, _contents(self._folder / place.pack))
            disk.touch(self._folder / place.pack)
        return Held(digest, place, content)

    def checked(self, held: Held) -> np.ndarray:
        """Its bytes. If they are damaged, this deletes the pack and raises LookupError."""
        digest, (pack, offset, nbytes), content = held
        array = content[offset : offset + nbytes]
        if self._checked.get(digest) is not content:
            if _is_cut_short(content) or digest_of(array) != digest:
                disk.delete(self._folder / pack)
                self._open.pop(pack, None)
                self._indexes = {name: index for name, index in self._indexes.items() if name != pack}
                raise LookupError("a constant is damaged")
            self._checked[digest] = content
        return array

    def write(self, constants: Mapping[bytes, np.ndarray]) -> None:
        def pieces() -> Iterator[Any]:
            end, gaps = _COUNT.size + len(constants) * _ENTRY.size, []
            yield _COUNT.pack(len(constants))
            for digest, array in constants.items():
                gaps.append(memory.aligned(end) - end)
                yield _ENTRY.pack(digest, end + gaps[-1], array.size)
                end += gaps[-1] + array.size
            for gap, array in zip(gaps, constants.values(), strict=True):
                yield bytes(gap)
                yield from pieces_of(array)

        disk.write(self._folder / (name_of(*constants) + _SUFFIX), pieces())

    def _read_index(self, name: str) -> dict[bytes, Place]:
        """Damage that this does not see shows when a constant is checked."""
        with suppress(OSError, struct.error), open(self._folder / name, "rb") as file:
            size, (count,) = os.fstat(file.fileno()).st_size, _COUNT.unpack(file.read(_COUNT.size))
            entries = list(_ENTRY.iter_unpack(file.read(min(count * _ENTRY.size, size))))
            if entries and entries[-1][1] + entries[-1][2] == size:
                if name == name_of(*(digest for digest, _, _ in entries)) + _SUFFIX:
                    return {digest: Place(name, offset, nbytes) for digest, offset, nbytes in entries}
        disk.delete(self._folder / name)
        return {}


def _contents(path: Path) -> np.ndarray:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= MIN_MAPPED_BYTES:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        # Through a view, so that slices have this array as their base and keep it alive.
        content = np.frombuffer(memory.empty(size).data, np.uint8)
        file.readinto(content.data)
        return content


def _is_cut_short(content: np.ndarray) -> bool:
    """Reading a map past the end of its file would kill the process."""
    whole = getattr(content.base, "obj", None)
    return isinstance(whole, mmap.mmap) and whole.size() < content.size
