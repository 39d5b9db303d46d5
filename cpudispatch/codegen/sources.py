"""A digest of the source that shapes a piece of generated code, so that no cached code outlives an edit."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from ..base.version import __version__

_RELATIVE_IMPORT = re.compile(rb"^from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def source_digest(function: Callable[..., Any]) -> str:
    """Covers the function's file. Its bytecode stands in for that when it was typed at a prompt."""
    code = function.__code__
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    return file_digest(Path(code.co_filename)) + repr((code.co_code, code.co_names, numbers))


@cache
def file_digest(path: Path) -> str:
    """Covers a file, the compiler, and all that they reach by relative imports."""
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
    text = path.read_bytes()
    imported = []
    for dots, module, names in _RELATIVE_IMPORT.findall(text):
        base = path.parents[len(dots) - 1].joinpath(*module.decode().split("."))
        if module and base.with_suffix(".py").is_file():
            imported.append(base.with_suffix(".py"))
        else:
            imported += [base / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
    return hashlib.sha256(text).digest(), imported
