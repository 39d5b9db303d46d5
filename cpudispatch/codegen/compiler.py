"""From LLVM IR to an address that can be called, by way of the object cache."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache as memoize
from functools import lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from ..base.locking import LOCK
from ..errors import UnsupportedError
from ..machine.isa import ISAS, PROCESS_TRIPLE, Isa
from . import cache, objects, progress
from .sources import source_digest
from .vector import Builder

# An engine costs 0.7 MB and never unloads code. So kernels share one, which goes with its last `Code`.
_KERNELS_PER_ENGINE = 256
_KERNELS_KEPT = 1024  # for each generator, after the last primitive that used them has gone


@dataclass(frozen=True, eq=False)
class Code:
    """A loaded function. Its address is valid while this object lives."""

    address: int
    engine: Any


@memoize
def target_machine(isa: Isa) -> Any:
    """The machine that emits code for `isa`."""
    return _new_machine(isa)


def _dialect(isa: Isa) -> objects.Dialect:
    return objects.dialect_for(isa.triple or PROCESS_TRIPLE)


def _new_machine(isa: Isa) -> Any:
    if isa.triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    dialect = _dialect(isa)
    target = llvm.Target.from_triple(dialect.triple)
    features = ",".join(filter(None, [isa.llvm_features, dialect.features]))
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(isa.llvm_cpu, features, opt=3, reloc=relocation, jit=True)


def _emit(text: str, isa: Isa, *, as_assembly: bool = False) -> Any:
    with LOCK:
        machine, text = target_machine(isa), text + _dialect(isa).appendix
        # A context of its own, because the global one keeps every constant for ever.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = machine.triple
            module.data_layout = str(machine.target_data)
            module.verify()
            return machine.emit_assembly(module) if as_assembly else machine.emit_object(module)


class _Linker:
    """Loads objects into the current engine."""

    def __init__(self) -> None:
        self._engine: Any = None
        self._loaded: dict[str, Code] = {}

    def link(self, name: str, code: bytes) -> Code:
        with LOCK:
            if name not in self._loaded:
                if self._engine is None or len(self._loaded) == _KERNELS_PER_ENGINE:
                    self._engine = llvm.create_mcjit_compiler(
                        llvm.parse_assembly(""), _new_machine(ISAS["uni"])
                    )
                    self._loaded = {}
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._loaded[name] = Code(self._engine.get_function_address(name), self._engine)
            return self._loaded[name]


_linker = _Linker()


def load(origin: Callable[..., Any], isa: Isa, details: object, write: Callable[[str], str]) -> Code:
    """Load a function from the cache, or compile the IR that `write(name)` gives for a function of that name.

    The function `origin`, with the source that it reaches, and `repr(details)` must determine the IR.
    """
    key = repr(
        (origin.__qualname__, source_digest(origin), llvmlite.__version__, PROCESS_TRIPLE, isa, details)
    )
    name = f"{origin.__name__.lstrip('_')}_{isa.name}_{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    code = cache.read(name)
    if code is None:
        with progress.compiling():
            code = _emit(write(name), isa)
        # Where the process lacks such a function, the engine would give it the address 0 and say nothing.
        if missing := objects.imports(code):
            raise UnsupportedError(
                f"the {isa} code of {origin.__name__} needs {missing[0]}, but must stand alone"
            )
        cache.write(name, code)
    return _linker.link(name, code)


class Generator:
    """Decorates `write(k: Builder, *details)`. Calling it with `(isa, dtype, *details)` gives the `Code`.

    The details are hashable, and their `repr` is part of the cache key.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._load = lru_cache(maxsize=_KERNELS_KEPT)(self._load_anew)
        self.__doc__ = write.__doc__

    def __call__(self, isa: Isa, dtype: Any, *details: Hashable) -> Code:
        return self._load(isa, np.dtype(dtype), *details)

    def assembly(self, isa: Isa, dtype: Any, *details: Hashable) -> str:
        """The kernel as text. The host need not have `isa`."""
        return str(_emit(self._ir(isa, np.dtype(dtype), details, "kernel"), isa, as_assembly=True))

    def _load_anew(self, isa: Isa, dtype: np.dtype, *details: Hashable) -> Code:
        return load(self._write, isa, (dtype, details), lambda name: self._ir(isa, dtype, details, name))

    def _ir(self, isa: Isa, dtype: np.dtype, details: tuple[Hashable, ...], name: str) -> str:
        with LOCK:
            k = Builder(isa, dtype, name)
            self._write(k, *details)
            return k.finish()
