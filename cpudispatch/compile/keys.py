"""A digest of live Python objects and of all that they reach, which names the code that they generate.

No file is read, since a file can change after it was imported. A function counts by its bytecode, defaults
and closure, and by the values of the globals that it names. A class or a module counts by its attributes, and
another object by its method `key_parts`, or else by its pickle. `_LIBRARIES` count by name and version.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import io
import marshal
import pickle
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import ir

from ..base.symbols import Size

# Generated code reads the fields of Python's and NumPy's objects, whose layout differs between builds.
ENVIRONMENT = repr(
    (
        (sys.implementation.cache_tag, platform.python_version(), getattr(sys, "abiflags", "")),
        [kind.__basicsize__ for kind in (object, tuple, np.ndarray, np.dtype)],
        (np.__version__, llvmlite.__version__),
    )
)

_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "ml_dtypes", "numba", "numpy"}
_PACKAGE = __name__.partition(".")[0]
_PLAIN = {str, int, bool, float, bytes, tuple, list, dict, type(None)}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MEMOIZED = type(functools.cache(len))
_IMPORT_NAME, _LOAD_GLOBAL, _LOAD_NAME = (dis.opmap[op] for op in ("IMPORT_NAME", "LOAD_GLOBAL", "LOAD_NAME"))

# What Python keeps in a class or a module for itself. Some of it appears only when it is first used.
_BOOKKEEPING = frozenset(
    """__annotate__ __annotate_func__ __annotations__ __annotations_cache__ __builtins__ __cached__
    __classdictcell__ __conditional_annotations__ __dataclass_fields__ __dataclass_params__ __dict__ __doc__
    __file__ __firstlineno__ __loader__ __orig_bases__ __parameters__ __path__ __slotnames__ __spec__
    __static_attributes__ __warningregistry__ __weakref__ _abc_impl _value2member_map_""".split()
)


class _Summary(NamedTuple):
    """One object's digest, in which each function, class or module is only a place in `definitions`."""

    digest: bytes
    definitions: list[Any]


class _Bytecode(NamedTuple):
    """A function's code with the code nested in it, and without its place in a file."""

    digest: bytes
    names: tuple[str, ...]  # of globals and of attributes
    globals: tuple[tuple[str, bool], ...]  # each use, and whether it is only for an attribute
    imports: tuple[tuple[str, tuple[str, ...]], ...]  # for each statement, the module and what it takes


_summaries: dict[Any, _Summary] = {}  # of this package's definitions, which every key reaches


def digest(value: Any, *, afresh: bool = False) -> str | None:
    """None if `value` reaches something that cannot be described, such as an open file or a C pointer.

    This package's definitions are read only once, unless `afresh` is set.
    """
    try:
        summaries = [_summarize(value)]
        numbers: dict[Any, int] = {}
        links = []
        for summary in summaries:  # which grows
            for definition in summary.definitions:
                if definition not in numbers:
                    numbers[definition] = len(numbers)
                    summaries.append(not afresh and _summaries.get(definition) or _read(definition))
                links.append(numbers[definition])
    except (pickle.PicklingError, TypeError, ValueError, RecursionError):
        return None
    whole = (ENVIRONMENT, [summary.digest for summary in summaries], links)
    return hashlib.sha256(marshal.dumps(whole, 2)).hexdigest()


@functools.lru_cache(maxsize=4096)
def bytecode(code: CodeType) -> _Bytecode:
    constants, names, read, imports = [], code.co_names, _globals(code), tuple(_imports(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = bytecode(constant)
            constant = [inner.digest]
            names, read, imports = names + inner.names, read + inner.globals, imports + inner.imports
        constants.append([repr(constant)] if isinstance(constant, slice) else constant)  # as in Python 3.14
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    variables = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    # Later formats of `marshal` depend on reference counts.
    content = marshal.dumps((code.co_code, code.co_exceptiontable, constants, arguments, variables), 2)
    return _Bytecode(hashlib.sha256(content).digest(), names, read, imports)


def _globals(code: CodeType) -> tuple[tuple[str, bool], ...]:
    """Asking `dis` would take longer than all the rest of a key."""
    operations, operands = code.co_code[::2], code.co_code[1::2]
    if len(code.co_names) > 127 or _LOAD_NAME in operations:  # operands of several bytes, or a class's body
        return tuple((name, False) for name in code.co_names)
    uses, at = [], -1
    while (at := operations.find(_LOAD_GLOBAL, at + 1)) >= 0:
        following = operations[at + 1 : at + 16].lstrip(b"\0")[0]  # past the inline cache
        uses.append((code.co_names[operands[at] >> 1], dis.opname[following] in ("LOAD_ATTR", "LOAD_METHOD")))
    return tuple(uses)


def _imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...]]]:
    if _IMPORT_NAME in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                yield "." * level.argval + step.argval, taken.argval or ()


def _home(definition: Any) -> str:
    """The top-level package that a function, class or module comes from."""
    if isinstance(definition, FunctionType):  # whose `__module__` a decorator may have copied
        name = definition.__globals__.get("__name__")
    else:
        name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    return str(name).partition(".")[0]


def _read(definition: Any) -> _Summary:
    home, module = _home(definition), str(getattr(definition, "__module__", definition.__name__))
    if isinstance(definition, FunctionType):
        content: tuple[Any, ...] = _function(definition, home)
    elif home in _LIBRARIES and not _is_made_up(definition):
        content = module, definition.__name__, _version(home)
    elif "key_parts" in vars(definition):  # its objects say what counts
        content = module, definition.__name__
    else:
        content = definition.__name__, getattr(definition, "__bases__", ()), _attributes(vars(definition))
    summary = _summarize(content)
    if "<locals>" not in getattr(definition, "__qualname__", "") and not _is_made_up(definition):
        if (package := module.partition(".")[0]) == _PACKAGE or package in _LIBRARIES:
            _summaries[definition] = summary
    return summary


def _is_made_up(definition: Any) -> bool:
    """A class that a call such as `make_dataclass` has made claims the module that did the work."""
    module = getattr(definition, "__module__", None)
    return module in ("abc", "types") and not any(
        each is definition for each in vars(sys.modules[module]).values()
    )


def _version(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__dict__", {}).get("__version__"))


def _attributes(namespace: Any) -> dict[str, Any]:
    """Leaves out a package's submodules, which come with whoever imports them."""
    inside = f"{namespace.get('__name__')}."
    return {
        name: value
        for name, value in list(namespace.items())
        if name not in _BOOKKEEPING
        and not (isinstance(value, ModuleType) and value.__name__ == inside + name)
    }


def _function(function: FunctionType, home: str) -> tuple[Any, ...]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    if home in _LIBRARIES:  # the closure is what a decorator such as `contextmanager` has wrapped
        return function.__globals__["__name__"], function.__code__.co_qualname, _version(home), cells
    code, namespace = bytecode(function.__code__), function.__globals__
    used = {name: namespace[name] for name, _ in code.globals if name in namespace}
    if ("globals", False) in code.globals:
        used = _attributes(namespace)
    values = [*cells.values()]
    for name, value in used.items():
        if _is_own_module(value) and (name, False) not in code.globals and "__dict__" not in code.names:
            attributes = vars(value)  # of which only those that the function names can matter
            used[name] = {
                each: attributes[each] for each in (*code.names, "__getattr__") if each in attributes
            }
            values += used[name].values()
        else:
            values.append(value)
    modules = [*filter(_is_own_module, values), *_import_now(code, namespace)]
    for module in modules:  # which grows by the submodules that the function names
        modules += [
            each for each in map(vars(module).get, code.names) if _is_own_module(each) and each not in modules
        ]
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__name__, code.digest, defaults, cells, used, modules, vars(function)


def _is_own_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and _home(value) not in _LIBRARIES


def _import_now(code: _Bytecode, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """The modules that a function imports when it runs. From now on it gets these, whatever the files say."""
    for relative, taken in code.imports:
        with suppress(ImportError):
            name = importlib.util.resolve_name(relative, namespace.get("__package__"))
            if name.partition(".")[0] not in _LIBRARIES:
                yield __import__(name, fromlist=taken)


def _summarize(value: Any) -> _Summary:
    pickler = _Pickler(content := io.BytesIO())
    pickler.dump(value)
    return _Summary(hashlib.sha256(content.getvalue()).digest(), pickler.definitions)


class _Pickler(pickle.Pickler):
    """Writes equal values alike in every process. Nothing ever loads what it writes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)
        self.fast = True  # or the bytes would tell whether two equal values are one object
        self.definitions: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        """What stands for `value`, or None where its pickle serves."""
        kind = type(value)
        if kind in _PLAIN:
            return None
        if value is Size:  # checks of arguments name it, but no generator gets one. It reaches live state.
            return "Size"
        if isinstance(value, FunctionType | type | ModuleType):
            self.definitions.append(value)
            return len(self.definitions)
        if isinstance(value, np.dtype) and value.isbuiltin == 1:
            return value.str
        if hasattr(kind, "key_parts"):
            return list(value.key_parts())
        if hasattr(kind, "__dataclass_fields__"):
            return [kind, *(getattr(value, field.name) for field in dataclasses.fields(value))]
        if isinstance(value, set | frozenset):
            return [kind, *sorted(value, key=repr)]
        if isinstance(value, ir.Type):  # which keeps its text once it has been printed
            return [kind, str(value)]
        if isinstance(value, property):
            return [kind, value.fget, value.fset]
        if isinstance(value, functools.cached_property):
            return [kind, value.func]
        if isinstance(value, staticmethod | classmethod | _MEMOIZED):
            return [kind, value.__wrapped__]
        if isinstance(value, MappingProxyType):
            return [kind, dict(value)]
        if isinstance(value, _LOCKS) or kind.__name__ == "_tuplegetter":
            return [kind]
        return None
