"""The gradient of a layer's input is a forward layer, so every forward family runs it.

That of a convolution is a transposed one, and the other way round. With stride 1, a transposed convolution
is in turn an ordinary one with *mirrored* weights: inputs and outputs swapped, and the taps reversed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ....compile.compiler import Generator
from ....compile.drivers import Record, call, ceil_div, fields, task
from ....compile.vector import Builder
from ....machine.costs import ZEN
from ....machine.isa import Isa
from ....problem import ConvBackwardDataNode, ConvNode, ConvTransposeNode, Node
from ....runtime.memory import aligned
from ....runtime.program import Step, resolve
from ...copying.driver import BoxSide, copy_step
from ...family import Family, Target, WeightFormat
from ...key import Key
from ...operands import Operands, Ref, Strides, after

_SQUARE = 32  # filters along each side of an item, whose lines stay in cache until they are used up


class _Restated(Family):
    """Runs a node as another problem, on `inner`. It has the name, the flags and the plans of that."""

    def __init__(self, inner: Family) -> None:
        self.inner, self.name, self.flags, self.plan_type = inner, inner.name, inner.flags, inner.plan_type

    def restate(self, node: Any) -> Any:
        raise NotImplementedError

    def is_default(self, node: Any, target: Target) -> bool:
        return self.inner.is_default(self.restate(node), target)

    def arithmetic(self, node: Any, plan: Any, target: Target) -> str:
        return self.inner.arithmetic(self.restate(node), plan, target)

    def decline(self, node: Any, target: Target) -> str | None:
        return self.inner.decline(self.restate(node), target)

    def plans(self, node: Any, target: Target) -> Sequence[Any]:
        return self.inner.plans(self.restate(node), target)

    def variants(self, node: Any, target: Target) -> Sequence[Any]:
        return self.inner.variants(self.restate(node), target)

    def repeats_another(self, node: Any) -> bool:
        return self.inner.repeats_another(self.restate(node))

    def validate_plan(self, node: Any, plan: Any, target: Target) -> str | None:
        return self.inner.validate_plan(self.restate(node), plan, target)

    def estimate(self, node: Any, plan: Any, target: Target) -> float:
        return self.inner.estimate(self.restate(node), plan, target)

    def remarks(self, node: Any, plan: Any, target: Target) -> list[str]:
        layer = self.restate(node)
        return [f"it runs as {layer.label}", *self.inner.remarks(layer, plan, target)]

    def weight_format(self, node: Any, plan: Any, target: Target) -> WeightFormat | None:
        return self.inner.weight_format(self.restate(node), plan, target)

    def workspace_bytes(self, node: Any, plan: Any, target: Target) -> int:
        return self.inner.workspace_bytes(self.restate(node), plan, target)

    def steps(self, node: Any, plan: Any, target: Target, operands: Operands) -> list[Step]:
        return self.inner.steps(self.restate(node), plan, target, operands)


@dataclass(frozen=True, kw_only=True)
class _AdjointKey(Key):
    """Supports the gradients whose adjoint `inner` supports."""

    inner: Key

    def is_for(self, node: Node) -> bool:
        return isinstance(node, ConvBackwardDataNode) and bool(
            node.adjoint and self.inner.is_for(node.adjoint)
        )

    def refusal(self, required: Key, node: Any, isa: Isa) -> str | None:
        return self.inner.refusal(Key.of(node.adjoint), node.adjoint, isa)


class BackwardData(_Restated):
    def __init__(self, inner: Family) -> None:
        super().__init__(inner)
        self.key = _AdjointKey(
            frozenset({"ConvBackwardDataNode"}), inner.key.types, isas=inner.key.isas, inner=inner.key
        )

    def restate(self, node: ConvBackwardDataNode) -> Any:
        return node.adjoint

    def steps(self, node: Any, plan: Any, target: Target, operands: Operands) -> list[Step]:
        return super().steps(node, plan, target, operands.replace(x=operands.dy, y=operands.dx))


def for_backward_data(families: Sequence[Family]) -> list[Family]:
    """From those of our generated families that run a convolution in floats."""
    layers, floats = {"ConvNode", "ConvTransposeNode"}, {"float32", "float64"}
    generated = (each for each in families if each.is_native and not each.flags & each.flags.numba)
    return [BackwardData(each) for each in generated if each.key.nodes & layers and each.key.types & floats]


@Generator
def _mirror_filters(k: Builder, taps: int) -> None:
    """Transpose a matrix of filters, and reverse each."""
    source, target, rows, columns, from_row, to_row = k.arguments(2, 4)
    with k.loop(rows) as row, k.loop(columns) as column:
        start = source + (row * from_row + column * (taps * k.itemsize))
        end = target + (column * to_row + row * (taps * k.itemsize))
        for first, count in zip(range(0, taps, k.lanes), k.counts(taps), strict=True):
            x = k.load(start + first * k.itemsize, count)
            k.write(k.shuffle(x, x, range(count)[::-1]), end + (taps - first - count) * k.itemsize)


@task(fields("kernel source target rows columns filter_bytes"))
def _mirror(args: Record, frame: int, item: int, scratch: int) -> None:
    """A square of one group's filters."""
    item, column = divmod(item, ceil_div(args.columns, _SQUARE))
    group, row = divmod(item, ceil_div(args.rows, _SQUARE))
    row, column, size = row * _SQUARE, column * _SQUARE, args.filter_bytes
    source = resolve(frame, args.source) + ((group * args.rows + row) * args.columns + column) * size
    target = resolve(frame, args.target) + ((group * args.columns + column) * args.rows + row) * size
    rows, columns = min(_SQUARE, args.rows - row), min(_SQUARE, args.columns - column)
    call(args.kernel, source, target, rows, columns, args.columns * size, args.rows * size)


@dataclass(frozen=True)
class MirroredWeights:
    """A `WeightFormat`: the mirrored weights in the format `inner`, then room for them before packing."""

    isa: Isa
    shape: tuple[int, ...]
    dtype: np.dtype
    groups: int
    inner: WeightFormat

    @property
    def nbytes(self) -> int:
        return aligned(self.inner.nbytes) + math.prod(self.shape) * self.dtype.itemsize

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        spare, size = after(target, aligned(self.inner.nbytes)), self.dtype.itemsize
        rows, columns, taps = self.shape[0] // self.groups, self.shape[1], math.prod(self.shape[2:])
        if taps == 1:
            given = BoxSide(source, (rows * columns * size, size, columns * size))
            mirrored = BoxSide(spare, (rows * columns * size, rows * size, size))
            step = copy_step(self.isa, size, (self.groups, columns, rows), given, mirrored)
        else:
            args = {"kernel": _mirror_filters(self.isa, self.dtype, taps), "source": source, "target": spare}
            args |= {"rows": rows, "columns": columns, "filter_bytes": taps * size}
            items = self.groups * ceil_div(rows, _SQUARE) * ceil_div(columns, _SQUARE)
            step = Step(_mirror, args, items, ZEN.seconds(math.prod(self.shape) * size / ZEN.packed))
        return [step, *self.inner.steps(spare, target)]

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        mirrored = self.inner.unpack(packed).reshape(
            self.groups, self.shape[1], self.shape[0] // self.groups, -1
        )
        return np.ascontiguousarray(mirrored.swapaxes(1, 2)[..., ::-1]).reshape(self.shape)


@lru_cache(maxsize=64)
def _mirrored(node: ConvTransposeNode) -> ConvNode | str:
    """The ordinary convolution, or why there is none."""
    if max(node.stride) > 1:
        return f"needs stride 1, got {node.stride}"
    if node.weight_dtype not in (np.float32, np.float64) or not 0 < math.prod(node.kernel_size) <= 256:
        return "needs weights in float32 or float64, with at most 256 taps"
    arguments, (inputs, outputs, *kernel) = node.arguments, node.weight_shape
    reaches = [(taps - 1) * gap for taps, gap in zip(kernel, node.dilation, strict=True)]
    axes = zip(reaches, node.padding, arguments.pop("output_padding"), strict=True)
    padding = [(reach - before, reach - after + extra) for reach, (before, after), extra in axes]
    if min(map(min, padding)) < 0 or not inputs * outputs:
        return f"needs channels, and less padding than the kernel spans, got {node.padding}"
    shape = (outputs * node.groups, inputs // node.groups, *kernel)
    arguments.update(weight_shape=shape, padding=padding, zeros=0)
    return ConvNode(**arguments)


class Mirrored(_Restated):
    """A transposed convolution of stride 1."""

    def __init__(self, inner: Family) -> None:
        super().__init__(inner)
        self.key = replace(inner.key, nodes=frozenset({"ConvTransposeNode"}), types=inner.key.types - {"q8"})

    def restate(self, node: ConvTransposeNode) -> Any:
        return _mirrored(node)

    def decline(self, node: ConvTransposeNode, target: Target) -> str | None:
        return layer if isinstance(layer := _mirrored(node), str) else super().decline(node, target)

    def estimate(self, node: ConvTransposeNode, plan: Any, target: Target) -> float:
        nbytes = 0 if node.constant_weights else math.prod(node.weight_shape) * node.weight_dtype.itemsize
        mirroring = target.costs.seconds(nbytes / target.costs.packed) / target.threads
        return super().estimate(node, plan, target) + mirroring

    def weight_format(self, node: ConvTransposeNode, plan: Any, target: Target) -> MirroredWeights:
        inner: Any = super().weight_format(node, plan, target)
        return MirroredWeights(target.isa, node.weight_shape, node.weight_dtype, node.groups, inner)

    def takes(self, node: ConvTransposeNode, strides: Strides) -> bool:
        return self.inner.takes(self.restate(node), strides)
