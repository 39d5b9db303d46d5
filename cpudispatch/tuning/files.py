"""The file format that the user's store and the shipped tables share, read and written safely.

A file is JSON: a version, and a list of entries with one on each line, so that it diffs and greps well.
Nothing here knows what a plan means. Ranking checks a plan against its family before any code is made.
"""

import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..base.locking import LOCK
from ..errors import ArgumentError

VERSION = 1
MAX_BYTES = 64 << 20  # about 200,000 entries

# Seconds to wait for another writer. A write takes milliseconds, so a longer wait is a stopped process.
_LOCK_TIMEOUT = 30


class EntryKey(NamedTuple):
    """What a result holds for."""

    hw_id: str
    isa: str  # the best that was allowed, which the winner need not use
    threads: int
    node: str  # descriptor.node_key


# The fields of an `EntryKey`, then "impl" and "plan", then notes for people. Unknown fields are kept.
Entry = dict[str, Any]

_REQUIRED = {"hw_id": str, "isa": str, "threads": int, "node": str, "impl": str, "plan": object}


class TuningFileError(ArgumentError):
    """A tuning file is damaged, or in a format that this release does not know."""


@dataclass
class TuningFile:
    """All that is in one file."""

    entries: dict[EntryKey, Entry] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)  # every other top-level field


def key_of(entry: Entry) -> EntryKey:
    return EntryKey(*(entry[name] for name in EntryKey._fields))


def read(path: Path) -> TuningFile:
    """Read and check a file. One that is missing or empty has no entries yet."""
    if not path.exists():
        return TuningFile()
    if not path.is_file():
        raise TuningFileError("it is not a regular file")
    if path.stat().st_size > MAX_BYTES:
        raise TuningFileError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    data = path.read_bytes()
    if not data.strip():
        return TuningFile()
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise TuningFileError(f"it is not valid JSON ({error})") from None

    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise TuningFileError("it has no format version")
    if version > VERSION:
        raise TuningFileError(f"it has format version {version}, which needs a newer cpudispatch")
    entries = document.pop("entries", None)
    if not isinstance(entries, list):
        raise TuningFileError("it has no list of entries")
    for number, entry in enumerate(entries, 1):
        for name, kind in _REQUIRED.items():
            if not (isinstance(entry, dict) and name in entry and isinstance(entry[name], kind)):
                raise TuningFileError(f"entry {number} has no valid {name!r}")
    return TuningFile({key_of(entry): entry for entry in entries}, document)


def update(path: Path, entries: Iterable[Entry], header: dict[str, Any] | None = None) -> TuningFile:
    """Add entries to a file, keeping what others have written there, and return all that it now holds.

    The file is replaced in one step, so readers need no lock and a killed writer damages nothing.
    """
    with LOCK:
        import filelock  # slow to import, and only writers need it

    path = Path(os.path.realpath(path))  # replace what a link points to, not the link
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PermissionError("it is not a writable file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=_LOCK_TIMEOUT):
        contents = read(path)
        contents.entries.update((key_of(entry), entry) for entry in entries)
        contents.header = {"version": VERSION} | contents.header | (header or {})
        _replace(path, _format(contents))
    return contents


def _format(contents: TuningFile) -> str:
    fields = "".join(
        f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in contents.header.items()
    )
    entries = ",\n".join(f"    {json.dumps(contents.entries[key])}" for key in sorted(contents.entries))
    return f'{{\n{fields}  "entries": [\n{entries}\n  ]\n}}\n'


def _replace(path: Path, text: str) -> None:
    if len(text) > MAX_BYTES:
        raise TuningFileError(f"it would grow past the limit of {MAX_BYTES >> 20} MiB")
    # The lock makes one name enough, and the next writer clears away what a killed one left.
    draft = Path(f"{path}.new")
    draft.unlink(missing_ok=True)
    try:
        with draft.open("x", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
