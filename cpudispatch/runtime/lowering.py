"""Numba's side of `native`: the code of each operation, and a driver's translation to self-contained IR."""

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ..machine.isa import IS_ARM, IS_X86

_INT = ir.IntType(64)
_INT32 = ir.IntType(32)
# No reference counts and no exceptions, so that the code needs nothing of Numba's at run time.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# What each of `native`'s operations, and each helper met so far, is in compiled code.
_operations: dict[str, Any] = {}
_helpers: dict[Callable[..., Any], Any] = {}


def _operation(name: str, *, literal: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Make the operation of this name mean this intrinsic in compiled code."""

    def register(definition: Callable[..., Any]) -> Any:
        _operations[name] = intrinsic(prefer_literal=literal)(definition)
        return definition

    return register


def _integers(result: Any, count: int, build: Callable[..., Any]) -> tuple[Any, Any]:
    """The signature and code of an operation on integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = build(builder, *arguments)
        return context.get_dummy_value() if result is types.none else value

    return result(*[types.int64] * count), generate


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _INT.as_pointer())


def _llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@_operation("call")
def _call(typing_context: Any, address: Any, *arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        function = ir.FunctionType(_INT, [_INT] * len(words))
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), generate


def _reinterpret(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[0], context.get_value_type(signature.return_type))


@_operation("pointer")
def _pointer(typing_context: Any, address: Any, element: Any) -> Any:
    return types.CPointer(element.dtype)(types.int64, element), _reinterpret


@_operation("record_at")
def _record_at(typing_context: Any, address: Any, layout: Any) -> Any:
    return layout.dtype(types.int64, layout), _reinterpret


@_operation("address_of", literal=True)
def _address_of(typing_context: Any, record: Any, field: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.add(builder.ptrtoint(values[0], _INT), _INT(record.offset(field.literal_value)))

    return (types.int64(record, field), generate) if isinstance(field, types.StringLiteral) else None


@_operation("atomic_load")
def _atomic_load(typing_context: Any, address: Any) -> Any:
    return _integers(types.int64, 1, lambda b, at: b.load_atomic(_word(b, at), "seq_cst", 8))


@_operation("atomic_store")
def _atomic_store(typing_context: Any, address: Any, value: Any) -> Any:
    return _integers(types.none, 2, lambda b, at, word: b.store_atomic(word, _word(b, at), "release", 8))


@_operation("atomic_add")
def _atomic_add(typing_context: Any, address: Any, value: Any) -> Any:
    return _integers(types.none, 2, lambda b, at, word: b.atomic_rmw("add", _word(b, at), word, "seq_cst"))


@_operation("atomic_replace")
def _atomic_replace(typing_context: Any, address: Any, expected: Any, value: Any) -> Any:
    def build(builder: Any, at: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_word(builder, at), old, new, "seq_cst", "seq_cst"), 1)

    return _integers(types.boolean, 3, build)


@_operation("pause")
def _pause(typing_context: Any) -> Any:
    def build(builder: Any) -> None:
        if IS_X86:
            _llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            _llvm(builder, "llvm.aarch64.hint", ir.VoidType(), _INT32(1))

    return _integers(types.none, 0, build)


@_operation("swap_float_mode")
def _swap_float_mode(typing_context: Any, mode: Any) -> Any:
    def build(builder: Any, new: Any) -> Any:
        if IS_X86:
            memory = cgutils.alloca_once(builder, _INT32)
            _llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), memory)
            old = builder.load(memory)
            builder.store(builder.trunc(new, _INT32), memory)
            _llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), memory)
            return builder.zext(old, _INT)
        if IS_ARM:
            old = _llvm(builder, "llvm.aarch64.get.fpcr", _INT)
            _llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), new)
            return old
        return new

    return _integers(types.int64, 1, build)


def _jit(function: Any) -> Any:
    """Numba's version of a function, which calls the compiled twins of operations and helpers."""
    names = dict(function.__globals__)
    for name in function.__code__.co_names:
        value = names.get(name)
        if not isinstance(value, FunctionType):
            continue
        if getattr(value, "is_helper", False):
            if value not in _helpers:
                _helpers[value] = _jit(value)
            names[name] = _helpers[value]
        elif value.__module__ == f"{__package__}.native":
            names[name] = _operations[value.__name__]
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    return numba.njit(**_OPTIONS)(twin)


@global_compiler_lock
def to_ir(function: Callable[..., Any], parameters: tuple[np.dtype | None, ...], name: str) -> str:
    """A module that defines `function` as the C function `name`, which returns nothing."""
    arguments = tuple(types.int64 if layout is None else numba.from_dtype(layout) for layout in parameters)
    dispatcher = _jit(function)
    dispatcher.compile(types.none(*arguments))
    compiled = dispatcher.overloads[arguments]
    text = compiled.library.get_llvm_str()
    if missing := re.findall(r'^declare [^@]*@"?(?!"|llvm\.)([\w.]+)', text, re.MULTILINE):
        raise TypeError(f"the driver {function.__name__} needs {missing[0]}, which is not in cached code")

    # Drivers share helpers, and each object must keep its copy to itself.
    text = re.sub(r"^define (linkonce_odr |weak_odr )?", "define internal ", text, flags=re.MULTILINE)
    text = re.sub(r"^(@\S+ = )common ", r"\1internal ", text, flags=re.MULTILINE)
    # Numba's own convention has two more arguments in front, for the result and for an exception.
    listed = ", ".join(f"{'i64' if layout is None else 'ptr'} %a{i}" for i, layout in enumerate(parameters))
    return f"""{text}
define void @"{name}"({listed}) nounwind {{
  %result = alloca ptr
  %exception = alloca ptr
  %status = call i32 @"{compiled.fndesc.llvm_func_name}"(ptr %result, ptr %exception, {listed})
  ret void
}}
"""
