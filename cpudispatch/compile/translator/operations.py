"""The code of Python's operators and built-in functions on integers, and of the `intrinsics`."""

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from ...machine.isa import IS_ARM, IS_X86
from .. import intrinsics
from .values import INT, Addressed, bounded, bounds, items, truth, word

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
    return bounded(b.zext(b.icmp_signed(sign, word(x), word(y)), INT), 0, 1)


def _extreme(sign: str, b: ir.IRBuilder, *operands: Any) -> ir.Value:
    choose = min if sign == "<" else max

    def of_two(x: ir.Value, y: ir.Value) -> ir.Value:
        return bounded(b.select(b.icmp_signed(sign, x, y), x, y), *map(choose, bounds(x), bounds(y)))

    return reduce(of_two, map(word, operands if len(operands) > 1 else items(b, *operands)))


# Constants are worked out by Python itself.
ON_CONSTANTS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.USub: operator.neg,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.Invert: operator.invert,
}  # fmt: skip
_INSTRUCTIONS = {ast.Mult: "mul", ast.BitOr: "or_", ast.BitXor: "xor", ast.Invert: "not_"}
_SIGNS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
OPERATIONS |= {key: partial(_instruction, name) for key, name in _INSTRUCTIONS.items()}
OPERATIONS |= {key: partial(_comparison, sign) for key, sign in _SIGNS.items()}
OPERATIONS |= {
    ast.USub: lambda b, x: _subtract(b, 0, x),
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
    intrinsics.pointer: lambda b, address, element: Addressed(word(address), np.dtype((element, (0,)))),
    intrinsics.record_at: lambda b, address, layout: Addressed(word(address), layout),
    intrinsics.address_of: lambda b, record, name: record.field(b, name).address,
}


@_operation(ast.Add)
def _add(b: ir.IRBuilder, x: Any, y: Any) -> ir.Value:
    return bounded(b.add(word(x), word(y)), *map(operator.add, bounds(x), bounds(y)))


@_operation(ast.Sub)
def _subtract(b: ir.IRBuilder, x: Any, y: Any) -> ir.Value:
    return bounded(b.sub(word(x), word(y)), *map(operator.sub, bounds(x), bounds(y)[::-1]))


@_operation(ast.BitAnd)
def _and(b: ir.IRBuilder, x: Any, y: Any) -> ir.Value:
    masks = [most for least, most in map(bounds, (x, y)) if least >= 0]
    result = b.and_(word(x), word(y))
    return bounded(result, 0, min(masks)) if masks else result


@_operation(ast.LShift)
def _shift_left(b: ir.IRBuilder, x: Any, count: Any) -> ir.Value:
    least, most = bounds(count)
    if least < 0 or most > 63:
        raise TypeError("a left shift needs a count that is plainly from 0 to 63, such as `n & 63`")
    return b.shl(word(x), word(count))


@_operation(ast.RShift)
def _shift_right(b: ir.IRBuilder, x: Any, count: Any) -> ir.Value:
    """The instruction takes only counts below 64. Any longer shift gives the same as one of 63."""
    count = word(count)
    if bounds(count)[1] < 0:
        raise TypeError("the count of a shift is negative")
    return b.ashr(word(x), b.select(b.icmp_unsigned("<", count, INT(63)), count, INT(63)))


@_operation(divmod)
def _divmod(b: ir.IRBuilder, x: Any, y: Any) -> tuple[ir.Value, ir.Value]:
    """Rounds down, as Python does. A divisor of 0 gives zeros, as in NumPy, where the CPU would trap."""
    x, y = word(x), word(y)
    least, most = bounds(y)
    if least == most == 0:
        raise TypeError("the divisor is 0")
    is_trivial = b.icmp_unsigned("<=", b.add(y, INT(1)), INT(2))  # -1 traps too, on the lowest integer
    divisor = b.select(is_trivial, INT(1), y)
    quotient, rest = b.sdiv(x, divisor), b.srem(x, divisor)
    is_above = b.and_(truth(b, rest), b.icmp_signed("<", b.xor(rest, y), INT(0)))
    quotient = b.select(is_trivial, b.mul(x, y), b.sub(quotient, b.zext(is_above, INT)))
    return quotient, bounded(b.select(is_above, b.add(rest, y), rest), min(least + 1, 0), max(most - 1, 0))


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
