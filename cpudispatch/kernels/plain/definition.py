"""A kernel's function and the keywords of its decorator, checked."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...base.arguments import as_bool, as_int
from ...base.dtypes import as_dtype
from ...compile.numba_code import is_ours
from ...errors import ArgumentError, ArgumentTypeError
from ...impl_type import ImplDescType, format_impl_name, parse_impl_name
from ...machine.isa import ISAS
from ...problem import ConvNode

# Gets the node, and then any of `FACTS` and of the variants' constants that it has parameters for.
Callback = Callable[..., Any]

DTYPES = "float32 float64 complex64 complex128 int16 int32 int64 uint16 uint32 uint64".split()
FACTS = ("dtype", "lanes", "registers")
# Further parameters by which a kernel asks for more than the plain form.
EXTRAS = ("bias", "bounds", "scratch")
CONV_EXTRAS = ("stride", "dilation", "groups", "padding")
_PLAN_FIELDS = ("block", "columns")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


class Definition:
    """The arguments are those of `kernel`."""

    def __init__(self, function: Any, node_type: type, **given: Any) -> None:
        self.function, self.pack = function, given["pack"]
        self.is_ours = is_ours(function)
        self.unit = as_int(given["unit"], "unit", 1, 1024)
        self.min_columns = as_int(given["min_columns"], "min_columns", 1, 2**31)
        self.rank = None if given["rank"] is None else as_int(given["rank"], "rank", 1, 3)
        self.each_group = as_bool(given["each_group"], "each_group")
        self.named_by_flags = as_bool(given["named_by_flags"], "named_by_flags")
        self.dtypes = _dtypes(given["dtypes"])
        self.isas = _isas(given["isas"])
        self.flags = _flags(given["flags"])
        self.variants = _variants(given["variants"])
        self.constants = list(self.variants[0])
        extras = [*EXTRAS, *CONV_EXTRAS * (node_type is ConvNode)]
        self.parameters = _further(function, "a kernel", 3, [*extras, *self.constants])
        self.pack_parameters = _further(self.pack, "pack", 2, self.constants) if self.pack else []
        self.name = _name(function.__name__ if given["name"] is None else given["name"], self.named_by_flags)

        shapes = {"when": (), "default": (), "estimate": (), "packed": ("w",), "scratch": ("x", "w", "y")}
        self.callbacks = {name: given[name] for name in shapes if given[name] is not None}
        self._asked: dict[str, list[str]] = {}
        for name, callback in self.callbacks.items():
            known = [*FACTS, *shapes[name], *([] if name in ("when", "default") else self.constants)]
            self._asked[name] = _further(callback, name, 1, known, is_compiled=False)
        for fault, is_present in {
            "pack and packed go together": bool(self.pack) != ("packed" in self.callbacks),
            "the keyword scratch goes with a parameter of that name": ("scratch" in self.parameters)
            != ("scratch" in self.callbacks),
            "default needs an estimate": "default" in self.callbacks and "estimate" not in self.callbacks,
            "rank and each_group are for a ConvNode": node_type is not ConvNode
            and (self.rank or self.each_group),
            "each_group rules out a parameter groups": self.each_group and "groups" in self.parameters,
        }.items():
            if is_present:
                raise ArgumentError(f"kernel {self.name!r}: {fault}")

    def ask(self, callback: str, node: Any, facts: Mapping[str, Any]) -> Any:
        return self.callbacks[callback](node, **{name: facts[name] for name in self._asked[callback]})


def _further(
    function: Any, what: str, fixed: int, known: list[str], *, is_compiled: bool = True
) -> list[str]:
    """The names of the parameters after the first `fixed`, which may have any name."""
    if is_compiled and not inspect.isfunction(getattr(function, "py_func", function)):
        raise ArgumentTypeError(f"{what} must be a plain or an @njit function, got {function!r}")
    if not callable(function):
        raise ArgumentTypeError(f"{what} must be a function, got {function!r}")
    parameters = list(inspect.signature(getattr(function, "py_func", function)).parameters.values())
    # A callback's defaults are its own business, as in `lambda node, size=size: ...`.
    further = [
        item for item in parameters[fixed:] if is_compiled or item.name in known or item.default is item.empty
    ]
    is_starred = any(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in parameters)
    if len(parameters) < fixed or is_starred or any(item.name not in known for item in further):
        raise ArgumentError(
            f"{what} takes {fixed} parameter{'s' * (fixed > 1)}, then any of {', '.join(known) or 'none'}; "
            f"got ({', '.join(map(str, parameters))})"
        )
    return [item.name for item in further]


def _dtypes(given: Any) -> frozenset[str]:
    dtypes: list[np.dtype] = [as_dtype(item, "each of dtypes") for item in _listed(given)]
    if not dtypes or any(dtype.name not in DTYPES for dtype in dtypes):
        raise ArgumentError(
            f"dtypes must list some of {', '.join(DTYPES)}, got {given!r}. "
            "float16 and bfloat16 are summed in float32, so a float32 kernel runs them"
        )
    return frozenset(dtype.name for dtype in dtypes)


def _isas(given: Any) -> frozenset[str] | None:
    if given is None:
        return None
    names = ["uni" if name == "any" else name for name in _listed(given)]
    if not names or any(not isinstance(name, str) or name not in ISAS for name in names):
        raise ArgumentError(f"isas must list some of {', '.join(ISAS)}, got {given!r}")
    return frozenset(names)


def _flags(given: Any) -> ImplDescType:
    flags = parse_impl_name(given if isinstance(given, str) else format_impl_name(given))
    if not flags or any(flags & isa.flag for isa in ISAS.values()):
        raise ArgumentError(
            f"flags must be an approach such as 'jit', 'jit_1x1' or 'gemm', got {given!r}. "
            "The instruction set is the one that the kernel is compiled for; see isas"
        )
    return flags | ImplDescType.numba


def _variants(given: Any) -> list[dict[str, int]]:
    variants = [{}] if given is None else _listed(given)
    if not variants or any(
        not isinstance(item, Mapping) or set(item) != set(variants[0]) for item in variants
    ):
        raise ArgumentError(f"variants must be a list of dicts that all have the same keys, got {given!r}")
    for name in variants[0]:
        if not str(name).isidentifier() or name in (*_PLAN_FIELDS, *FACTS, *EXTRAS, *CONV_EXTRAS, *"xwy"):
            raise ArgumentError(f"a variant's constant cannot be called {name!r}")
    return [
        {name: as_int(item[name], f"the variant's {name}", -(2**31), 2**31) for name in variants[0]}
        for item in variants
    ]


def _name(name: Any, is_hidden: bool) -> str:
    """It must fit in a priority list and in a log's line, and hide no other implementation."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ArgumentError(f"a kernel's name has only letters, digits, _, . and -, got {name!r}; pass name=")
    flags = parse_impl_name(name)
    is_taken = name in ("numba", "unknown") or (flags.bit_count() > 1 and name == format_impl_name(flags))
    if is_taken and not is_hidden:
        raise ArgumentError(f"the name {name!r} already stands for an implementation; pass another as name=")
    return name
