"""From LLVM IR to an address that can be called, by way of the object cache."""

import os
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache as memoize
from functools import lru_cache
from typing import Any

import numpy as np

from ..base.locking import LOCK
from ..errors import UnsupportedError
from ..machine.isa import ISAS, Isa, process_triple
from . import cache, keys, loader, objects, progress
from .vector import Builder

# LLVM's engine costs 0.7 MB and never unloads code. So kernels share one, which goes with its last `Code`.
_KERNELS_PER_ENGINE = 256
_KERNELS_KEPT = 1024  # for each generator, after the last primitive that used them has gone

Write = Callable[[Any, Isa, Any, str], str]


@dataclass(frozen=True, eq=False)
class Code:
    """A loaded function. Its address is valid while this object lives."""

    address: int
    owner: Any  # of its memory
    name: str  # its key in the cache, for `load_stored`


@memoize
def target_machine(isa: Isa) -> Any:
    """The machine that emits code for `isa`."""
    return _new_machine(isa)


def _dialect(isa: Isa) -> objects.Dialect:
    return objects.dialect_for(isa.triple or process_triple())


def _new_machine(isa: Isa) -> Any:
    import llvmlite.binding as llvm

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
        import llvmlite.binding as llvm

        machine, text = target_machine(isa), text + _dialect(isa).appendix
        # A context of its own, because the global one keeps every constant for ever.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = machine.triple
            module.data_layout = str(machine.target_data)
            module.verify()
            return machine.emit_assembly(module) if as_assembly else machine.emit_object(module)


class _Linker:
    """Loads objects: by `loader` if that can, and else into the current engine."""

    def __init__(self) -> None:
        self._engine: Any = None
        self._loaded: dict[str, Code] = {}

    def link(self, name: str, code: bytes) -> Code:
        with LOCK:
            if name not in self._loaded:
                if len(self._loaded) == _KERNELS_PER_ENGINE:
                    self._engine, self._loaded = None, {}
                address, owner = loader.load(code, name) or self._by_llvm(code, name)
                self._loaded[name] = Code(address, owner, name)
            return self._loaded[name]

    def _by_llvm(self, code: bytes, name: str) -> tuple[int, Any]:
        import llvmlite.binding as llvm

        if self._engine is None:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(ISAS["uni"]))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return self._engine.get_function_address(name), self._engine


_linker = _Linker()


def load(origin: Callable[..., Any], isa: Isa, details: Any, write: Write) -> Code:
    """Load a function from the cache, or compile the IR of `write(origin, isa, details, name)`.

    The key covers all four arguments and whatever they reach, as `keys` describes. Nothing else, such as a
    file or an environment variable, may shape the IR.
    """
    recipe = (origin, isa, details, write, _emit)
    with LOCK:  # a key may import modules
        name = name_for(origin, isa, keys.digest(recipe))
    if stored := load_stored(name):
        return stored
    with progress.compiling(), LOCK:
        # The IR follows today's values, even if somebody has patched one of our modules since the last key.
        key = keys.digest(recipe, afresh=True)
        name = name_for(origin, isa, key)
        text = write(origin, isa, details, name)
        return build(text, isa, name, is_kept=key is not None)


def build(text: str, isa: Isa, name: str, *, is_kept: bool, stands_alone: bool = True) -> Code:
    """Compile and load IR. Unless it `stands_alone`, it may call what this process has loaded."""
    code = _emit(text, isa)
    import llvmlite.binding as llvm

    # Where the process lacks a function, the engine would give it the address 0 and say nothing.
    for needed in objects.imports(code):
        if stands_alone or not llvm.address_of_symbol(needed):
            why = "must stand alone" if stands_alone else "this process lacks that"
            raise UnsupportedError(f"the {isa} code {name} needs {needed}, but {why}")
    if is_kept:
        cache.write(name, code)
    return _linker.link(name, code)


def assembly(text: str, isa: Isa) -> str:
    """The host need not have `isa`."""
    return str(_emit(text, isa, as_assembly=True))


def load_stored(name: str) -> Code | None:
    """The code that had this `Code.name` in any process, or None if the cache does not hold it.

    The caller must know that it comes from this package, interpreter and CPU: see `sources.fingerprint`.
    """
    code = cache.read(name)
    return None if code is None else _linker.link(name, code)


def name_for(origin: Callable[..., Any], isa: Isa, key: str | None) -> str:
    """A name for a symbol and a file. Code without a key gets one that nothing else has."""
    label = re.sub(r"[^A-Za-z0-9_]", "", origin.__name__).lstrip("_")
    return f"{label}_{isa.name}_{(key or os.urandom(16).hex())[:32]}"


class Generator:
    """Decorates `write(k: Builder, *details)`. Calling it with `(isa, dtype, *details)` gives the `Code`.

    The details are hashable, and part of the cache key.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._load = lru_cache(maxsize=_KERNELS_KEPT)(self._load_anew)
        self.__doc__ = write.__doc__

    def __call__(self, isa: Isa, dtype: Any, *details: Hashable) -> Code:
        return self._load(isa, np.dtype(dtype), *details)

    def assembly(self, isa: Isa, dtype: Any, *details: Hashable) -> str:
        """The kernel as text. The host need not have `isa`."""
        return assembly(_kernel_ir(self._write, isa, (np.dtype(dtype), *details), "kernel"), isa)

    def _load_anew(self, isa: Isa, *details: Hashable) -> Code:
        return load(self._write, isa, details, _kernel_ir)

    def key_parts(self) -> tuple[Any, ...]:
        return (self._write,)


def _kernel_ir(write: Callable[..., None], isa: Isa, details: tuple[Any, ...], name: str) -> str:
    dtype, *others = details
    with LOCK:
        k = Builder(isa, dtype, name)
        write(k, *others)
        return k.finish()
