"""A `Primitive`: a prepared implementation that is called on arrays."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import arrays, settings, verbose
from ..errors import ArgumentError, ArgumentTypeError
from ..kernels.family import Operands, Quantization, Strides
from ..nodes import GemmNode
from ..runtime import memory
from ..runtime.program import WORKSPACE, Program, slot
from . import quantization

if TYPE_CHECKING:
    from .impl import Impl, Packed

# Stores that straddle cache lines cost more than the microsecond that aligning an output takes.
_BYTES_TO_ALIGN = 32 << 10


class Runner:
    """Runs an implementation on checked inputs: x, then weights, bias and residual if they change.

    An 8-bit node's zero points and scale are `constants`, or further inputs that `takes` names; both as
    `quantization.checked` gives them. Inputs are dense, unless a product is given their `strides`. `shape`
    is what the result is reshaped to.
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
    ) -> None:
        node = impl.node
        self.impl = impl
        self.packed = packed
        self._constants = constants or {}
        if not takes:
            quantization.check_range(node, self._constants, packed.bias if packed else None)
        self.shape = node.output_shape if shape is None else shape
        self.dtype = np.dtype(np.float32) if "scale" in (*self._constants, *takes) else node.output_dtype
        self.names = [
            "x",
            *["weights"] * (packed is None),
            *["bias"] * takes_bias,
            *["residual"] * node.residual,
            *takes,
        ]
        self._is_verbose = settings.verbose()
        self._empty = (
            memory.empty if math.prod(self.shape) * self.dtype.itemsize >= _BYTES_TO_ALIGN else np.empty
        )
        self.program: Program | None = None
        if impl.is_native:
            refs: dict[str, Any] = {"weights": packed} | {
                name: slot(i) for i, name in enumerate(["y", *self.names])
            }
            centring = Quantization(**self._constants, **{name: refs.pop(name) for name in takes})
            operands = Operands(
                **refs, workspace=WORKSPACE, quantization=centring, strides=strides or Strides()
            )
            self.program = Program(impl.steps(operands), impl.workspace_for(packs=packed is None))

    def run(self, out: Any, *inputs: np.ndarray) -> np.ndarray:
        if out is None:
            y = self._new_output()
        elif (
            type(out) is np.ndarray
            and out.shape == self.shape
            and out.dtype == self.dtype
            and out.flags.carray
        ):
            y = out
            for array in inputs:
                if np.may_share_memory(out, array):
                    y = self._new_output()
                    break
        else:
            out = arrays.checked_out(out, self.shape, self.dtype)
            if type(out) is np.ndarray and out.dtype == self.dtype and out.flags.carray:
                return self.run(out, *inputs)
            y = self._new_output()
        start = time.perf_counter() if self._is_verbose else 0.0
        if self.program is not None:
            self.program.run(y, *inputs)
        elif y.size:
            y[...] = self._compute(dict(zip(self.names, inputs, strict=True))).reshape(self.shape)
        if self._is_verbose:
            verbose.report(self.impl.node, self.impl.name, time.perf_counter() - start)
        if out is None or out is y:
            return y
        out[...] = y
        return out

    def _new_output(self) -> np.ndarray:
        try:
            return self._empty(self.shape, self.dtype)
        except MemoryError:
            size = math.prod(self.shape) * self.dtype.itemsize / 1e9
            raise OutputTooLargeError(
                f"the output of shape {self.shape} needs {size:,.1f} GB of memory"
            ) from None

    def _compute(self, given: dict[str, Any]) -> np.ndarray:
        if self.packed is not None:
            given |= {"weights": self.packed.data, "bias": self.packed.bias}
        others = given.get("bias"), given.get("residual")
        centring = self._constants | {name: given[name] for name in quantization.NAMES if name in given}
        return self.impl.family.compute(self.impl.node, given["x"], given["weights"], *others, **centring)


class OutputTooLargeError(ArgumentError, MemoryError):
    """The result does not fit in memory."""


class Primitive:
    """What `Impl.prepare` gives: `run(x, out=None, residual=None)`. Many threads may call it at once."""

    def __init__(self, runner: Runner) -> None:
        self.impl = runner.impl
        self._runner = runner
        self._node = runner.impl.node

    @staticmethod
    def prepare(impl: Impl, weights: Any, bias: Any, constants: dict[str, np.ndarray]) -> Primitive:
        if weights is not None:
            packed = impl.pack(weights, bias, is_scaled="scale" in constants)
            return Primitive(Runner(impl, packed, constants=constants))
        if not isinstance(impl.node, GemmNode) or impl.node.is_rhs_constant:
            raise ArgumentTypeError(f"prepare needs weights of shape {impl.node.weight_shape}, got None")
        if bias is not None:
            raise ArgumentError("bias needs a constant right side: pass the weights to prepare as well")
        return Product(Runner(impl, None, constants=constants))

    def __call__(self, x: Any, out: Any = None, residual: Any = None) -> np.ndarray:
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

    def __repr__(self) -> str:
        return f"<Primitive {self.impl.name} for {self._node!r}>"


class Product(Primitive):
    """A GEMM of two changing operands: `run(a, b, out=None, residual=None)`."""

    def __call__(self, a: Any, b: Any, out: Any = None, residual: Any = None) -> np.ndarray:  # type: ignore[override]
        node = self._node
        a = arrays.dense(a, "a", node.input_shape, node.dtype)
        b = arrays.dense(b, "b", node.weight_shape, node.weight_dtype)
        if residual is None and not node.residual:
            return self._runner.run(out, a, b)
        return self._runner.run(out, a, b, self._dense_residual(residual))
