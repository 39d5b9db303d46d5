"""Vectors from and to arrays. A vector runs along the last axis, which must be dense."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.errors import TypingError
from numba.extending import intrinsic

from .vector import INT32, Vector, call_llvm, spread


def check_place(name: str, array: Any, index: Any, count: Any = None) -> None:
    indices = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not isinstance(array, types.Array) or not array.ndim:
        raise TypingError(f"simd.{name} needs an array, got {array}")
    if len(indices) != array.ndim or not all(isinstance(item, types.Integer) for item in indices):
        raise TypingError(
            f"simd.{name} needs an integer for each of the array's {array.ndim} axes, got {index}"
        )
    if not isinstance(count or types.none, types.Integer | types.NoneType):
        raise TypingError(f"the count of simd.{name} must be an integer, got {count}")


class _Access:
    """Up to `lanes` elements from an index on. `kinds` and `values` are those of array, index and count."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any, lanes: int) -> None:
        array = context.make_array(kinds[0])(context, builder, values[0])
        is_tuple = isinstance(kinds[1], types.BaseTuple)
        items = zip(cgutils.unpack_tuple(builder, values[1]), kinds[1], strict=True) if is_tuple else None
        shape, indices = cgutils.unpack_tuple(builder, array.shape), []
        for (item, kind), extent in zip(items or [(values[1], kinds[1])], shape, strict=True):
            index = context.cast(builder, item, kind, types.intp)
            wraps = cgutils.is_neg_int(builder, index) if kind.signed else cgutils.false_bit
            indices.append(builder.select(wraps, builder.add(index, extent), index))
        self.context, self.builder, self.lanes = context, builder, lanes
        self.address = cgutils.get_item_pointer(context, builder, kinds[0], array, indices)
        self.count = None
        if not isinstance(kinds[2], types.NoneType):
            self.count = context.cast(builder, values[2], kinds[2], types.intp)
        self._array, self._layout, self._axes = array, kinds[0].layout, list(zip(indices, shape, strict=True))

    def check(self) -> None:
        """Bounds are checked only under Numba's `boundscheck`, like those of any index."""
        builder, (first, extent), lanes = self.builder, self._axes[-1], cgutils.intp_t(self.lanes)
        if self._layout != "C":
            stride = cgutils.unpack_tuple(builder, self._array.strides)[-1]
            has_gaps = builder.icmp_signed("!=", stride, self._array.itemsize)
            is_long = builder.icmp_signed(">", extent, extent.type(1))
            self._raise_if(builder.and_(has_gaps, is_long), ValueError, "a vector needs a dense last axis")
        if self.context.enable_boundscheck:
            count = lanes if self.count is None else self.count
            count = builder.select(builder.icmp_signed("<", count, lanes), count, lanes)
            last = builder.add(first, builder.sub(count, count.type(1)))
            with builder.if_then(builder.icmp_signed(">", count, count.type(0))):
                for index, size in [*self._axes, (last, extent)]:
                    self._raise_if(
                        builder.icmp_unsigned(">=", index, size), IndexError, "vector out of bounds"
                    )

    def _raise_if(self, condition: Any, error: type, message: str) -> None:
        with cgutils.if_unlikely(self.builder, condition):
            self.context.call_conv.return_user_exc(self.builder, error, (message,))

    def is_whole(self) -> Any:
        """A masked access is slow on some CPUs, even with every lane on."""
        if self.count is None:
            return cgutils.true_bit
        return self.builder.icmp_signed(">=", self.count, self.count.type(self.lanes))

    def mask(self) -> tuple[Any, Any]:
        """The alignment and the lanes of an access that is not whole."""
        builder, count = self.builder, cgutils.intp_t(0) if self.count is None else self.count
        count = builder.trunc(builder.select(cgutils.is_neg_int(builder, count), count.type(0), count), INT32)
        numbers = ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))
        return INT32(1), builder.icmp_signed("<", numbers, spread(builder, count, self.lanes))


def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    access = _Access(context, builder, signature.args, values, signature.return_type.lanes)
    access.check()
    kind = context.get_value_type(signature.return_type)
    address, result = builder.bitcast(access.address, kind.as_pointer()), cgutils.alloca_once(builder, kind)
    with builder.if_else(access.is_whole(), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=1, typ=kind), result)
        with part:
            masked = call_llvm(
                builder, "llvm.masked.load.{}.p0", kind, kind, address, *access.mask(), kind(None)
            )
            builder.store(masked, result)
    return builder.load(result)


@intrinsic
def store(context: Any, array: Any, index: Any, v: Any, count: Any = None) -> Any:
    """Write a vector from `index` on. With `count`, only that many lanes are written."""
    check_place("store", array, index, count)
    if not isinstance(v, Vector) or v.dtype != array.dtype or v.kind == "b" or not array.mutable:
        raise TypingError(f"simd.store cannot write a {v} to a {array}")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds, x = (*signature.args[:2], signature.args[3]), values[2]
        access = _Access(context, builder, kinds, (*values[:2], values[3]), v.lanes)
        access.check()
        address = builder.bitcast(access.address, x.type.as_pointer())
        with builder.if_else(access.is_whole(), likely=True) as (whole, part):
            with whole:
                builder.store(x, address, align=1)
            with part:
                call_llvm(
                    builder, "llvm.masked.store.{}.p0", x.type, ir.VoidType(), x, address, *access.mask()
                )
        return context.get_dummy_value()

    return types.none(array, index, v, count or types.none), generate


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of an element, into L2. The index may lie outside the array."""
    check_place("prefetch", array, index)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _Access(context, builder, (array, index, types.none), values, 1).address
        operands = [builder.bitcast(address, cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), operands)
        return context.get_dummy_value()

    return types.none(array, index), generate
