"""Made-up operands for a node, on which implementations are run, checked and timed."""

from __future__ import annotations

import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.capacity import memory_bytes
from ..base.dtypes import is_bfloat16, is_half
from ..kernels.quantizer.weights import quantized
from ..problem import Node
from ..runtime import memory
from .eviction import evict
from .runner import Runner

if TYPE_CHECKING:
    from .impl import Impl, Packed

ON_TRIAL = "trial"  # as an `Impl.source`: whoever runs it checks the result

# Operands repeat after this many elements, since drawing them all would take longer than timing them.
# It is prime, so no stride of a kernel lines up with it.
_PERIOD = 65_521
# Room for packed weights, workspace and the expected output, as a multiple of the operands' size.
_HEADROOM = 6
_PATTERNS = 256  # of zeros; the branch predictor would learn a single one


def fits_in_memory(node: Node) -> bool:
    """Tell whether a node can be run and checked on this machine."""
    return (
        _HEADROOM * sum(math.prod(each.shape) * each.dtype.itemsize for each in node.operands.values())
        < memory_bytes()
    )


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


def _with_zeros(rng: np.random.Generator, x: np.ndarray, share: float) -> list[np.ndarray]:
    """Inputs like `x` with this share of zeros, each a cache line further into the same memory."""
    step = memory.ALIGNMENT // x.itemsize
    values = memory.empty(x.size + _PATTERNS * step, x.dtype)
    values[...] = np.resize(x, values.size)
    values[rng.random(values.size, np.float32) < share] = 0
    return [values[at : at + x.size].reshape(x.shape) for at in range(0, _PATTERNS * step, step)]


class Workload:
    """One node's operands, and the output that implementations must give for them."""

    def __init__(self, node: Node, *, has_bias: bool = False) -> None:
        rng = np.random.default_rng(0)
        depth = node.flops / max(2 * math.prod(node.output_shape), 1)
        self.node = node
        # Outputs of about 1 keep an activation from hiding a wrong sum.
        self.operands = {
            name: _random(rng, shape, dtype, max(depth, 1) ** -0.5 if name in ("weights", "k") else 1)
            for name, (shape, dtype, _, is_optional) in node.inputs.items()
            if not is_optional or (has_bias and name == "bias" and not node.is_quantized)
        }
        self._inputs: Iterator[dict[str, np.ndarray]] = itertools.repeat({})
        if node.zeros:
            inputs = [{"x": x} for x in _with_zeros(rng, self.operands["x"], node.zeros)]
            self.operands, self._inputs = self.operands | inputs[0], itertools.cycle(inputs)
        self.weights: Any = self.operands.get("weights")
        if node.blocks:
            floats = _random(rng, node.weight_shape, np.dtype(np.float32), max(depth, 1) ** -0.5)
            self.weights = quantized(floats, node.blocks)
            self.operands["weights"] = self.weights.stored
        self._allocate()
        self._packed: dict[Any, Packed] = {}
        self._expected: dict[str, tuple[np.ndarray, float]] = {}  # each with its largest value

    def _allocate(self) -> None:
        """`operands` keeps the state as it is at first, and calls update a copy."""
        self.written = {name: memory.empty(*spec[:2]) for name, spec in self.node.written.items()}
        self.out = next(iter(self.written.values()))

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
        twin._packed = {}
        twin._allocate()
        return twin

    def prepare(self, impl: Impl) -> Runner:
        """Make an implementation ready. Weights that are not constant are packed in each call, as in use."""
        impl = replace(impl, source=ON_TRIAL)
        if not self.node.constant_weights:
            return Runner(impl, None, takes_bias="bias" in self.operands)
        if impl.weight_format not in self._packed:
            self._packed[impl.weight_format] = impl.pack(self.weights, self.operands.get("bias"))
        return Runner(impl, self._packed[impl.weight_format])

    def time(self, runner: Runner, *, cold: bool) -> float:
        """Seconds for one call. With `cold`, weights come from memory. Any zeros lie elsewhere each time."""
        return self._call(runner, self.operands | next(self._inputs), cold=cold)

    def _call(self, runner: Runner, operands: dict[str, np.ndarray], *, cold: bool) -> float:
        for name in self.written.keys() & self.operands.keys():
            self.written[name][...] = self.operands[name]
        inputs = [(operands | self.written)[name] for name in runner.names]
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
        found = node.reference(**self.operands)
        self.expect(*found if len(self.written) > 1 else [found])

    def expect(self, *outputs: np.ndarray) -> None:
        """One array for each that is `written`."""
        wide = [each.astype(np.float32) if is_half(each.dtype) else each for each in outputs]
        pairs = ((each, max(float(np.abs(each).max(initial=0)), 1.0)) for each in wide)
        self._expected = dict(zip(self.written, pairs, strict=True))

    def check(self, runner: Runner) -> float:
        """Run once, and return the greatest error as a share of the largest expected output."""
        for array in self.written.values():
            array.reshape(-1).view(np.uint8).fill(0xFF)  # NaN, so that an output which is left out shows
        self._call(runner, self.operands, cold=False)
        return max(map(self._error, self.written))

    def _error(self, name: str) -> float:
        expected, largest = self._expected[name]
        got, expected = self.written[name].reshape(-1), expected.reshape(-1)
        if not _is_float(got.dtype):  # float64 would lose the last bits of a difference
            return 0.0 if np.array_equal(got, expected) else max(self._difference(name).max(), 1) / largest
        wide = np.result_type(expected, np.float32)
        parts = (slice(start, start + _PERIOD) for start in range(0, got.size, _PERIOD))
        errors = [np.abs(got[part].astype(wide) - expected[part]).max() for part in parts]
        worst = float(np.max(errors, initial=0))
        return math.inf if math.isnan(worst) else worst / largest

    def fault(self, runner: Runner) -> str | None:
        """Run once, and say how the output is wrong if it is."""
        if self.check(runner) <= self.tolerance:
            return None
        name = max(self.written, key=self._error)
        got, (expected, largest) = self.written[name], self._expected[name]
        difference = np.nan_to_num(self._difference(name), nan=math.inf, posinf=math.inf)
        worst = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
        wrong = np.count_nonzero(difference > self.tolerance * largest)
        return (
            f"{wrong} of {difference.size} outputs are off, by up to {difference[worst]:.3g}. "
            f"{name}{list(worst)} is {got[worst]:.7g}, but should be {expected[worst]:.7g}"
        )

    def _difference(self, name: str) -> np.ndarray:
        expected = self._expected[name][0]
        with np.errstate(all="ignore"):
            return np.abs(self.written[name].astype(np.result_type(expected, np.float64)) - expected)
