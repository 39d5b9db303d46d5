"""Finds the syntax tree of a function, and proves that it is the function that this process holds.

A file can change after it was imported, as in an upgrade. So its text is kept when a driver is defined, and
a text is used only if it compiles to the function's own bytecode.
"""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any

from ...errors import UnsupportedError
from ..keys import bytecode


def keep_source(function: Any) -> None:
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        raise TypeError(f"a driver or a helper must be a function made by `def`, got {function!r}")
    _first_text(function.__code__.co_filename)


@cache
def _first_text(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""


def definition_of(function: Any) -> ast.FunctionDef:
    code = function.__code__
    wanted = code.co_qualname, bytecode(code).digest
    for text in _texts(function):
        if found := _definitions(text).get(wanted):
            return found
    raise UnsupportedError(
        f"compiling {function.__module__}.{code.co_qualname} needs its source, but {code.co_filename} "
        "is missing or is not what Python imported"
    )


def _texts(function: Any) -> Iterator[str | bytes]:
    path = function.__code__.co_filename
    yield _first_text(path)
    linecache.checkcache(path)  # for a module that was reloaded, or lies in an archive or a notebook
    yield "".join(linecache.getlines(path, function.__globals__))


@lru_cache(maxsize=16)
def _definitions(text: str | bytes) -> dict[tuple[str, bytes], ast.FunctionDef]:
    """Each `def` of a text, by its qualified name and the digest of its bytecode."""
    try:
        tree = ast.parse(text)
        codes = [compile(tree, "", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):  # a file that is half written
        return {}
    for code in codes:  # which grows
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    by_place = {
        (node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    return {
        (code.co_qualname, bytecode(code).digest): node
        for code in codes
        if (node := by_place.get((code.co_name, code.co_firstlineno)))
    }
