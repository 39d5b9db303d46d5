"""One fingerprint of the whole package, for what is stored and then used without the modules that made it."""

import hashlib
from functools import cache

from ..base import installation
from .keys import ENVIRONMENT


def fingerprint(folders: tuple[str, ...] = ("",)) -> str | None:
    """Covers every file of the package, the interpreter, NumPy and llvmlite, but not the CPU.

    With `folders`, spelt as in `installation.FILES`, it covers only the files in those.

    It is None once a file has changed under this process, whose modules may then come from two versions.
    So ask just before storing, when all that shaped the result has been imported.
    """
    digest = _digest(folders)
    return digest if installation.is_unchanged() else None


@cache
def _digest(folders: tuple[str, ...]) -> str | None:
    whole = hashlib.sha256(ENVIRONMENT.encode())
    for name in sorted(name for name in installation.FILES if name.startswith(folders)):
        try:
            with open(installation.FOLDER + name, "rb", buffering=0) as file:
                content = file.read()
        except OSError:
            return None
        whole.update(f"{name} {len(content)} ".encode() + content)
    return whole.hexdigest()
