"""Numba's type for a vector, and what the typing and the lowering of its operations share."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.errors import TypingError
from numba.extending import models, register_model

INT32 = ir.IntType(32)
# Gets the builder and the operands, all as vectors of one type, and returns the result.
Emit = Callable[..., Any]


class Vector(types.Type):
    """`lanes` floats, integers or booleans. One that is wider than a register takes several."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"vector({lanes} x {dtype})")

    @property
    def key(self) -> tuple[Any, int]:
        return self.dtype, self.lanes

    @property
    def kind(self) -> str:
        """NumPy's letter: "f", "i", "u" or "b"."""
        if isinstance(self.dtype, types.Integer):
            return "i" if self.dtype.signed else "u"
        return "f" if isinstance(self.dtype, types.Float) else "b"

    @property
    def mask(self) -> "Vector":
        return Vector(types.boolean, self.lanes)


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def element_of(kind: Any) -> Any:
    """The number type of an array, a vector, a dtype or a number."""
    element = types.unliteral(getattr(kind, "dtype", kind))
    if not isinstance(element, types.Float | types.Integer) or element == types.float16:
        raise TypingError(f"a vector holds floats or integers, not {element}")
    return element


def common_type(name: str, operands: Sequence[Any], kinds: str) -> Vector:
    """The one type of the vectors among the operands. Numbers take that type too."""
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    if len(vectors) != 1:
        raise TypingError(f"{name} needs vectors of one type, got {', '.join(map(str, operands))}")
    (vector,) = vectors
    if vector.kind not in kinds:
        raise TypingError(f"{name} is not defined for a {vector}")
    numbers = {"f": (types.Float, types.Integer), "b": (types.Boolean,)}.get(vector.kind, (types.Integer,))
    for operand in operands:
        if not isinstance(operand, (Vector, *numbers)):
            raise TypingError(f"{name} cannot combine a {vector} with a {operand}")
    return vector


def spread(builder: Any, scalar: Any, lanes: int) -> Any:
    """A vector with this value in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None))


def as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """An operand of this Numba type, which is the vector's or a number's."""
    if isinstance(kind, Vector):
        return value
    return spread(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def lanewise(name: str, operands: Sequence[Any], kinds: str, emit: Emit, result: Any = None) -> Any:
    """What an `@intrinsic` returns for `emit(builder, vector, *operands)`. `result` maps the type."""
    vector = common_type(name, operands, kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, vector, *(as_vector(context, builder, *pair, vector) for pair in pairs))

    return (result(vector) if result else vector)(*operands), generate


def call_llvm(builder: Any, name: str, overload: Any, result: Any, *operands: Any) -> Any:
    """Call an LLVM intrinsic. `{}` in its name stands for the vector type `overload`."""
    name = name.format(f"v{overload.count}{overload.element.intrinsic_name}")
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def compare(builder: Any, vector: Vector, relation: str, a: Any, b: Any) -> Any:
    """As in NumPy, a NaN differs from everything."""
    if vector.kind == "f":
        return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(relation, a, b)
    return (builder.icmp_signed if vector.kind == "i" else builder.icmp_unsigned)(relation, a, b)
