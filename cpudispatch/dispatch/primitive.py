"""A `Primitive`: a prepared implementation that is called on arrays."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import arrays, settings, verbose
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..kernels.family import Operands
from ..nodes import GemmNode
from ..runtime import memory
from ..runtime.program import WORKSPACE, Program, slot

if TYPE_CHECKING:
    from .impl import Impl, Packed

# Stores that straddle cache lines cost more than the microsecond that aligning an output takes.
_BYTES_TO_ALIGN = 32 << 10


class Runner:
    """Runs an implementation on checked, dense inputs: x, then weights, bias and residual if they change."""

    def __init__(self, impl: Impl, packed: Packed | None, *, takes_bias: bool = False) -> None:
        node = impl.node
        self.impl = impl
        self.packed = packed
        self.shape = node.output_shape
        self.dtype = node.output_dtype
        self.names = [
            "x",
            *["weights"] * (packed is None),
            *["bias"] * takes_bias,
            *["residual"] * node.residual,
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
            steps = impl.steps(Operands(**refs, workspace=WORKSPACE))
            self.program = Program(steps, impl.workspace_for(packs=packed is None))

    def run(self, out: Any, *inputs: np.ndarray) -> np.ndarray:
        if out is None:
            y = self._new_output()
        else:
            y = out = arrays.checked_out(out, self.shape, self.dtype)
            is_usable = y.flags.c_contiguous and y.dtype.isnative
            if not is_usable or any(np.may_share_memory(y, array) for array in inputs):
                y = self._new_output()
        start = time.perf_counter() if self._is_verbose else 0.0
        if self.program is None:
            y[...] = self._compute(dict(zip(self.names, inputs, strict=True)))
        else:
            self.program.run(y, *inputs)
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
        return self.impl.family.compute(self.impl.node, given["x"], given["weights"], *others)


class OutputTooLargeError(ArgumentError, MemoryError):
    """The result does not fit in memory."""


class Primitive:
    """What `Impl.prepare` gives: `run(x, out=None, residual=None)`. Many threads may call it at once."""

    def __init__(self, runner: Runner) -> None:
        self.impl = runner.impl
        self._runner = runner
        self._node = runner.impl.node

    @staticmethod
    def prepare(impl: Impl, weights: Any, bias: Any, quantization: dict[str, Any]) -> Primitive:
        if quantization:
            raise UnsupportedError(f"{', '.join(quantization)} needs an 8-bit node")
        if weights is not None:
            return Primitive(Runner(impl, impl.pack(weights, bias)))
        if not isinstance(impl.node, GemmNode) or impl.node.is_rhs_constant:
            raise ArgumentTypeError(f"prepare needs weights of shape {impl.node.weight_shape}, got None")
        if bias is not None:
            raise ArgumentError("bias needs a constant right side: pass the weights to prepare as well")
        return Product(Runner(impl, None))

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
