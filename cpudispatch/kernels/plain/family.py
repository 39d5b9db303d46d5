"""What the families of all kernels on the plain form share: their names, plans, estimates and code."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ...base.dtypes import sum_dtype
from ...base.symbols import is_symbolic, upper
from ...compile.numba_code import NumbaFunction
from ...errors import ArgumentError
from ...machine.isa import Isa
from ..extents import balanced, sample
from ..family import LAST_RESORT, Family, Plan, Target
from ..key import STAGED_FEATURES, Key
from .definition import Definition
from .weights import KernelWeights, Packing, Shape

# What a kernel without an estimate is taken to reach. It decides only how its work is shared out.
_GUESSED_FLOPS = 2e9
_ITEMS_PER_THREAD = 4
MAX_EXTENT = (1 << 31) - 1


@dataclass(frozen=True)
class PlainPlan(Plan):
    """A kernel's own plans have its variants' constants as further fields."""

    block: int  # rows or pixels of `y` in one call, at most
    columns: int  # of `y` in one call, if the kernel packs its weights; otherwise it gets them all

    ALLOWED: ClassVar = dict.fromkeys(("block", "columns"), range(1, MAX_EXTENT + 1))


def work_dtype(node: Any) -> np.dtype:
    return sum_dtype(node.dtype, node.weight_dtype)


class PlainFamily(Family):
    nodes: ClassVar[frozenset[str]]
    gives_weights_back = False

    def __init__(self, definition: Definition) -> None:
        self.definition, self.flags = definition, definition.flags
        self.name = f"{'numba' if definition.named_by_flags else 'kernel'} {definition.name}"
        self.is_trusted = self.is_stored = definition.is_ours
        self.code = NumbaFunction(definition.function)
        self.pack_code = NumbaFunction(definition.pack) if definition.pack else None
        lacks = {"stride", "dilation", "groups"} - {
            *definition.parameters,
            *["groups"] * definition.each_group,
        }
        if self.flags & self.flags.winograd or self.flags & self.flags.fft:
            lacks.add("strict")
        ranks = frozenset(range(1, (definition.rank or 3) + 1))
        self.key = Key(
            self.nodes, definition.dtypes, ranks, features=STAGED_FEATURES - lacks, isas=definition.isas
        )

    @cached_property
    def plan_type(self) -> Any:  # type: ignore[override]
        variants, names = self.definition.variants, self.definition.constants
        allowed = PlainPlan.ALLOWED | {name: tuple(each[name] for each in variants) for name in names}
        fields = [(name, int) for name in names]
        return make_dataclass("Plan", fields, bases=(PlainPlan,), namespace={"ALLOWED": allowed}, frozen=True)

    # What a kind of node brings

    def as_seen(self, node: Any) -> Any:
        """The node that the kernel's callbacks get."""
        return node

    def sizes(self, node: Any) -> tuple[int, int, int]:
        """How many independent problems there are, and the rows and the columns of each one's `y`."""
        raise NotImplementedError

    def row_elements(self, node: Any) -> int:
        """The inputs that one more row of `y` brings into a block."""
        raise NotImplementedError

    def depth(self, node: Any) -> tuple[int, ...]:
        """The axes of the plain weights before their columns."""
        raise NotImplementedError

    # The callbacks

    def ask(self, callback: str, node: Any, isa: Isa, **facts: Any) -> Any:
        dtype = work_dtype(node)
        lanes = isa.lanes(np.empty(0, dtype).real.dtype)
        facts |= {"dtype": dtype, "lanes": lanes, "registers": isa.registers}
        return self.definition.ask(callback, self.as_seen(node), facts)

    def array(self, callback: str, node: Any, isa: Isa, **facts: Any) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the type of the array that `packed` or `scratch` describes."""
        answer = self.ask(callback, node, isa, **facts)
        try:
            shape, dtype = (
                tuple(n if is_symbolic(n) else operator.index(n) for n in answer[0]),
                np.dtype(answer[1]),
            )
        except (TypeError, ValueError, IndexError):
            shape, dtype = (), np.dtype(object)
        if not shape or min(map(upper, shape)) < 0 or dtype.kind not in "fciu":
            raise ArgumentError(
                f"{callback} of kernel {self.definition.name!r} must give (shape, dtype), got {answer!r}"
            )
        return shape, dtype

    def constants(self, plan: Any) -> dict[str, int]:
        return {name: getattr(plan, name) for name in self.definition.constants}

    def impl_name(self, node: Any, isa: Isa) -> str:
        return super().impl_name(node, isa) if self.definition.named_by_flags else self.definition.name

    def is_default(self, node: Any, target: Target) -> bool:
        callbacks = self.definition.callbacks
        return (
            bool(self.ask("default", node, target.isa)) if "default" in callbacks else "estimate" in callbacks
        )

    def decline(self, node: Any, target: Target) -> str | None:
        reason = self.ask("when", node, target.isa) if "when" in self.definition.callbacks else None
        if reason is not None and not (isinstance(reason, str) and reason):
            raise ArgumentError(
                f"when of kernel {self.definition.name!r} must give None to accept a node, or the reason "
                f"for declining it as a str; got {reason!r}"
            )
        return reason

    def _own_seconds(self, node: Any, constants: dict[str, int], target: Target) -> float:
        if "estimate" not in self.definition.callbacks:
            return float(node.flops / _GUESSED_FLOPS)
        seconds = self.ask("estimate", node, target.isa, **constants)
        if not isinstance(seconds, int | float | np.number) or not seconds >= 0:
            raise ArgumentError(
                f"estimate of kernel {self.definition.name!r} must give seconds, got {seconds!r}"
            )
        return float(seconds)

    def seconds(self, node: Any, plan: Any, target: Target) -> float:
        """On one thread, for a step. An estimate that is meant to win must not rule the other threads out."""
        node = sample(node)
        return min(
            max(self._own_seconds(node, self.constants(plan), target), node.flops / 1e12),
            1 + node.flops / 1e7,
        )

    def estimate(self, node: Any, plan: Any, target: Target) -> float:
        problems, rows, columns = self.sizes(node)
        items = problems * -(-rows // plan.block) * (-(-columns // plan.columns) if self.pack_code else 1)
        seconds = self._own_seconds(node, self.constants(plan), target) / max(1, min(items, target.threads))
        return seconds + (0 if "estimate" in self.definition.callbacks else LAST_RESORT)

    # Weights

    def _packed(
        self, node: Any, columns: int, constants: dict[str, int], target: Target
    ) -> tuple[Shape, np.dtype]:
        shape = *self.depth(node), columns
        return self.array("packed", node, target.isa, w=shape, **constants)

    def _packed_bytes(self, node: Any, columns: int, constants: dict[str, int], target: Target) -> int:
        shape, dtype = self._packed(node, columns, constants, target)
        return math.prod(shape) * dtype.itemsize

    def weights(
        self, node: Any, plan: Any, target: Target, groups: int, outputs: int, strides: Any, taps: int
    ) -> KernelWeights:
        """The arguments after `target` are `KernelWeights`'."""
        columns, packing = outputs, None
        if self.pack_code:
            constants = self.constants(plan)
            columns = max(1, min(plan.columns, upper(outputs)))
            (shape, dtype), (last, _) = (
                self._packed(node, count, constants, target)
                for count in (columns, (outputs - 1) % columns + 1)
            )
            given = tuple(constants[name] for name in self.definition.pack_parameters)
            packing = Packing(self.pack_code, given, dtype, (shape, last))
        types = node.weight_dtype, work_dtype(node)
        return KernelWeights(
            target.isa, *types, self.depth(node), groups, outputs, columns, strides, taps, packing
        )

    # Plans

    def plans(self, node: Any, target: Target) -> Sequence[Any]:
        return [self._plan(node, constants, target, 1) for constants in self.definition.variants]

    def variants(self, node: Any, target: Target) -> Sequence[Any]:
        scales, variants = (1, 0.25, 4), self.definition.variants
        return list(
            dict.fromkeys(self._plan(node, each, target, scale) for scale in scales for each in variants)
        )

    def validate_plan(self, node: Any, plan: Any, target: Target) -> str | None:
        constants = self.constants(plan)
        return None if constants in self.definition.variants else f"the kernel has no variant {constants}"

    def _plan(self, node: Any, constants: dict[str, int], target: Target, scale: float) -> Any:
        """A block of rows and a chunk of packed columns each take a part of L2."""
        problems, rows, columns = (max(1, size) for size in self.sizes(node))
        size, budget = work_dtype(node).itemsize, int(target.l2_bytes * 0.4 * scale)
        wanted = -(-_ITEMS_PER_THREAD * target.threads // problems) if target.threads > 1 else 1
        chunk = columns
        if self.pack_code:
            panel = self._panel_columns(node, constants, target, columns)
            weights = self._packed_bytes(node, columns, constants, target)
            chunks = min(-(-weights // max(1, budget)), columns // self.definition.min_columns)
            # Threads share out what is larger, the rows or the weights, and each reads all of the other.
            if weights > rows * self.row_elements(node) * size or rows < wanted * self.definition.unit:
                chunks = -(-max(chunks, wanted) // target.threads) * target.threads
            chunk = balanced(columns, -(-columns // (max(1, chunks) * panel)) * panel, panel)
            # A chunk that outgrows L2 is read anew for each block, so there should be few of those.
            budget *= 4 if weights * chunk > target.l2_bytes * columns else 1
        most = max(48, budget // max(1, (self.row_elements(node) + chunk) * size))
        blocks = max(-(-rows // most), -(-wanted // -(-columns // chunk)))
        blocks += -blocks % target.threads if blocks > 1 else 0
        block = -(-rows // (blocks * self.definition.unit)) * self.definition.unit
        return self.plan_type(min(block, MAX_EXTENT), min(chunk, MAX_EXTENT), **constants)

    def _panel_columns(self, node: Any, constants: dict[str, int], target: Target, columns: int) -> int:
        """How many columns pack into as little memory as one. Chunks of whole such panels waste nothing."""
        least = self._packed_bytes(node, 1, constants, target)
        low, high = 1, min(columns, 1024)
        while low < high:
            middle = math.ceil((low + high) / 2)
            fits = self._packed_bytes(node, middle, constants, target) <= least
            low, high = (middle, high) if fits else (low, middle - 1)
        return low
