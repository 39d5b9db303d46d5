"""Object files on disk. Loading a damaged one would crash or compute nonsense, so each has a checksum.

The cache only saves time: whatever goes wrong with it, the code is generated again.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

# `settings` imports this when it needs it. Here that happens under the lock that a fork waits for.
import platformdirs  # noqa: F401

from ..base.settings import cache_dir

MAX_BYTES = 128 << 20  # some 20,000 kernels
_PRUNE_EVERY = 64  # writes, on average
_CHECKSUM_BYTES = 32
_UNUSABLE = (OSError, RuntimeError)  # the second is for a user without a home folder


def folder() -> Path:
    return cache_dir() / "objects"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    """The object stored under `name`, if it is whole."""
    try:
        content = (folder() / f"{name}.o").read_bytes()
    except _UNUSABLE:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(name, code) else None


def write(name: str, code: bytes) -> None:
    """Store an object. Another process sees all of it or nothing."""
    checksum = _checksum(name, code)
    with suppress(*_UNUSABLE):
        unfinished = folder() / f"{name}.{os.urandom(6).hex()}.part"
        folder().mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_bytes(checksum + code)
            unfinished.replace(folder() / f"{name}.o")
        finally:
            unfinished.unlink(missing_ok=True)
        # Listing the folder takes longer than generating a kernel, and a count would not span processes.
        if checksum[0] % _PRUNE_EVERY == 0:
            prune(MAX_BYTES)


def _entries() -> list[tuple[float, int, Path]]:
    """(time written, size, path) of each file, oldest first."""
    entries = []
    for path in (*folder().glob("*.o"), *folder().glob("*.part")):
        with suppress(FileNotFoundError):  # another process may be pruning
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    return sorted(entries)


def usage() -> tuple[int, int]:
    """The number of files and their bytes."""
    entries = _entries()
    return len(entries), sum(size for _, size, _ in entries)


def prune(limit: int) -> None:
    """Delete the oldest files until at most `limit` bytes are left. A limit of 0 clears the cache."""
    entries = _entries()
    total = sum(size for _, size, _ in entries)
    for _, size, path in entries:
        if limit and total <= limit:
            break
        path.unlink(missing_ok=True)
        total -= size
