"""A `Runner`: an implementation with its program, for arrays that have been checked."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base import arrays, settings
from ..base.symbols import upper
from ..kernels.operands import Operands, Strides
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
    """Runs an implementation on the arrays that `names` lists: the node's operands that come with the call.

    The first result is not among them. It is `out`, or is made.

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
        left_out = {
            "weights": packed is not None,
            "bias": not takes_bias,
            (first := next(iter(node.written))): True,
        }
        self.names = [*(name for name in node.operands if not left_out.get(name)), *takes]
        self._slots = [first, *self.names]
        # An int32 bias or residual that comes with the call is looked at first, lest a sum wrap.
        is_added = node.residual or (takes_bias and strides is None)  # `quantized_matmul` checks its bias
        self.checks_addends = node.is_quantized and self.dtype == np.int32 and is_added
        self._is_verbose = settings.verbose()
        self._is_large = upper(math.prod(self.shape)) * self.dtype.itemsize >= _BYTES_TO_ALIGN
        self._sizes: Sequence[int] = ()
        self.program: Program | None = None
        if impl.is_native:
            refs = {name: slot(i) for i, name in enumerate(self._slots)} | self._constants
            operands = Operands.of(
                node, refs | ({"weights": packed} if packed else {}), WORKSPACE, strides or Strides()
            )
            self.program = Program(impl.steps(operands), impl.workspace_for(packs=packed is None), symbols)
        else:
            self._in_python = impl.in_python(flushed(packed.data) if packed else None)

    def at(self, node: Node, sizes: Sequence[int], shape: tuple[int, ...] | None = None) -> Runner:
        """The same program for these values of its symbols, which make its node this one."""
        runner = copy.copy(self)
        runner.impl, runner._sizes = replace(self.impl, node=node), sizes
        runner.shape = node.output_shape if shape is None else shape
        runner._is_large = math.prod(runner.shape) * self.dtype.itemsize >= _BYTES_TO_ALIGN
        return runner

    def run(self, out: Any, *inputs: np.ndarray) -> np.ndarray:
        if out is not None:
            out = arrays.checked_out(out, "out", self.shape, self.dtype)
        y = out if out is not None and is_usable(out, inputs) else self.new_output()
        start = time.perf_counter() if self._is_verbose else 0.0
        if self.program is not None and not (self.checks_addends and self._is_near_overflow(inputs)):
            self.program.run(y, *inputs, sizes=self._sizes)
        elif self.program is not None:
            y[...] = self._exactly(dict(zip(self.names, inputs, strict=True)))
        else:
            self._compute(dict(zip(self._slots, (y, *inputs), strict=True)))
        if self._is_verbose:
            verbose.report(self.impl.node, self.impl.name, self.impl.arithmetic, time.perf_counter() - start)
        if out is None or out is y:
            return y
        out[...] = y
        return out

    def shortcut(self, *shapes: tuple[int, ...]) -> Callable[..., bool] | None:
        """For a very short program on dense inputs, which writes nothing else: `shortcut(y, *inputs)`.

        `shapes` are those of the first inputs, where they are reshaped from the node's.
        """
        node = self.impl.node
        if self.program is None or self._sizes or self._is_verbose or self.checks_addends:
            return None
        wanted = {name: spec[:2] for name, spec in node.operands.items() if spec.access == "read"}
        if not wanted.keys() >= set(self.names):
            return None
        wanted |= {name: (shape, wanted[name][1]) for name, shape in zip(self.names, shapes, strict=False)}
        wanted["residual"] = (self.shape, self.dtype)
        return shortcut(self.program, [(self.shape, self.dtype), *(wanted[name] for name in self.names)])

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

    def _compute(self, given: dict[str, Any]) -> None:
        node = self.impl.node
        written = {name: given[name] for name in node.written}
        if not any(array.size for array in written.values()):
            return
        if self.packed is not None:
            given |= {"weights": self.packed.data} | (
                {} if self.packed.bias is None else {"bias": self.packed.bias}
            )
        read = (name for name in node.operands if name not in written and given.get(name) is not None)
        self._in_python(node, self._constants | given | {name: flushed(given[name]) for name in read})
        for array in written.values():
            array[...] = flushed(array)


def is_usable(out: np.ndarray, inputs: tuple[np.ndarray, ...]) -> bool:
    """Whether kernels can write straight into `out`."""
    if not (out.flags.c_contiguous and out.dtype.isnative):
        return False
    return not any([np.may_share_memory(out, array) for array in inputs])  # noqa: C419 - a list is faster
