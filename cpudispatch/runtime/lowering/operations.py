"""The code of Python's operators and built-in functions on integers, and of the `intrinsics`."""

import ast
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from ...machine.isa import IS_ARM, IS_X86
from .. import intrinsics
from .values import INT, View, items, truth, word

_INT32 = ir.IntType(32)
_VOID = ir.VoidType()

# By operator or function. Each takes the builder and then the operands.
OPERATIONS: dict[Any, Callable[..., Any]] = {}


def _operation(*keys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update(dict.fromkeys(keys, function))
        return function

    return register


def _instruction(name: str, b: ir.IRBuilder, *operands: Any) -> ir.Value:
    return getattr(b, name)(*map(word, operands))


def _comparison(sign: str, b: ir.IRBuilder, x: Any, y: Any) -> ir.Value:
    return b.zext(b.icmp_signed(sign, word(x), word(y)), INT)


def _extreme(sign: str, b: ir.IRBuilder, *operands: Any) -> ir.Value:
    words = map(word, operands if len(operands) > 1 else items(b, *operands))
    return reduce(lambda x, y: b.select(b.icmp_signed(sign, x, y), x, y), words)


_INSTRUCTIONS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.LShift: "shl", ast.RShift: "ashr",
    ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.Invert: "not_",
}  # fmt: skip
_SIGNS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
OPERATIONS |= {key: partial(_instruction, name) for key, name in _INSTRUCTIONS.items()}
OPERATIONS |= {key: partial(_comparison, sign) for key, sign in _SIGNS.items()}
OPERATIONS |= {
    ast.USub: lambda b, x: -x if isinstance(x, int) else b.neg(word(x)),
    ast.Not: lambda b, x: _comparison("==", b, x, 0),
    ast.FloorDiv: lambda b, x, y: _divmod(b, x, y)[0],
    ast.Mod: lambda b, x, y: _divmod(b, x, y)[1],
    min: partial(_extreme, "<"),
    max: partial(_extreme, ">"),
    abs: lambda b, x: _extreme(">", b, x, b.neg(word(x))),
    len: lambda b, x: len(items(b, x)),
    bool: lambda b, x: _comparison("!=", b, x, 0),
    int: lambda b, x: word(x),
    np.int64: lambda b, x: word(x),
    intrinsics.pointer: lambda b, address, element: View(word(address), np.dtype((element, (0,)))),
    intrinsics.record_at: lambda b, address, layout: View(word(address), layout),
    intrinsics.address_of: lambda b, record, name: record.field(b, name).address,
}


@_operation(divmod)
def _divmod(b: ir.IRBuilder, x: Any, y: Any) -> tuple[ir.Value, ir.Value]:
    """Rounds down, as Python does. A divisor of 0 gives zeros, as in NumPy, where the CPU would trap."""
    x, y = word(x), word(y)
    is_trivial = b.icmp_unsigned("<=", b.add(y, INT(1)), INT(2))  # -1 traps too, on the lowest integer
    divisor = b.select(is_trivial, INT(1), y)
    quotient, rest = b.sdiv(x, divisor), b.srem(x, divisor)
    is_above = b.and_(truth(b, rest), b.icmp_signed("<", b.xor(rest, y), INT(0)))
    quotient = b.select(is_trivial, b.mul(x, y), b.sub(quotient, b.zext(is_above, INT)))
    return quotient, b.select(is_above, b.add(rest, y), rest)


@_operation(intrinsics.call)
def _call(b: ir.IRBuilder, address: Any, *arguments: Any) -> ir.Value:
    signature = ir.FunctionType(INT, [INT] * len(arguments))
    return b.call(b.inttoptr(word(address), signature.as_pointer()), list(map(word, arguments)))


def _at(b: ir.IRBuilder, address: Any) -> ir.Value:
    return b.inttoptr(word(address), INT.as_pointer())


@_operation(intrinsics.atomic_load)
def _atomic_load(b: ir.IRBuilder, address: Any) -> ir.Value:
    return b.load_atomic(_at(b, address), "seq_cst", 8)


@_operation(intrinsics.atomic_store)
def _atomic_store(b: ir.IRBuilder, address: Any, value: Any) -> None:
    b.store_atomic(word(value), _at(b, address), "release", 8)


@_operation(intrinsics.atomic_add)
def _atomic_add(b: ir.IRBuilder, address: Any, value: Any) -> None:
    b.atomic_rmw("add", _at(b, address), word(value), "seq_cst")


@_operation(intrinsics.atomic_replace)
def _atomic_replace(b: ir.IRBuilder, address: Any, expected: Any, value: Any) -> ir.Value:
    outcome = b.cmpxchg(_at(b, address), word(expected), word(value), "seq_cst", "seq_cst")
    return b.zext(b.extract_value(outcome, 1), INT)


def _intrinsic(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), arguments)


@_operation(intrinsics.pause)
def _pause(b: ir.IRBuilder) -> None:
    if IS_X86:
        _intrinsic(b, "llvm.x86.sse2.pause", _VOID)
    elif IS_ARM:
        _intrinsic(b, "llvm.aarch64.hint", _VOID, _INT32(1))


@_operation(intrinsics.swap_float_mode)
def _swap_float_mode(b: ir.IRBuilder, mode: Any) -> ir.Value:
    if IS_X86:
        with b.goto_entry_block():
            memory = b.alloca(_INT32)
        _intrinsic(b, "llvm.x86.sse.stmxcsr", _VOID, memory)
        old = b.load(memory)
        b.store(b.trunc(word(mode), _INT32), memory)
        _intrinsic(b, "llvm.x86.sse.ldmxcsr", _VOID, memory)
        return b.zext(old, INT)
    if IS_ARM:
        old = _intrinsic(b, "llvm.aarch64.get.fpcr", INT)
        _intrinsic(b, "llvm.aarch64.set.fpcr", _VOID, word(mode))
        return old
    return word(mode)
