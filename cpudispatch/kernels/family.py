"""What a kernel family is: a key of what it supports, further checks, plans, their cost and their steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np

from ..base.dtypes import sum_dtype
from ..impl_type import ImplDescType, format_impl_name
from ..machine.costs import ZEN, Costs
from ..machine.isa import Isa
from ..runtime.program import Step
from .key import Key
from .operands import Operands, Ref, Strides

# Added to an estimate, in seconds, this means "only if nothing else can".
LAST_RESORT = 1e12


_name_of = cache(format_impl_name)


@dataclass(frozen=True)
class Target:
    """The machine that a plan is made for."""

    isa: Isa
    threads: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    costs: Costs = ZEN


@dataclass(frozen=True)
class Plan:
    """A family's choices for one node. A subclass has only integer and string fields, so it is plain JSON."""

    # For each field, every value that the family could ever use. Plans from files are checked against it.
    ALLOWED: ClassVar[dict[str, range | tuple[Any, ...]]] = {}

    def fault(self) -> str | None:
        """Which field is out of bounds, if any."""
        for field in fields(self):
            value, allowed = getattr(self, field.name), self.ALLOWED[field.name]
            if type(value) is not type(allowed[0]) or value not in allowed:
                return f"{field.name} cannot be {value!r}"
        return None

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items() if value != "") or "-"


class WeightFormat(Protocol):
    """How packed weights lie in memory. Hashable, and independent of the image's size, so plans share it."""

    @property
    def nbytes(self) -> int: ...

    def steps(self, source: Ref, target: Ref) -> list[Step]:
        """Pack dense weights of the node's shape and type."""

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """The exact weights, from the packed bytes."""


class Family:
    """One algorithm, for every instruction set. Families may share a name; the best plan stands for it.

    `decline`, `validate_plan`, `weight_format`, `workspace_bytes`, `takes` and `steps` may get a node whose
    sizes are symbolic, with a plan that was made for its `sample`.
    """

    name: str  # stored in tuning files, so it never changes
    flags: ImplDescType  # without the instruction set's
    key: Key
    plan_type: type[Plan] = Plan
    # A user's kernel is checked against the reference before it gives an answer.
    is_trusted: bool = True
    is_stored: bool = True  # whether a later process can load its code
    # Whether its weight formats can `unpack`. Otherwise a primitive keeps a copy to pickle.
    gives_weights_back: ClassVar[bool] = True
    # A family that is not native runs in Python through `compute`, and has no instruction set in its name.
    is_native: ClassVar[bool] = True

    @property
    def is_tuned(self) -> bool:
        """Whether the tuner searches its plans. The others are last resorts, with no estimate to go by."""
        return self.is_native or self.plan_type is not Plan

    def impl_type(self, node: Any, isa: Isa) -> ImplDescType:
        """The flags that name this family's code for `isa`."""
        return self.flags | isa.flag if self.is_native else self.flags

    def impl_name(self, node: Any, isa: Isa) -> str:
        """What users call this family's code for `isa`."""
        return _name_of(self.impl_type(node, isa))

    def is_default(self, node: Any, target: Target) -> bool:
        """Whether its estimate may put it first. Otherwise it must be asked for, or win in tuning."""
        return True

    def arithmetic(self, node: Any, plan: Any, target: Target) -> str:
        """The type that the products are computed in."""
        return "int8" if node.is_quantized else str(sum_dtype(node.dtype, node.weight_dtype))

    def decline(self, node: Any, target: Target) -> str | None:
        """Why a node that the key admits cannot run here, in words that a user can act on."""
        return None

    def plans(self, node: Any, target: Target) -> Sequence[Any]:
        """The few plans that could be the best. Every selection estimates them all."""
        return [Plan()]

    def variants(self, node: Any, target: Target) -> Sequence[Any]:
        """All plans that are worth timing."""
        return self.plans(node, target)

    def repeats_another(self, node: Any) -> bool:
        """Whether a more specific family does the same for this node, so that timing both compares noise."""
        return False

    def validate_plan(self, node: Any, plan: Any, target: Target) -> str | None:
        """Why a plan from a file, whose fields are within their bounds, cannot run this node."""
        return None

    def estimate(self, node: Any, plan: Any, target: Target) -> float:
        """Seconds for a call on all threads, with the packing of weights that are not constant."""
        raise NotImplementedError

    def remarks(self, node: Any, plan: Any, target: Target) -> list[str]:
        """What `explain` should add when this plan is chosen."""
        return []

    def weight_format(self, node: Any, plan: Any, target: Target) -> WeightFormat | None:
        """How `steps` wants its weights. None means dense, as the node describes them."""
        return None

    def workspace_bytes(self, node: Any, plan: Any, target: Target) -> int:
        """Memory that the steps share during a call."""
        return 0

    def takes(self, node: Any, strides: Strides) -> bool:
        """Whether `steps` can run a convolution, channels last, on views with these positive strides."""
        return False

    def steps(self, node: Any, plan: Any, target: Target, operands: Operands) -> list[Step]:
        """The native work, for a node whose output is not empty."""
        raise NotImplementedError

    def bind(self, node: Any, plan: Any, weights: np.ndarray | None) -> Callable[..., None]:
        """`compute` as `run(node, *results, *inputs)`, which writes results and state, for any input size.

        `weights` are given if they are constant, so that a family can keep what it derives from them.
        """
        written = node.written
        names = [*(name for name in written if written[name].access == "write"), *node.inputs]
        places, results = [names.index(name) for name in written], len(names) - len(node.inputs)

        def run(node: Any, *arrays: Any, **quantization: Any) -> None:
            found = self.compute(node, *arrays[results:], **quantization)
            for place, values in zip(places, found if len(places) > 1 else [found], strict=True):
                arrays[place][...] = values.reshape(arrays[place].shape)

        return run

    def compute(self, node: Any, *inputs: Any, **quantization: Any) -> Any:
        """The work of a family that is not native, with the arguments and the result of `Node.reference`."""
        raise NotImplementedError
