"""The contents of a large file, which take memory only while they are in use.

What is mapped is a nameless copy in the folder for temporary files. A map of the file itself would change
with it, and would kill the process if someone saved another model over it.
"""

import mmap
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

# A smaller file is simply read, since each map holds a file descriptor.
MIN_MAPPED_BYTES = 4 << 20
_MIN_RELEASED_BYTES = 16 << 10


def snapshot(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as source:
        if path.stat().st_size < MIN_MAPPED_BYTES:
            return source.read()
        try:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(source, copy, 1 << 18)
                copy.flush()
                return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:  # a container may have nowhere to write
            source.seek(0)
            return source.read()


def release_pages(*values: Any) -> None:
    """Give back the memory of the snapshots that any of these lie in. They stay readable."""
    for value in values:
        if isinstance(value, np.ndarray) and value.nbytes < _MIN_RELEASED_BYTES:
            continue
        while isinstance(value, np.ndarray | memoryview):
            value = value.base if isinstance(value, np.ndarray) else value.obj
        if isinstance(value, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            value.madvise(mmap.MADV_DONTNEED)
