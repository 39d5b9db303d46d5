"""A prepared primitive as a value in `@njit` code: an argument or a global that can be called."""

# Numba wants an overload and its implementation to have the same parameters, annotations included.
# mypy: allow-untyped-defs

from typing import TYPE_CHECKING, Any, NamedTuple

import numba
import numpy as np
from numba.core import cgutils, errors, types
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    box,
    make_attribute_wrapper,
    models,
    overload,
    register_model,
    unbox,
)

from ..base.dtypes import is_half
from ..errors import UnsupportedError
from ..runtime.system import keep_for_ever
from .numba_launch import (
    Handle,
    announce,
    holds,
    is_absent,
    is_apart,
    is_array,
    keep_until_here,
    launch,
    output_for,
    record_of,
    start_of,
)

if TYPE_CHECKING:
    from ..dispatch.primitive import Primitive


class Operand(NamedTuple):
    dtype: str
    ndim: int


class PrimitiveType(types.Callable):
    """Shapes are not part of the type, so one compiled function serves all layers of the same kind."""

    def __init__(self, inputs: tuple[Operand, ...], output: Operand, has_residual: bool) -> None:
        self.inputs, self.output, self.has_residual = inputs, output, has_residual
        listed = [f"{dtype} {ndim}d" for dtype, ndim in (*inputs, output)]
        super().__init__(f"Primitive({', '.join(listed[:-1])}{', residual' * has_residual} -> {listed[-1]})")

    @staticmethod
    def of(primitive: "Primitive") -> "PrimitiveType":
        runner, node = primitive._runner, primitive.impl.node
        if not node.operands.keys() <= {"x", "weights", "bias", "residual", "y"}:
            raise UnsupportedError(f"{node.kind} cannot be called from Numba code; call it from Python")
        inputs = tuple(Operand(dtype.name, len(shape)) for shape, dtype in _inputs(primitive))
        return PrimitiveType(inputs, Operand(runner.dtype.name, len(runner.shape)), runner.impl.node.residual)

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        context.refresh()
        self._function = context.resolve_value_type(_run if len(self.inputs) == 1 else _multiply)
        return self._function.get_call_type(context, (self, *args), kws).as_method()

    def get_impl_key(self, sig: Any) -> Any:
        return self._function.get_impl_key(sig)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def __reduce__(self) -> tuple[Any, ...]:
        return PrimitiveType, (self.inputs, self.output, self.has_residual)


def _inputs(primitive: "Primitive") -> list[tuple[tuple[int, ...], np.dtype]]:
    operands = primitive.impl.node.operands
    return [operands[name][:2] for name in primitive._runner.names if name != "residual"]


def handle_of(primitive: "Primitive") -> int:
    """The handle, which lives as long as the primitive. Its key is the shapes of the inputs."""
    handle = vars(primitive).get("_handle")
    if handle is None:
        key = [extent for shape, _ in _inputs(primitive) for extent in shape]
        handle = vars(primitive).setdefault("_handle", Handle(primitive._runner, key))
    return handle.ready()


@register_model(PrimitiveType)
class _Model(models.StructModel):
    """`owner` holds a reference to the Python object, so that a typed list may outlive the call."""

    def __init__(self, manager: Any, kind: PrimitiveType) -> None:
        members = [
            ("owner", types.MemInfoPointer(types.voidptr)),
            ("object", types.voidptr),
            ("handle", types.int64),
        ]
        super().__init__(manager, kind, members)


make_attribute_wrapper(PrimitiveType, "handle", "_handle")


@unbox(PrimitiveType)
def _unbox(kind: PrimitiveType, primitive: Any, c: Any) -> Any:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    function = c.pyapi.unserialize(c.pyapi.serialize_object(handle_of))
    handle = c.pyapi.call_function_objargs(function, [primitive])
    c.pyapi.decref(function)
    with c.builder.if_then(cgutils.is_not_null(c.builder, handle)):
        value.handle = c.pyapi.long_as_longlong(handle)
        value.object = c.builder.bitcast(primitive, cgutils.voidptr_t)
        value.owner = c.pyapi.nrt_meminfo_new_from_pyobject(value.object, primitive)
        c.pyapi.decref(handle)
    return NativeValue(value._getvalue(), is_error=cgutils.is_null(c.builder, handle))


@box(PrimitiveType)
def _box(kind: PrimitiveType, native: Any, c: Any) -> Any:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder, value=native)
    primitive = c.builder.bitcast(value.object, c.pyapi.pyobj)
    c.pyapi.incref(primitive)
    c.context.nrt.decref(c.builder, kind, native)
    return primitive


@lower_constant(PrimitiveType)
def _constant(context: Any, builder: Any, kind: PrimitiveType, primitive: "Primitive") -> Any:
    keep_for_ever(primitive)  # Numba never unloads the code that has its address
    value = cgutils.create_struct_proxy(kind)(context, builder)
    value.object = context.add_dynamic_addr(builder, id(primitive), info="a cpudispatch primitive")
    value.handle = context.get_constant(types.int64, handle_of(primitive))
    return value._getvalue()


def _run(primitive, x, out=None, residual=None):
    return primitive(x, out, residual)


def _multiply(primitive, a, b, out=None, residual=None):
    return primitive(a, b, out, residual)


@overload(_run)
def _compile_run(primitive, x, out=None, residual=None):
    result = _result_type(primitive, out)

    def through_python(primitive, x, out=None, residual=None):
        with numba.objmode(y=result):
            y = _run(primitive, x, out, residual)
        return y

    if not _are_exact(primitive, [x], residual):
        return through_python
    otherwise, dtype, ndim = (
        numba.njit(through_python),
        np.dtype(primitive.output.dtype),
        primitive.output.ndim,
    )

    def natively(primitive, x, out=None, residual=None):
        handle = primitive._handle
        if handle and holds(record_of(handle).key, x.shape):
            dense = np.ascontiguousarray(x)
            y, fits = output_for(handle, out, dtype, ndim)
            if fits and is_apart(y, dense) and _try_launch(handle, y, (start_of(dense),), residual):
                keep_until_here((primitive, dense))
                return y
        return otherwise(primitive, x, out, residual)

    return natively


@overload(_multiply)
def _compile_multiply(primitive, a, b, out=None, residual=None):
    result = _result_type(primitive, out)

    def through_python(primitive, a, b, out=None, residual=None):
        with numba.objmode(y=result):
            y = _multiply(primitive, a, b, out, residual)
        return y

    if not _are_exact(primitive, [a, b], residual):
        return through_python
    otherwise, dtype, ndim = (
        numba.njit(through_python),
        np.dtype(primitive.output.dtype),
        primitive.output.ndim,
    )

    def natively(primitive, a, b, out=None, residual=None):
        handle = primitive._handle
        if handle and holds(record_of(handle).key, a.shape + b.shape):
            left, right = np.ascontiguousarray(a), np.ascontiguousarray(b)
            y, fits = output_for(handle, out, dtype, ndim)
            is_safe = fits and is_apart(y, left) and is_apart(y, right)
            if is_safe and _try_launch(handle, y, (start_of(left), start_of(right)), residual):
                keep_until_here((primitive, left, right))
                return y
        return otherwise(primitive, a, b, out, residual)

    return natively


@numba.njit
def _try_launch(handle, y, inputs, residual):
    """Launch unless the residual does not fit."""
    if residual is None:
        launch(handle, (start_of(y),) + inputs)
        return True
    dense = np.ascontiguousarray(residual)
    if dense.shape != y.shape or not is_apart(y, dense):
        return False
    launch(handle, (start_of(y),) + inputs + (start_of(dense),))
    keep_until_here(dense)
    return True


def _result_type(primitive: PrimitiveType, out: Any) -> Any:
    dtype, ndim = primitive.output
    if dtype == "bfloat16" or is_half(np.dtype(dtype)):
        raise errors.TypingError(f"this primitive returns {dtype}, and Numba has no arrays of that type")
    if is_absent(out):
        return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")
    if not isinstance(out, types.Array):
        raise errors.TypingError(f"out must be an array, got {out}")
    return out


def _are_exact(primitive: PrimitiveType, inputs: list[Any], residual: Any) -> bool:
    """Whether arguments of these types need no conversion."""
    takes_residual = is_array(residual, *primitive.output) if primitive.has_residual else is_absent(residual)
    pairs = zip(inputs, primitive.inputs, strict=True)
    return takes_residual and all(is_array(given, *wanted) for given, wanted in pairs)


announce()
