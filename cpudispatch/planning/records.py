"""Python values in a model's folder. A record is a checksummed pickle whose large arrays lie in packs."""

from __future__ import annotations

import io
import os
import pickle
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.locking import LOCK
from ..base.symbols import Atom, Size
from ..compile.compiler import Code, load_stored
from ..compile.sources import fingerprint
from ..runtime import memory
from . import disk
from .digests import digest_of, name_of
from .packs import Held, Packs

# A smaller array lies in its record.
MIN_PACKED_BYTES = 4096
# Writing more takes over a few milliseconds.
_LONG_WRITE_BYTES = 4 << 20
_CHECKSUM_BYTES = 16


class StoredRecord(NamedTuple):
    """Its `label` is a second pickle, which is quick to open and says what the value is good for."""

    label: bytes
    value: bytes
    small: bytes  # the small arrays
    arrays: list[tuple[bytes | int, int]]  # each one's digest or offset in `small`, and its size


class Folder:
    """The records of one model, for this version of the package."""

    def __init__(self, path: Path) -> None:
        self.path, self._packs = path, Packs(path)

    @classmethod
    def open(cls, *key: Any) -> Folder | None:
        """None if plans cannot be stored. The folder itself is made with its first record."""
        with suppress(*disk.UNUSABLE):
            if package := fingerprint():
                folder = cls(disk.root() / name_of(package, *key))
                disk.touch(folder.path)
                return folder
        return None

    def names(self) -> list[str]:
        with suppress(OSError):
            if disk.is_private(self.path.parent) and disk.is_private(self.path):
                return sorted(os.listdir(self.path))
        return []

    def read(self, name: str) -> StoredRecord | None:
        """For one of `names()`."""
        try:
            content = (self.path / name).read_bytes()
        except OSError:
            return None
        checksum, content = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == self._checksum(name, content):
            disk.touch(self.path / name)
            return StoredRecord(*pickle.loads(content))
        self.delete(name)
        return None

    def hold(self, record: StoredRecord) -> dict[bytes, Held]:
        """Open its packs. This and `load` raise LookupError or OSError if something is missing or damaged."""
        self._packs.scan()
        return {key: self._packs.hold(key) for key, _ in record.arrays if isinstance(key, bytes)}

    def load(self, record: StoredRecord, held: dict[bytes, Held]) -> Any:
        small = memory.empty(len(record.small))
        small.data[:] = record.small
        buffers = [
            self._packs.checked(held[key]) if isinstance(key, bytes) else small[key : key + nbytes]
            for key, nbytes in record.arrays
        ]
        return unpickled(record.value, buffers)

    def get(self, name: str) -> Any:
        """The value, or None."""
        if name in self.names() and (record := self.read(name)):
            with suppress(LookupError, OSError):
                return self.load(record, self.hold(record))
        return None

    def put(self, name: str, value: Any, label: Any = None) -> None:
        """Its arrays must not change afterwards. A value that does not pickle is passed over."""
        buffers: list[pickle.PickleBuffer] = []
        try:
            contents = _pickled(label), _pickled(value, buffers.append)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError, MemoryError):
            return
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        job = partial(self._write, name, *contents, arrays)
        disk.in_turn(job, is_long=sum(array.size for array in arrays) > _LONG_WRITE_BYTES)

    def delete(self, name: str) -> None:
        disk.delete(self.path / name)

    def stored_copy(self, array: np.ndarray) -> np.ndarray:
        """A dense array, or in its place the same bytes from a pack, which other plans may be using."""
        if array.nbytes >= MIN_PACKED_BYTES and not array.dtype.hasobject and self.names():
            self._packs.scan()
            with suppress(LookupError, OSError):
                held = self._packs.hold(digest_of(_bytes_of(array)))
                return np.ndarray(array.shape, array.dtype, self._packs.checked(held))
        return array

    def _write(self, name: str, label: bytes, value: bytes, arrays: list[np.ndarray]) -> None:
        small, places, large = bytearray(), [], {}
        for array in arrays:
            key: bytes | int = len(small)
            if array.size >= MIN_PACKED_BYTES:
                large[key := digest_of(array)] = array
            else:
                small += array.tobytes().ljust(memory.aligned(array.size), b"\0")
            places.append((key, array.size))
        content = pickle.dumps((label, value, bytes(small), places), 5)
        self._packs.scan()
        new = {digest: array for digest, array in large.items() if not self._packs.place(digest)}
        nbytes = len(content) + sum(array.size + 128 for array in new.values())
        # By now all that shaped the value has been imported, so an upgrade under this process shows.
        if fingerprint() and disk.make_room(self.path, nbytes):
            if new:
                self._packs.write(new)
            disk.write(self.path / name, [self._checksum(name, content), content])

    def _checksum(self, name: str, content: bytes) -> bytes:
        return digest_of(f"{self.path.name}/{name}".encode() + digest_of(content))


def unpickled(content: bytes, buffers: Any = ()) -> Any:
    with LOCK:  # it may import modules, and loads code
        return pickle.loads(content, buffers=buffers)


def _pickled(value: Any, take_array: Any = None) -> bytes:
    _Pickler(content := io.BytesIO(), 5, buffer_callback=take_array).dump(value)
    return content.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Code:
            return _code_named, (value.name,)
        # The formulas of one record share their symbols, and are only ever evaluated.
        if kind is Size:
            return Size, (value.terms,)
        if kind is Atom:
            return Atom, (value.name, value.operands)
        # NumPy itself would copy the types that it does not know, such as bfloat16, into the pickle.
        if kind is np.ndarray and value.flags.c_contiguous and value.size and not value.dtype.hasobject:
            return np.ndarray, (value.shape, value.dtype, pickle.PickleBuffer(_bytes_of(value).data))
        return NotImplemented


def _code_named(name: str) -> Code:
    if (code := load_stored(name)) is None:
        raise LookupError(f"{name} has left the cache")
    return code


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
