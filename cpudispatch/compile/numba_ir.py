"""From a Python function to IR for a named instruction set, by way of Numba. Importing this imports Numba.

Numba's IR has no target attributes. We put a C entry in front of it, which builds the arrays from raw
addresses, and optimise the whole for our own target. The entry returns 0, or the address of an exception.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils, config, errors, types
from numba.core.callconv import RETCODE_USEREXC
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import lookup_environment
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import intrinsic

from .. import simd
from ..base.locking import LOCK
from ..errors import UnsupportedError
from ..machine.isa import Isa
from ..simd.namespace import namespace
from .compiler import target_machine
from .numba_parameters import Parameter, Values

_WORD = cgutils.intp_t
_RESHAPE = "numba_attempt_nocopy_reshape"
# The pool brings the threads, and nothing calls a kernel from Python.
_FIXED_OPTIONS = {"nopython": True, "parallel": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

Clones = dict[tuple[Callable[..., Any], int], Any]


class KernelTypingError(UnsupportedError, errors.TypingError):
    """Numba cannot compile a kernel."""


class _IrLibrary(JITCodeLibrary):
    """Collects a function's IR. Numba would also optimise and emit it, for the host."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """Without an engine that holds the function, there is no place for its environment yet."""
        twin = copy.copy(self._codegen)
        twin.set_env = lambda name, environment: None
        return twin


class _ToIr(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, library: Any, *others: Any) -> None:
        super().__init__(
            typing_context, target_context, _IrLibrary(target_context.codegen(), "kernel"), *others
        )


def to_ir(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    isa: Isa,
    name: str,
    clones: Clones,
    *,
    stands_alone: bool,
) -> str:
    """A module with the entry `name`. `clones` keeps what Numba has compiled, for the next call."""
    kinds = tuple(map(_numba_type, parameters))
    with _compiling():
        clone = _cloned(function, isa.vector_bytes, clones, {})
        try:
            clone.compile(kinds)
        except errors.NumbaError as error:
            raise KernelTypingError(f"Numba cannot compile {function.__name__}: {error}") from None
        compiled = clone.overloads[kinds]
        entry, text = _entry(compiled, parameters, name), clone.inspect_llvm(kinds)
    if not stands_alone:
        return _optimised(entry, _with_environments(text), isa, name)
    text = _optimised(entry, text, isa, name)
    return text + _memory_functions() if "@llvm.mem" in text else text


def _with_environments(text: str) -> str:
    """Numba's functions find Python's objects through globals, as when they raise with a value or print."""

    def address(match: re.Match[str]) -> str:
        environment = lookup_environment(match[1])
        return (
            f"@{match[1]} = global ptr inttoptr (i64 {id(environment)} to ptr)" if environment else match[0]
        )

    return re.sub(r"@(_ZN08NumbaEnv\w+) = common (?:local_unnamed_addr )?global ptr null", address, text)


def _memory_functions() -> str:
    """LLVM turns some loops into calls of these. Code that must stand alone gets plain ones of its own."""
    template = """
    define internal ptr @{name}(ptr %to, {source}, i64 %size) {{
    start:
      %is_empty = icmp eq i64 %size, 0
      br i1 %is_empty, label %end, label %loop
    loop:
      %i = phi i64 [0, %start], [%next, %loop]
      {byte}
      %place = getelementptr i8, ptr %to, i64 %i
      store i8 %byte, ptr %place
      %next = add i64 %i, 1
      %is_done = icmp eq i64 %next, %size
      br i1 %is_done, label %end, label %loop
    end:
      ret ptr %to
    }}"""
    copied = "%at = getelementptr i8, ptr %from, i64 %i\n%byte = load i8, ptr %at"
    memset = template.format(name="memset", source="i32 %value", byte="%byte = trunc i32 %value to i8")
    return memset + template.format(name="memcpy", source="ptr %from", byte=copied)


def reraise(exception: int) -> None:
    """Raise what an entry has returned."""
    with _compiling():
        raise_it = _raiser.compile((types.intp,))
    raise_it(exception)


@contextmanager
def _compiling() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for debugging a program's own functions. A kernel cannot run without its code."""
    with global_compiler_lock:
        was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = was_disabled


def _names(code: CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def _cloned(function: Any, vector_bytes: int, clones: Clones, inherited: dict[str, Any]) -> Any:
    """A jitted copy of a function and of those that it calls, in which `simd` has this size of register."""
    if (function, vector_bytes) in clones:
        return clones[function, vector_bytes]
    plain, options = getattr(function, "py_func", function), getattr(function, "targetoptions", inherited)
    variables, cells = dict(plain.__globals__), tuple(CellType() for _ in plain.__closure__ or ())
    twin = FunctionType(plain.__code__, variables, plain.__name__, plain.__defaults__, cells)
    clone = CPUDispatcher(twin, getattr(function, "locals", {}), options | _FIXED_OPTIONS, _ToIr)
    clones[function, vector_bytes] = clone
    own_names = {id(getattr(simd, name)): name for name in simd.__all__}

    def replaced(value: Any) -> Any:
        if value is simd:
            return namespace(vector_bytes)
        if id(value) in own_names:
            return getattr(namespace(vector_bytes), own_names[id(value)])
        return _cloned(value, vector_bytes, clones, options) if _is_helper(value) else value

    variables |= {name: replaced(variables[name]) for name in _names(plain.__code__) & variables.keys()}
    for cell, original in zip(cells, plain.__closure__ or (), strict=True):
        cell.cell_contents = replaced(original.cell_contents)
    return clone


def _is_helper(value: Any) -> bool:
    """A plain function that Numba does not know, or a jitted one whose types are not fixed."""
    if isinstance(value, CPUDispatcher):
        return bool(value._can_compile)
    if not inspect.isfunction(value):
        return False
    cpu_target.target_context.refresh()
    cpu_target.typing_context.refresh()
    try:
        cpu_target.typing_context.resolve_value_type(value)
    except ValueError:
        return True
    return False


def _numba_type(parameter: Parameter) -> Any:
    if isinstance(parameter, int):
        return types.literal(parameter)
    element = numba.from_dtype(parameter.dtype)
    if isinstance(parameter, Values):
        return element if parameter.length is None else types.UniTuple(element, parameter.length)
    layout = "A" if parameter.has_pitch else "C"
    return types.Array(element, parameter.ndim, layout, readonly=not parameter.is_written)


def _entry(compiled: Any, parameters: Sequence[Parameter], name: str) -> str:
    context = compiled.target_context
    module = context.create_module(name)
    count = max(item.place for item in parameters if not isinstance(item, int)) + 2
    entry = ir.Function(module, ir.FunctionType(_WORD, [cgutils.voidptr_t] * count), name)
    builder, kinds = ir.IRBuilder(entry.append_basic_block()), compiled.signature.args

    def read(place: int, element: Any, count: int) -> list[Any]:
        first = builder.bitcast(entry.args[place], context.get_data_type(element).as_pointer())
        return [builder.load(builder.gep(first, [_WORD(i)])) for i in range(count)]

    def argument(parameter: Parameter, kind: Any) -> Any:
        if isinstance(parameter, int):
            return _WORD(parameter)
        if isinstance(parameter, Values):
            values = read(parameter.place, numba.from_dtype(parameter.dtype), parameter.length or 1)
            return values[0] if parameter.length is None else context.make_tuple(builder, kind, values)
        shape = read(parameter.place + 1, types.intp, parameter.ndim + parameter.has_pitch)
        strides = [_WORD(parameter.dtype.itemsize)]
        for extent in reversed(shape[1 : parameter.ndim]):
            strides.insert(0, shape.pop() if parameter.has_pitch else builder.mul(strides[0], extent))
        array = context.make_array(kind)(context, builder)
        data = builder.bitcast(entry.args[parameter.place], array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()

    arguments = list(map(argument, parameters, kinds))
    function = context.declare_function(module, compiled.fndesc)
    status, _ = context.call_conv.call_function(
        builder, function, compiled.signature.return_type, kinds, arguments
    )
    # Numba has no record of an error that Python itself has set, or of a StopIteration.
    failure = builder.select(status.is_user_exc, builder.ptrtoint(status.excinfoptr, _WORD), _WORD(-1))
    builder.ret(builder.select(status.is_error, failure, _WORD(0)))
    _define_reshape(module)
    return str(module)


def _define_reshape(module: Any) -> None:
    """Numba reshapes only dense arrays, but asks its C library for their strides."""
    words, flag = _WORD.as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(flag, [_WORD, words, words, _WORD, words, words, _WORD, flag])
    function = ir.Function(module, kind, _RESHAPE)
    builder, (ndim, extents, strides, itemsize) = (
        ir.IRBuilder(function.append_basic_block()),
        function.args[3:7],
    )
    stride = cgutils.alloca_once_value(builder, itemsize)
    with cgutils.for_range(builder, ndim) as loop:
        axis = builder.sub(builder.sub(ndim, loop.index), _WORD(1))
        builder.store(builder.load(stride), builder.gep(strides, [axis]))
        builder.store(builder.mul(builder.load(stride), builder.load(builder.gep(extents, [axis]))), stride)
    builder.ret(flag(1))


def _optimised(entry: str, text: str, isa: Isa, name: str) -> str:
    """Once all is inlined, LLVM sees that the arrays are dense and have no owner to count references of."""
    with LOCK, llvm.create_context() as context, llvm.parse_assembly(entry, context) as module:
        machine = target_machine(isa)
        module.link_in(
            llvm.parse_assembly(re.sub(r"(?m)^(attributes #.*?) noinline", r"\1 inlinehint", text), context)
        )
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name != name and not symbol.name.startswith("llvm."):
                symbol.linkage = "internal"
                if symbol.is_function:
                    symbol.add_function_attribute("alwaysinline")
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        with llvm.create_pass_builder(machine, options) as passes, passes.getModulePassManager() as manager:
            manager.run(module, passes)
        return str(module)


@intrinsic
def _raise(context: Any, exception: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = context.call_conv._get_excinfo_argument(builder.function)
        with builder.if_then(cgutils.true_bit):
            builder.store(builder.inttoptr(values[0], place.type.pointee), place)
            builder.ret(RETCODE_USEREXC)
        return context.get_dummy_value()

    return types.none(exception), generate


# Numba's own wrapper turns the record into an exception, with the values that it was raised with.
_raiser = CPUDispatcher(lambda exception: _raise(exception), targetoptions={"nopython": True})
