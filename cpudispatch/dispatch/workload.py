"""Made-up operands for a node, on which implementations are run, checked and timed."""

from __future__ import annotations

import copy
import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.capacity import memory_bytes
from ..base.dtypes import is_bfloat16, is_half
from ..problem import Node
from ..problem.quantized_weights import quantized
from ..runtime import memory
from .eviction import evict
from .primitive import Runner

if TYPE_CHECKING:
    from .impl import Impl, Packed

# Operands repeat after this many elements, since drawing them all would take longer than timing them.
# It is prime, so no stride of a kernel lines up with it.
_PERIOD = 65_521
# Room for packed weights, workspace and the expected output, as a multiple of the operands' size.
_HEADROOM = 6


def fits_in_memory(node: Node) -> bool:
    """Tell whether a node can be run and checked on this machine."""
    read = sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in node.operands.values())
    return _HEADROOM * (read + math.prod(node.output_shape) * node.output_dtype.itemsize) < memory_bytes()


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or is_bfloat16(dtype)


def _random(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype, scale: float = 1
) -> np.ndarray:
    count = min(math.prod(shape), _PERIOD)
    values: np.ndarray
    if _is_float(dtype):
        values = scale * rng.standard_normal(count)
        values = values + 1j * scale * rng.standard_normal(count) if dtype.kind == "c" else values
    else:
        values = rng.integers(-8 if dtype.kind == "i" else 0, 8, count)
    array = memory.empty(shape, dtype)
    array[...] = np.resize(values.astype(dtype), shape)
    return array


class Workload:
    """One node's operands, and the output that implementations must give for them."""

    def __init__(self, node: Node, *, has_bias: bool = False) -> None:
        rng = np.random.default_rng(0)
        depth = node.flops / max(2 * math.prod(node.output_shape), 1)
        self.node = node
        # Outputs of about 1 keep an activation from hiding a wrong sum.
        self.operands = {
            name: _random(rng, shape, dtype, max(depth, 1) ** -0.5 if name == "weights" else 1)
            for name, (shape, dtype, is_optional) in node.operands.items()
            if not is_optional or (has_bias and name == "bias" and not node.is_quantized)
        }
        self.weights: Any = self.operands["weights"]
        if node.blocks:
            floats = _random(rng, node.weight_shape, np.dtype(np.float32), max(depth, 1) ** -0.5)
            self.weights = quantized(floats, node.blocks)
            self.operands["weights"] = self.weights.stored
        self.out = memory.empty(node.output_shape, node.output_dtype)
        self._packed: dict[Any, Packed] = {}
        self._expected = self.out
        self._largest = 1.0

    @property
    def tolerance(self) -> float:
        """The greatest error of a right result, as a share of the largest output. It allows for Winograd."""
        dtype = self.node.output_dtype
        if not _is_float(dtype):
            return 0.0
        if self.node.blocks and self.node.blocks.accuracy_level > 1:
            return 2e-2
        if is_half(dtype):
            return 8e-3 if is_bfloat16(dtype) else 1e-3  # one unit in the last place
        if self.node.may_round:
            return 5e-3
        return 5e-5 if np.finfo(dtype).bits == 32 else 1e-11

    @property
    def packed_bytes(self) -> int:
        return sum(packed.data.nbytes for packed in self._packed.values())

    def sharing(self) -> Workload:
        """The same operands and expectation, for another thread."""
        twin = copy.copy(self)
        twin.out, twin._packed = memory.empty(self.out.shape, self.out.dtype), {}
        return twin

    def prepare(self, impl: Impl) -> Runner:
        """Make an implementation ready. Weights that are not constant are packed in each call, as in use."""
        if not self.node.constant_weights:
            return Runner(impl, None, takes_bias="bias" in self.operands)
        if impl.weight_format not in self._packed:
            self._packed[impl.weight_format] = impl.pack(self.weights, self.operands.get("bias"))
        return Runner(impl, self._packed[impl.weight_format])

    def time(self, runner: Runner, *, cold: bool) -> float:
        """Seconds for one call, which leaves its result in `out`. With `cold`, weights come from memory."""
        inputs = [self.operands[name] for name in runner.names]
        if cold and self.node.has_weights:
            evict(self.operands["weights"] if runner.packed is None else runner.packed.data)
        start = time.perf_counter()
        runner.run(self.out, *inputs)
        return time.perf_counter() - start

    def expect_reference(self) -> None:
        """Check against the NumPy reference, computed in float64 unless the result is an integer."""
        node = self.node
        if _is_float(node.output_dtype):
            node = node.with_options(dtype="complex128" if node.output_dtype.kind == "c" else "float64")
        self.expect(node.reference(**self.operands))

    def expect(self, output: np.ndarray) -> None:
        self._expected = output.astype(np.float32) if is_half(output.dtype) else output
        self._largest = max(float(np.abs(self._expected).max(initial=0)), 1.0)

    def check(self, runner: Runner) -> float:
        """Run once, and return the greatest error as a share of the largest expected output."""
        self.out.reshape(-1).view(np.uint8).fill(0xFF)  # NaN, so that an output which is left out shows
        self.time(runner, cold=False)
        got, expected = self.out.reshape(-1), self._expected.reshape(-1)
        if not _is_float(got.dtype):  # float64 would lose the last bits of a difference
            return 0.0 if np.array_equal(got, expected) else max(self._difference().max(), 1) / self._largest
        wide = np.result_type(expected, np.float32)
        parts = (slice(start, start + _PERIOD) for start in range(0, got.size, _PERIOD))
        errors = [np.abs(got[part].astype(wide) - expected[part]).max() for part in parts]
        worst = float(np.max(errors, initial=0))
        return math.inf if math.isnan(worst) else worst / self._largest

    def fault(self, runner: Runner) -> str | None:
        """Run once, and say how the output is wrong if it is."""
        if self.check(runner) <= self.tolerance:
            return None
        difference = np.nan_to_num(self._difference(), nan=math.inf, posinf=math.inf)
        worst = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
        wrong = np.count_nonzero(difference > self.tolerance * self._largest)
        return (
            f"{wrong} of {difference.size} outputs are off, by up to {difference[worst]:.3g}. "
            f"y{list(worst)} is {self.out[worst]:.7g}, but should be {self._expected[worst]:.7g}"
        )

    def _difference(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.abs(self.out.astype(np.result_type(self._expected, np.float64)) - self._expected)
