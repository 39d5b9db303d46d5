"""The state of the package's files before its modules were imported, to notice an upgrade under a process."""

import os
from collections.abc import Iterator
from contextlib import suppress

FOLDER = os.path.dirname(os.path.dirname(__file__))


def _stamps(folder: str = FOLDER) -> Iterator[tuple[str, tuple[int, ...]]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".pyc", ".json")):
                status = entry.stat()
                yield entry.path[len(FOLDER) :], (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _stamps(entry.path)


FILES = dict(_stamps())  # by path below `FOLDER`; empty if the package lies in an archive


def is_unchanged() -> bool:
    return bool(FILES) and dict(_stamps()) == FILES
