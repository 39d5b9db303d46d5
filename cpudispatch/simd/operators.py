"""Python's operators on vectors. They work lane by lane, as NumPy's do, and integers wrap around."""

import operator
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, overload, type_callable

from .vector import Emit, Vector, compare, lanewise, spread


def _instruction(for_floats: str, for_integers: str) -> Emit:
    return lambda builder, vector, *operands: getattr(
        builder, for_floats if vector.kind == "f" else for_integers
    )(*operands)


def _shift(is_left: bool) -> Emit:
    def emit(builder: Any, vector: Vector, a: Any, distance: Any) -> Any:
        """LLVM leaves a shift by the whole width undefined."""
        most = spread(builder, a.type.element(vector.dtype.bitwidth - 1), vector.lanes)
        fits = builder.icmp_unsigned("<=", distance, most)
        if vector.kind == "i" and not is_left:
            return builder.ashr(a, builder.select(fits, distance, most))
        return builder.select(fits, (builder.shl if is_left else builder.lshr)(a, distance), a.type(None))

    return emit


def _define(name: str, kinds: str, emit: Emit, result: Any = None, *, is_unary: bool = False) -> None:
    """An overload in Python would be shorter, but Numba would compile it for each type of vector."""

    def resolve(*operands: Any) -> Any:
        return lanewise(f"operator.{name}", operands, kinds, emit, result)

    def typer(*operands: Any) -> Any:
        return resolve(*operands)[0] if any(isinstance(item, Vector) for item in operands) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return resolve(*signature.args)[1](context, builder, signature, values)

    mixed = [
        pair for number in (types.Number, types.Boolean) for pair in ((Vector, number), (number, Vector))
    ]
    for function in filter(None, [getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}", None)]):
        type_callable(function)(
            lambda context: (lambda a: typer(a)) if is_unary else lambda a, b: typer(a, b)
        )
        for operands in [(Vector,)] if is_unary else [(Vector, Vector), *mixed]:
            lower_builtin(function, *operands)(lower)


def _comparison(relation: str) -> Emit:
    return lambda builder, vector, a, b: compare(builder, vector, relation, a, b)


for _name in ("add", "sub", "mul"):
    _define(_name, "fiu", _instruction(f"f{_name}", _name))
_define("truediv", "f", _instruction("fdiv", ""))
for _name in ("and_", "or_", "xor"):
    _define(_name, "iub", _instruction("", _name))
_define("lshift", "iu", _shift(is_left=True))
_define("rshift", "iu", _shift(is_left=False))
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(_name, "fiub", _comparison(_relation), lambda vector: vector.mask)
_define("neg", "fiu", lambda b, v, a: b.fneg(a) if v.kind == "f" else b.sub(a.type(None), a), is_unary=True)
_define("invert", "iub", _instruction("", "not_"), is_unary=True)


@intrinsic
def _lane(context: Any, vector: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = cgutils.intp_t(vector.lanes)
        at = builder.select(cgutils.is_neg_int(builder, values[1]), builder.add(values[1], lanes), values[1])
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", at, lanes)):
            context.call_conv.return_user_exc(builder, IndexError, ("the vector has no such lane",))
        return builder.extract_element(values[0], at)

    return vector.dtype(vector, types.intp), generate


@overload(operator.getitem)
def _getitem(vector, index):  # type: ignore[no-untyped-def]
    if isinstance(vector, Vector) and isinstance(index, types.Integer):
        return lambda vector, index: _lane(vector, index)


@overload(len)
def _len(vector):  # type: ignore[no-untyped-def]
    if isinstance(vector, Vector):
        lanes = vector.lanes
        return lambda vector: lanes
