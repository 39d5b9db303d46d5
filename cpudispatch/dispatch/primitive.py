"""A `Primitive`: a prepared implementation that is called on arrays."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base import arrays, hooks, settings
from ..base.pickles import remake
from ..base.symbols import upper
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..kernels.family import Operands, Quantization, Strides
from ..runtime import memory
from ..runtime.pool import flushed
from ..runtime.program import WORKSPACE, Program, slot
from ..runtime.shortcut import shortcut
from . import quantization, verbose

if TYPE_CHECKING:
    from ..problem import Node
    from .impl import Impl, Packed

# Stores that straddle cache lines cost more than the microsecond that aligning an output takes.
_BYTES_TO_ALIGN = 32 << 10


class Runner:
    """Runs an implementation on checked inputs: x, then weights, bias and residual if they change.

    An 8-bit node's zero points and scale are `constants`, or further inputs that `takes` names; both as
    `quantization.checked` gives them. Inputs are dense, unless a product is given their `strides`. `shape`
    is what the result is reshaped to. One whose sizes are in `symbols` runs only by way of `at`.
    """

    def __init__(
        self,
        impl: Impl,
        packed: Packed | None,
        *,
        takes_bias: bool = False,
        constants: dict[str, np.ndarray] | None = None,
        takes: tuple[str, ...] = (),
        strides: Strides | None = None,
        shape: tuple[int, ...] | None = None,
        symbols: Sequence[Any] = (),
    ) -> None:
        node = impl.node
        self.impl = impl
        self.packed = packed
        self._constants = quantization.for_kernels(node, constants or {})
        if not takes:
            quantization.check_range(node, self._constants, packed.bias if packed else None)
        self.shape = node.output_shape if shape is None else shape
        is_float = "scale" in (*self._constants, *takes) and not node.is_requantized
        self.dtype = np.dtype(np.float32) if is_float else node.output_dtype
        changes = {"weights": packed is None, "bias": takes_bias}
        self.names = [*(name for name in node.operands if changes.get(name, True)), *takes]
        # An int32 bias or residual that comes with the call is looked at first, lest a sum wrap.
        is_added = node.residual or (takes_bias and strides is None)  # `quantized_matmul` checks its bias
        self.checks_addends = node.is_quantized and self.dtype == np.int32 and is_added
        self._is_verbose = settings.verbose()
        self._is_large = upper(math.prod(self.shape)) * self.dtype.itemsize >= _BYTES_TO_ALIGN
        self._sizes: Sequence[int] = ()
        self.program: Program | None = None
        if impl.is_native:
            refs: dict[str, Any] = {"weights": packed} | {
                name: slot(i) for i, name in enumerate(["y", *self.names])
            }
            centring = Quantization(**self._constants, **{name: refs.pop(name) for name in takes})
            operands = Operands(
                **refs, workspace=WORKSPACE, quantization=centring, strides=strides or Strides()
            )
            self.program = Program(impl.steps(operands), impl.workspace_for(packs=packed is None), symbols)
        else:
            self._in_python = impl.family.bind(node, impl.plan, flushed(packed.data) if packed else None)

    def at(self, node: Node, sizes: Sequence[int], shape: tuple[int, ...] | None = None) -> Runner:
        """The same program for these values of its symbols, which make its node this one."""
        runner = copy.copy(self)
        runner.impl, runner._sizes = replace(self.impl, node=node), sizes
        runner.shape = node.output_shape if shape is None else shape
        runner._is_large = math.prod(runner.shape) * self.dtype.itemsize >= _BYTES_TO_ALIGN
        return runner

    def run(self, out: Any, *inputs: np.ndarray) -> np.ndarray:
        if out is not None:
            out = arrays.checked_out(out, self.shape, self.dtype)
        y = out if out is not None and _is_usable(out, inputs) else self.new_output()
        start = time.perf_counter() if self._is_verbose else 0.0
        if self.checks_addends and self.program is not None and self._is_near_overflow(inputs):
            y[...] = self._exactly(dict(zip(self.names, inputs, strict=True)))
        elif self.program is not None:
            self.program.run(y, *inputs, sizes=self._sizes)
        elif y.size:
            self._compute(y, dict(zip(self.names, inputs, strict=True)))
        if self._is_verbose:
            verbose.report(self.impl.node, self.impl.name, self.impl.arithmetic, time.perf_counter() - start)
        if out is None or out is y:
            return y
        out[...] = y
        return out

    def shortcut(self, *shapes: tuple[int, ...]) -> Callable[..., bool] | None:
        """For a very short program on dense inputs, with no residual: `shortcut(y, *inputs)`.

        `shapes` are those of x and the weights, where they are reshaped from the node's.
        """
        operands = self.impl.node.operands
        if (
            self.program is None
            or self._sizes
            or self._is_verbose
            or self.checks_addends
            or not operands.keys() - {"residual"} >= set(self.names)
        ):
            return None
        reshaped = dict(zip(operands, shapes, strict=False))
        inputs = [(reshaped.get(name, operands[name].shape), operands[name].dtype) for name in self.names]
        return shortcut(self.program, [(self.shape, self.dtype), *inputs])

    def new_output(self) -> np.ndarray:
        if self._is_large:
            return memory.empty(self.shape, self.dtype, "the output")
        return np.empty(self.shape, self.dtype)

    def _is_near_overflow(self, inputs: tuple[np.ndarray, ...]) -> bool:
        given = dict(zip(self.names, inputs, strict=True))
        bias = self.packed.bias if self.packed else given.get("bias")
        return quantization.may_overflow(self.impl.node, [bias, given.get("residual")])

    def _exactly(self, given: dict[str, Any]) -> np.ndarray:
        """By the reference, which refuses a result that does not fit."""
        if self.packed is not None:
            given |= {"weights": self.packed.weights(), "bias": self.packed.bias}
        return self.impl.node.reference(**given, **self._constants)

    def _compute(self, y: np.ndarray, given: dict[str, Any]) -> None:
        if self.packed is not None:
            given |= {"weights": self.packed.data, "bias": self.packed.bias}
        operands = [given.get(name) for name in self.impl.node.operands]
        seen: list[Any] = [None if array is None else flushed(array) for array in operands]
        centring = self._constants | {name: given[name] for name in quantization.NAMES if name in given}
        self._in_python(self.impl.node, y, *seen, **centring)
        y[...] = flushed(y)


def _is_usable(out: np.ndarray, inputs: tuple[np.ndarray, ...]) -> bool:
    """Whether kernels can write straight into `out`."""
    if not (out.flags.c_contiguous and out.dtype.isnative):
        return False
    return not any([np.may_share_memory(out, array) for array in inputs])  # noqa: C419 - a list is faster


class Primitive:
    """What `Impl.prepare` gives: `run(x, out=None, residual=None)`. Many threads may call it at once."""

    def __init__(self, runner: Runner, keywords: dict[str, Any] | None = None) -> None:
        self.impl = runner.impl
        self._keywords = keywords or {}  # of `prepare`
        self._runner = runner
        self._node = runner.impl.node
        self._shortcut = runner.shortcut()
        self._numba_type: Any = None

    @staticmethod
    def prepare(impl: Impl, weights: Any, bias: Any, keywords: dict[str, Any]) -> Primitive:
        """`keywords` are those of `Impl.prepare`, the first three as `quantization.checked` gives them."""
        if "values" in impl.node.operands:
            if weights is not None or bias is not None:
                raise ArgumentError("attention has no constants: pass q, k and v to what prepare() returns")
            return Attention(Runner(impl, None))
        constants = quantization.for_kernels(impl.node, keywords)
        if weights is not None:
            packed = impl.pack(weights, bias, is_scaled="scale" in constants)
            if not impl.family.gives_weights_back:
                node = impl.node
                packed = replace(
                    packed, given=arrays.dense(weights, "weights", *node.operands["weights"][:2]).copy()
                )
            return Primitive(Runner(impl, packed, constants=constants), keywords)
        if impl.node.has_weights:
            raise ArgumentTypeError(f"prepare needs weights of shape {impl.node.weight_shape}, got None")
        if bias is not None:
            raise ArgumentError("bias needs a constant right side: pass the weights to prepare as well")
        return Product(Runner(impl, None, constants=constants), keywords)

    def __call__(self, x: Any, out: Any = None, residual: Any = None) -> np.ndarray:
        if self._shortcut is not None and residual is None:
            y = self._runner.new_output() if out is None else out
            if self._shortcut(y, x):
                return y
        node = self._node
        x = arrays.dense(x, "x", node.input_shape, node.dtype)
        if residual is None and not node.residual:
            return self._runner.run(out, x)
        return self._runner.run(out, x, self._dense_residual(residual))

    def _dense_residual(self, residual: Any) -> np.ndarray:
        if not self._node.residual:
            raise ArgumentError("residual was given, but the node was made with residual=False")
        if residual is None:
            raise ArgumentError("residual is missing: the node was made with residual=True")
        return arrays.converted(residual, "residual", self._runner.shape, self._runner.dtype)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks every argument that it does not know for this attribute."""
        if self._numba_type is None:
            self._numba_type = hooks.numba_type_of(self)
        return self._numba_type

    def __reduce__(self) -> tuple[Any, ...]:
        packed = self._runner.packed
        constants = {} if packed is None else {"weights": packed.weights(), "bias": packed.bias}
        return remake, (self.impl, "prepare", constants | self._keywords)

    def __repr__(self) -> str:
        return f"<Primitive {self.impl.name} for {self._node!r}>"


class Product(Primitive):
    """A GEMM of two changing operands: `run(a, b, out=None, residual=None)`."""

    def __call__(self, a: Any, b: Any, out: Any = None, residual: Any = None) -> np.ndarray:  # type: ignore[override]
        if self._shortcut is not None and residual is None:
            y = self._runner.new_output() if out is None else out
            if self._shortcut(y, a, b):
                return y
        node = self._node
        a = arrays.dense(a, "a", node.input_shape, node.dtype)
        b = arrays.dense(b, "b", node.weight_shape, node.weight_dtype)
        if residual is None and not node.residual:
            return self._runner.run(out, a, b)
        return self._runner.run(out, a, b, self._dense_residual(residual))


class Attention(Primitive):
    """Attention, all of whose operands change: `run(q, k, v, mask=None, out=None)`."""

    def __call__(self, q: Any, k: Any, v: Any, mask: Any = None, out: Any = None) -> np.ndarray:  # type: ignore[override]
        given = {"q": q, "k": k, "v": v} if mask is None else {"q": q, "k": k, "v": v, "mask": mask}
        if self._shortcut is not None:
            y = self._runner.new_output() if out is None else out
            if self._shortcut(y, *given.values()):
                return y
        wanted = self._node.operands
        if mask is None and "mask" in wanted:
            raise ArgumentError("mask is missing: the node was made with a mask_shape")
        if mask is not None and "mask" not in wanted:
            raise ArgumentError("mask was given, but the node was made without a mask_shape")
        pairs = zip(given.items(), wanted.values(), strict=True)
        return self._runner.run(out, *[arrays.dense(x, name, *spec[:2]) for (name, x), spec in pairs])

    @property
    def _numba_type_(self) -> Any:
        raise UnsupportedError("attention cannot be called from Numba code; call it from Python")
