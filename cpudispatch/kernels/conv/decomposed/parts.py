"""Decompositions: a layer as convolutions of stride 1, each with some taps, on views of its arrays."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....base.strides import dense_strides
from ....base.symbols import least, most
from ....compile.drivers import ceil_div
from ....machine.isa import Isa
from ....problem import ConvNode, Convolution
from ....runtime.memory import aligned
from ....runtime.program import Step
from ...candidates import Candidate, ranked, refusal, revived
from ...copying.driver import BoxSide, copy_step
from ...extents import sample
from ...family import Family, Plan, Target, WeightFormat
from ...operands import Operands, Ref, Strides, after, is_given
from .. import layouts

_INHERITED = (
    "dtype",
    "weight_dtype",
    "output_dtype",
    "channels_last",
    "activation",
    "residual",
    "strict",
    "precision",
)

_ENTRY = re.compile(r"([0-9x]+) ([a-z ]+): ((?:[a-z]+=[0-9]{1,9}\b ?)+)")
# What the tuner is offered: so many other plans of each family, unless the parts are too many to plan again.
_OTHERS_PER_FAMILY, _MAX_SEARCHED_PARTS = 4, 64

Taps = tuple[range, ...]  # along each axis, in the order in which a part takes them


class Reach(NamedTuple):
    """One axis of a part. Its output i meets its tap t at `first_input + input_step * (i + t * dilation)`."""

    taps: range
    outputs: int
    first_input: int  # negative in the padding
    input_step: int = 1
    first_output: int = 0
    output_step: int = 1
    dilation: int = 1

    @property
    def before(self) -> int:
        return ceil_div(most(0, -self.first_input), self.input_step)

    @property
    def start(self) -> int:
        """The first input that is not padding."""
        return self.first_input + self.before * self.input_step


class SubLayer(NamedTuple):
    node: ConvNode
    axes: tuple[Reach, ...]
    filters: tuple[Taps, ...]  # its weights are these taps of the layer's, one set after the other

    @staticmethod
    def of(
        layer: Convolution, axes: Sequence[Reach], filters: Sequence[Taps] = (), **options: Any
    ) -> "SubLayer":
        """A part of a layer with channels last. Without taps it has no inputs, and is all epilogue."""
        has_taps = all(axis.taps for axis in axes)
        filters = filters or [tuple(axis.taps for axis in axes)] * has_taps
        sizes, padding = [], []
        for axis, size in zip(axes, layer.input_size, strict=True):
            read = most(axis.outputs, 1) + max(len(axis.taps) - 1, 0) * axis.dilation
            before = least(axis.before, read)
            sizes.append(least(most(ceil_div(size - axis.start, axis.input_step), 0), read - before))
            padding.append((before, most(read - before - sizes[-1], 0)))
        channels, groups = (layer.in_channels, layer.groups) if has_taps else (0, 1)
        inherited = {name: getattr(layer, name) for name in _INHERITED}
        kernel = [max(1, len(axis.taps)) for axis in axes]
        weights = (layer.out_channels * max(1, len(filters)), channels // groups, *kernel)
        dilation = [axis.dilation for axis in axes]
        node = ConvNode(
            (layer.batch, *sizes, channels), weights, 1, padding, dilation, groups, **inherited | options
        )
        return SubLayer(node, tuple(axes), tuple(filters))

    @property
    def taps(self) -> str:
        """Its shape, such as "2x1"."""
        return "x".join(str(len(axis.taps)) for axis in self.axes)

    def views(self, layer: Convolution, operands: Operands) -> Operands:
        """Its operands, as views of the layer's."""
        x = operands.strides.x or dense_strides(layer.input_shape, layer.dtype.itemsize)
        y = operands.strides.y or dense_strides(layer.output_shape, layer.output_dtype.itemsize)
        source, x = _sliced(x, [(axis.start, axis.input_step) for axis in self.axes])
        place, y = _sliced(y, [(axis.first_output, axis.output_step) for axis in self.axes])
        residual = after(operands.residual, place) if is_given(operands.residual) else 0
        x_start, y_start = after(operands.x, source), after(operands.y, place)
        return operands.replace(x=x_start, y=y_start, residual=residual, strides=Strides(x=x, y=y))


def _sliced(strides: tuple[int, ...], slices: list[tuple[int, int]]) -> tuple[int, tuple[int, ...]]:
    """The offset and the strides of a view with these (start, step) on its spatial axes."""
    pairs = list(zip(slices, strides[1:-1], strict=True))
    stepped = [step * stride for (_, step), stride in pairs]
    return sum(start * stride for (start, _), stride in pairs), (strides[0], *stepped, strides[-1])


@dataclass(frozen=True)
class PartWeights:
    """A `WeightFormat`: each part's taps as its convolution wants them, then room to gather one part's."""

    isa: Isa
    shape: tuple[int, ...]
    dtype: np.dtype
    groups: int
    is_transposed: bool
    parts: tuple[tuple[tuple[Taps, ...], WeightFormat], ...]

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(aligned(inner.nbytes) for _, inner in self.parts)]

    @property
    def nbytes(self) -> int:
        taps = max(sum(math.prod(map(len, taps)) for taps in filters) for filters, _ in self.parts)
        return self.offsets[-1] + math.prod(self.shape[:2]) * taps * self.dtype.itemsize

    def _by_group(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """From the order of the given weights to (group, output, input, *taps), or back."""
        return (numbers[0], numbers[2], numbers[1], *numbers[3:]) if self.is_transposed else tuple(numbers)

    @property
    def _grouped_shape(self) -> tuple[int, ...]:
        return self.groups, self.shape[0] // self.groups, *self.shape[1:]

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        size, channels = self.dtype.itemsize, self._by_group(self._grouped_shape)[:3]
        strides = self._by_group(dense_strides(self._grouped_shape, size))
        *offsets, spare = self.offsets
        steps = []
        for (filters, inner), offset in zip(self.parts, offsets, strict=True):
            for index, taps in enumerate(filters):
                kernel = [len(along) for along in taps]
                start = sum(along.start * stride for along, stride in zip(taps, strides[3:], strict=True))
                of = [along.step * stride for along, stride in zip(taps, strides[3:], strict=True)]
                by_set, *to = dense_strides((len(filters), *channels, *kernel), size)
                given = BoxSide(after(source, start), (*of, *strides[:3]))
                gathered = BoxSide(after(target, spare + index * by_set), (*to[3:], *to[:3]))
                steps.append(copy_step(self.isa, size, (*kernel, *channels), given, gathered))
            steps += inner.steps(after(target, spare), after(target, offset)) if inner.nbytes else []
        return steps

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        weights = np.empty(self._grouped_shape, self.dtype)
        by_group = weights.transpose(self._by_group(range(weights.ndim)))
        for (filters, inner), offset in zip(self.parts, self.offsets, strict=False):
            sets = np.split(inner.unpack(packed[offset:]), len(filters)) if filters else []
            for taps, values in zip(filters, sets, strict=True):
                where: Any = (..., *np.ix_(*taps))
                by_group[where] = values.reshape(*by_group.shape[:3], *map(len, taps))
        return weights.reshape(self.shape)


@dataclass(frozen=True)
class PartsPlan(Plan):
    """Each part runs as its ranking says, unless the tuner found better for the parts of some shape."""

    # Such as "2x1 direct: images=1 depth=1 …; 2x2 winograd: …", with the taps of a part and its plan.
    parts: str = field(default="", kw_only=True)

    ALLOWED: ClassVar = {"parts": ("",)}

    def fault(self) -> str | None:
        """The parts' own plans are checked against their families, in `validate_plan`."""
        if type(self.parts) is not str or not all(map(_ENTRY.fullmatch, _entries(self.parts))):
            return f"parts cannot be {self.parts!r}"
        return Plan.fault(replace(self, parts=""))


def _entries(parts: str) -> list[str]:
    return parts.split("; ") if parts else []


@lru_cache(maxsize=256)
def _choice(
    families: tuple[Family, ...], node: ConvNode, target: Target, tuned: tuple[str, str] | None
) -> Candidate | None:
    """The first of a part's ranking, or else the family and the plan that an entry names, if they fit."""
    if tuned is None:
        return next(iter(ranked(families, node, target)), None)
    plan = {name: int(value) for name, value in (word.split("=") for word in tuned[1].split())}
    named = (each for each in families if each.name == tuned[0] and not refusal(each, node, target))
    found = next((revived(family, node, target, plan) for family in named), None)
    return found if isinstance(found, Candidate) else None


class Chosen(NamedTuple):
    """A part, and how it is run."""

    part: SubLayer
    seconds: float
    family: Family
    plan: Any


class Decomposition(Family):
    """Runs parts on other families. A layer with channels first changes its layout once."""

    plan_type: type[Plan] = PartsPlan

    def parts(self, node: Any) -> list[SubLayer]:
        """Of a node with channels last."""
        raise NotImplementedError

    def families(self, part: SubLayer, plan: Any) -> tuple[Family, ...]:
        raise NotImplementedError

    def own_bytes(self, node: Any) -> int:
        """Of the workspace, for `run`."""
        return 0

    def own_cycles(self, node: Any, target: Target) -> float:
        """What `run` takes beside its parts."""
        return 0

    def run(
        self, node: Any, parts: list[tuple[Chosen, Ref]], target: Target, operands: Operands
    ) -> list[Step]:
        """The steps of a node with channels last, from its parts and their weights."""
        raise NotImplementedError

    @lru_cache(maxsize=32)  # noqa: B019 - families live as long as the process
    def _chosen(self, node: Convolution, plan: Any, target: Target) -> list[Chosen]:
        """Empty if a part has no family, or does not fit the plan."""
        entries = [_ENTRY.findall(entry)[0] for entry in _entries(getattr(plan, "parts", ""))]
        chosen, tuned = [], {taps: (name, text) for taps, name, text in entries}
        for part in self.parts(layouts.channels_last(node)):
            if not (
                found := _choice(self.families(part, plan), sample(part.node), target, tuned.get(part.taps))
            ):
                return []
            chosen.append(Chosen(part, found.estimate, found.family, found.plan))
        return chosen

    def plans(self, node: Any, target: Target) -> Sequence[Any]:
        return [PartsPlan()]

    def variants(self, node: Convolution, target: Target) -> list[Any]:
        """Beside the usual plans: the parts of one shape run otherwise, and then those of all shapes."""
        found = list(usual := self.plans(node, target))
        for plan in (plan for plan in usual if isinstance(plan, PartsPlan)):
            if len(parts := self._chosen(node, plan, target)) > _MAX_SEARCHED_PARTS:
                continue
            shapes = {chosen.part.taps: chosen for chosen in parts}
            others = [self._others(chosen, plan, target) for chosen in shapes.values()]
            texts = [*itertools.chain(*others), *map("; ".join, zip(*filter(None, others), strict=False))]
            found += [replace(plan, parts=text) for text in dict.fromkeys(texts)]
        return [plan for plan in found if not self.validate_plan(node, plan, target)]

    def _others(self, chosen: Chosen, plan: PartsPlan, target: Target) -> list[str]:
        """The next best plans of each family that can run a part, as entries of a `PartsPlan`."""
        part, by_family = chosen.part, defaultdict(list)
        for each in ranked(self.families(part, plan), sample(part.node), target, is_thorough=True):
            if (each.family, each.plan) != (chosen.family, chosen.plan):
                by_family[each.family].append(f"{part.taps} {each.family.name}: {each.plan}")
        return [entry for entries in by_family.values() for entry in entries[:_OTHERS_PER_FAMILY]]

    def arithmetic(self, node: Convolution, plan: Any, target: Target) -> str:
        """The coarsest among the parts."""
        found = [
            family.arithmetic(part.node, inner, target)
            for part, _, family, inner in self._chosen(node, plan, target)
        ]
        return "int16" if "int16" in found else found[0]

    def validate_plan(self, node: Convolution, plan: Any, target: Target) -> str | None:
        return None if self._chosen(node, plan, target) else "needs parts that the families under it can run"

    def estimate(self, node: Convolution, plan: Any, target: Target) -> float:
        cycles = layouts.cycles(node, target) + self.own_cycles(node, target)
        if not node.constant_weights:
            cycles += 2 * self.weight_format(node, plan, target).nbytes / target.costs.packed
        parts = sum(chosen.seconds for chosen in self._chosen(node, plan, target))
        return parts + target.costs.seconds(cycles) / target.threads

    def remarks(self, node: Convolution, plan: Any, target: Target) -> list[str]:
        parts = Counter(
            f"{part.taps} {family.name}: {inner}, {1e3 * seconds:.3f} ms"
            for part, seconds, family, inner in self._chosen(node, plan, target)
        )
        return [
            f"{self.name}: the layer runs as {parts.total()} convolution(s) of stride 1",
            *(f"{count} of {text}" for text, count in parts.items()),
        ]

    def weight_format(self, node: Convolution, plan: Any, target: Target) -> PartWeights:
        parts: Any = tuple(
            (part.filters, family.weight_format(part.node, inner, target))
            for part, _, family, inner in self._chosen(node, plan, target)
        )
        return PartWeights(
            target.isa, node.weight_shape, node.weight_dtype, node.groups, node.is_transposed, parts
        )

    def workspace_bytes(self, node: Convolution, plan: Any, target: Target) -> int:
        return layouts.workspace_bytes(node) + self.own_bytes(layouts.channels_last(node))

    def takes(self, node: Convolution, strides: Strides) -> bool:
        return True

    def steps(self, node: Convolution, plan: Any, target: Target, operands: Operands) -> list[Step]:
        weights = [after(operands.weights, at) for at in self.weight_format(node, plan, target).offsets]
        parts = list(zip(self._chosen(node, plan, target), weights, strict=False))
        first, inner, last = layouts.around(node, target.isa, operands)
        return [*first, *self.run(layouts.channels_last(node), parts, target, inner), *last]
