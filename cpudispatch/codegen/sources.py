"""A digest of the source that shapes a piece of generated code, so that no cached code outlives an edit."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..base.version import __version__

# Parsing every file would slow each start. A match too many, in a string, does no harm.
_IMPORT = re.compile(
    r"^[ \t]*(?:from +(\.*)([\w.]*) +)?import +(\((?:#.*|[^)#])*+\)|(?:.*\\\n)*.*)", re.MULTILINE
)
_PACKAGE = Path(__file__).parents[1]


def source_digest(function: Callable[..., Any]) -> str:
    """Covers the function's file. Its bytecode stands in for that when it was typed at a prompt."""
    code = function.__code__
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    return file_digest(Path(code.co_filename)) + repr((code.co_code, code.co_names, numbers))


@cache
def file_digest(path: Path) -> str:
    """Covers a file, the compiler, and all that they reach by imports, except other libraries."""
    digests: dict[Path, bytes] = {}
    waiting = [path, Path(__file__).with_name("compiler.py")]
    while waiting:
        file = waiting.pop()
        if file not in digests:
            digests[file], imported = _read(file)
            waiting += imported
    return __version__ + hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()


@cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """A file's own digest and the files that it may import. A name that is no file has neither."""
    if not path.is_file():
        return b"", []
    text = path.read_text("latin-1")
    imported = []
    for dots, module, listed in _IMPORT.findall(text):
        names = re.findall(r"[\w.]+", re.sub("#.*", "", listed))
        # A name that is taken from a package is either a module in it or comes from its `__init__.py`.
        for dotted in [module, *(f"{module}.{name}" for name in names)] if dots or module else names:
            parts = [part for part in dotted.split(".") if part]
            if root := path.parents[: len(dots)][-1] if dots else _root_of(parts[0], path.parent):
                base = root.joinpath(*parts)
                imported += [base / "__init__.py", base.parent / f"{base.name}.py"]
    return hashlib.sha256(text.encode("latin-1")).digest(), imported


@cache
def _root_of(name: str, folder: Path) -> Path | None:
    """Where an absolute import is looked for, if it is of this package or of the code in `folder`."""
    if name == _PACKAGE.name:
        return _PACKAGE.parent
    packages = list(takewhile(lambda each: (each / "__init__.py").is_file(), [folder, *folder.parents]))
    if not packages:
        return folder
    return packages[-1].parent if name == packages[-1].name else None
