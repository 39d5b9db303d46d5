"""The `Code` of a function that Numba compiles. Numba is imported only if the cache does not hold it.

Only this package's functions are cached. Anybody else's can depend on what no key covers, such as another
library, and may need Numba's runtime, so it is compiled in each process.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from .. import simd
from ..base import installation
from ..base.locking import LOCK
from ..machine.isa import Isa
from . import compiler, progress
from .numba_parameters import Parameter
from .sources import fingerprint

# Numba compiles a helper that our kernels share only once.
_our_clones: dict[Any, Any] = {}


_may_compile = ContextVar("may_compile", default=True)


class _NotCompiled(Exception):
    pass


@contextmanager
def only_if_compiled() -> Iterator[None]:
    """Leave the block at the first function that Numba would have to compile."""
    token = _may_compile.set(False)
    try:
        with suppress(_NotCompiled):
            yield
    finally:
        _may_compile.reset(token)


def is_ours(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith(f"{__name__.partition('.')[0]}.kernels.numba.")


class NumbaFunction:
    """A plain or an `@njit` function, and what has been compiled from it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._clones = _our_clones if is_ours(function) else {}
        self._loaded: dict[tuple[Any, ...], compiler.Code] = {}

    def __call__(self, isa: Isa, parameters: Sequence[Parameter]) -> compiler.Code:
        """It returns 0, or what `reraise` takes."""
        if (isa, *parameters) not in self._loaded:
            self._loaded[isa, *parameters] = self._load(isa, parameters)
        return self._loaded[isa, *parameters]

    def assembly(self, isa: Isa, parameters: Sequence[Parameter]) -> str:
        """The code as text. The host need not have `isa`."""
        return compiler.assembly(self._ir(isa, parameters, "kernel"), isa)

    def _key(self, isa: Isa, parameters: Sequence[Parameter]) -> str | None:
        """Our kernels use only `simd` and their neighbours."""
        if not is_ours(self.function):
            return None
        files = self.function.__code__.co_filename, simd.__file__, __file__
        folders = tuple(os.path.dirname(file).removeprefix(installation.FOLDER) for file in files)
        sources = fingerprint(folders)
        recipe = sources, self.function.__module__, self.function.__qualname__, isa, parameters
        return sources and hashlib.sha256(repr(recipe).encode()).hexdigest()

    def _load(self, isa: Isa, parameters: Sequence[Parameter]) -> compiler.Code:
        name = compiler.name_for(self.function, isa, key := self._key(isa, parameters))
        if key and (stored := compiler.load_stored(name)):
            return stored
        if not _may_compile.get():
            raise _NotCompiled
        with progress.compiling():
            text = self._ir(isa, parameters, name)
            is_kept = key is not None and key == self._key(isa, parameters)
            return compiler.build(text, isa, name, is_kept=is_kept, stands_alone=is_ours(self.function))

    def _ir(self, isa: Isa, parameters: Sequence[Parameter], name: str) -> str:
        with LOCK:
            from . import numba_ir
        alone = is_ours(self.function)
        return numba_ir.to_ir(self.function, parameters, isa, name, self._clones, stands_alone=alone)


def reraise(exception: int) -> None:
    with LOCK:
        from . import numba_ir
    numba_ir.reraise(exception)
