"""`simd` for one size of register. A kernel is compiled with the one of the instruction set in its name."""

from functools import cache
from types import ModuleType
from typing import Any

from numba.core import types
from numba.core.errors import RequireLiteralValue
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from . import __all__ as NAMES
from . import functions, memory, operators  # noqa: F401 - importing the operators defines them
from .vector import Vector, as_vector, element_of


@cache
def namespace(vector_bytes: int) -> ModuleType:
    def vector_for(like: Any, vectors: Any) -> Vector:
        count = 1 if vectors is None else getattr(vectors, "literal_value", None)
        if count not in (1, 2, 4, 8, 16):  # LLVM would take a vector of another width apart into its lanes
            raise RequireLiteralValue("vectors must be 1, 2, 4, 8 or 16: a number, a global or a variant")
        element = element_of(like)
        return Vector(element, 8 * vector_bytes // element.bitwidth * count)

    @intrinsic
    def lanes(context: Any, x: Any) -> Any:
        """How many elements of an array's or a number's type fill one register. Of a vector, its length."""
        count = (x if isinstance(x, Vector) else vector_for(x, None)).lanes
        return types.intp(x), lambda context, *_: context.get_constant(types.intp, count)

    @intrinsic(prefer_literal=True)
    def splat(context: Any, number: Any, vectors: Any = None) -> Any:
        """A vector of the number's type, with it in every lane. `vectors` makes it so many registers wide."""
        vector = vector_for(number if isinstance(number, types.Number) else types.none, vectors)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return as_vector(context, builder, values[0], number, vector)

        return vector(number, vectors or types.none), generate

    @intrinsic(prefer_literal=True)
    def zeros(context: Any, like: Any, vectors: Any = None) -> Any:
        """A vector of zeros, of an array's or a number's type. `vectors` makes it so many registers wide."""
        vector = vector_for(like, vectors)
        return vector(like, vectors or types.none), lambda context, *_: context.get_value_type(vector)(None)

    @intrinsic(prefer_literal=True)
    def load(context: Any, array: Any, index: Any, count: Any = None, vectors: Any = None) -> Any:
        """The elements from `index` on, which is an integer or a tuple with one for each axis.

        With `count`, only that many are read and the other lanes are 0. `vectors` reads so many registers.
        """
        memory.check_place("load", array, index, count)
        signature = vector_for(array, vectors)(array, index, count or types.none, vectors or types.none)
        return signature, memory.emit_load

    module = ModuleType(f"simd{8 * vector_bytes}")
    sized = {"lanes": lanes, "splat": splat, "zeros": zeros, "load": load}
    known = vars(functions) | vars(memory) | sized
    vars(module).update({name: known[name] for name in NAMES})
    # This may run in the middle of a compile, which would not look for new definitions by itself.
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return module
