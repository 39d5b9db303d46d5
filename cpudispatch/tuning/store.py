"""The user's tuning results: one file, read when first needed and extended after each tuned node.

Trouble with the file never stops a computation. It gives one warning, the file is left as it is, and
new results last as long as the process.
"""

import hashlib
import warnings
from pathlib import Path

from . import files
from .files import Entry, EntryKey, TuningFileError


class Store:
    """One tuning file, as this process knows it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None  # why the file cannot be read or written
        self._unsaved: dict[EntryKey, Entry] = {}
        try:
            self._saved = files.read(path).entries
        except (TuningFileError, OSError) as error:
            self._saved = {}
            self.problem = f"the tuning file {path} is ignored and left as it is: {error}"
        self._warned = False
        self._digest: str | None = None

    def __len__(self) -> int:
        return len(self._saved | self._unsaved)

    def get(self, key: EntryKey) -> Entry | None:
        self._warn_once()
        return self._unsaved.get(key) or self._saved.get(key)

    def digest(self) -> str:
        """Of all results, for the keys of stored plans."""
        if (digest := self._digest) is None:
            entries = sorted((self._saved | self._unsaved).items(), key=repr)
            digest = self._digest = hashlib.sha256(repr(entries).encode()).hexdigest()
        return digest

    def put(self, entry: Entry) -> None:
        """Remember a result, and write it to the file if that is safe."""
        key = files.key_of(entry)
        self._unsaved[key] = entry
        try:
            self._saved |= files.update(self.path, [entry]).entries
            self._unsaved.pop(key, None)
        except (TuningFileError, OSError) as error:
            self.problem = f"results cannot be saved in the tuning file {self.path}: {error}"
        self._digest = None
        self._warn_once()

    def _warn_once(self) -> None:
        if self.problem and not self._warned:
            self._warned = True
            warnings.warn(self.problem, RuntimeWarning, stacklevel=3)


_stores: dict[Path, Store] = {}


def open_store(path: Path) -> Store:
    """The store for a path. Threads that race to open it all get the same one."""
    store = _stores.get(path)
    return _stores.setdefault(path, Store(path)) if store is None else store
