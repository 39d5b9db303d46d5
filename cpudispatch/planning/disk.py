"""The part of the cache that holds plans: a private folder for each model, within one limit of size.

A file never changes. It appears all at once and is only ever deleted, so processes need no lock, and a map of
it stays valid. Whatever goes wrong here costs only the time to plan again.
"""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..base import settings

MAX_MODELS = 256
MAX_FILES = 4096  # for one model
# A cache leaves at least this much of the disk to others.
_RESERVE_BYTES = 1 << 30
_UNFINISHED = ".part"
_MODEL = re.compile("[0-9a-f]{32}")  # nothing else is ever deleted, since the folder may be somebody's own
_ABANDONED_SECONDS = 3600
# A model's own files make way for new ones only after this long without use, or two would evict each other.
_IDLE_SECONDS = 24 * 3600
UNUSABLE = (OSError, RuntimeError)  # the second is for a user without a home folder

_writer: threading.Thread | None = None


class File(NamedTuple):
    used: float
    nbytes: int
    path: str


def root() -> Path:
    return settings.cache_dir().absolute() / "plans"


def is_private(folder: Path) -> bool:
    """Whether nobody but this user, or the administrator, can have put something there."""
    status = folder.stat()
    return not hasattr(os, "geteuid") or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)


def make_room(folder: Path, nbytes: int) -> bool:
    """Create a model's folder, and delete those used longest ago until `nbytes` more fit, if they can."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not is_private(path):
            return False
    own = sorted(_files(folder))
    room = settings.plan_cache_bytes() - nbytes - sum(file.nbytes for file in own)
    for number, file in enumerate(own):
        idle = time.time() - file.used
        is_abandoned = file.path.endswith(_UNFINISHED) and idle > _ABANDONED_SECONDS
        if is_abandoned or number < len(own) - MAX_FILES or (room < 0 and idle > _IDLE_SECONDS):
            delete(file.path)
            room += file.nbytes
    if room < 0 or shutil.disk_usage(folder).free < nbytes + min(4 * nbytes, _RESERVE_BYTES):
        return False
    others = [other for other in _models(folder.parent) if other.path != str(folder)]
    for number, other in enumerate(sorted(others, reverse=True), 2):
        room -= other.nbytes
        if room < 0 or number > MAX_MODELS:
            shutil.rmtree(other.path, ignore_errors=True)
    return True


def write(path: Path, pieces: Iterable[Any]) -> None:
    """Only the user can read it, since it may hold weights."""
    unfinished = path.with_name(os.urandom(8).hex() + _UNFINISHED)
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(pieces)
        unfinished.replace(path)
    finally:
        delete(unfinished)


def touch(path: Path) -> None:
    """Note that it is in use, where the cache can be written."""
    with suppress(OSError):
        os.utime(path)


def delete(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)


def in_turn(job: Callable[[], None], *, is_long: bool) -> None:
    """Do jobs in order, and a long one on a thread that no caller waits for. The process's exit does."""
    global _writer
    before = _writer if _writer and _writer.is_alive() else None

    def work() -> None:
        if before:
            before.join()
        with suppress(*UNUSABLE, MemoryError):
            job()

    if before or is_long:
        with suppress(RuntimeError):  # the system has no more threads, or Python is ending
            (thread := threading.Thread(target=work, name="cpudispatch-store", daemon=False)).start()
            _writer = thread
            return
    work()


def finish_writing() -> None:
    if _writer:
        _writer.join()


def usage() -> tuple[int, int]:
    """The number of models and their bytes."""
    models = [model for model in _models(root()) if model.nbytes]
    return len(models), sum(model.nbytes for model in models)


def clear() -> int:
    """Gives the number of models that went."""
    finish_writing()
    before = usage()[0]
    for model in _models(root()):
        shutil.rmtree(model.path, ignore_errors=True)
    return before - usage()[0]


def _models(folder: Path) -> list[File]:
    """Each one's folder, with the bytes in it. It is touched when it is used."""
    ours = [item for item in _files(folder) if _MODEL.fullmatch(os.path.basename(item.path))]
    return [item._replace(nbytes=sum(file.nbytes for file in _files(item.path))) for item in ours]


def _files(folder: str | Path) -> list[File]:
    files = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # another process may be deleting
                status = entry.stat(follow_symlinks=False)
                files.append(File(status.st_mtime, status.st_size, entry.path))
    return files
