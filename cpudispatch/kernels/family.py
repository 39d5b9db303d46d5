"""What a kernel family is: a key of what it supports, further checks, plans, their cost and their steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from ..base.dtypes import sum_dtype
from ..base.symbols import example, is_symbolic, upper
from ..impl_type import ImplDescType, format_impl_name
from ..machine.costs import ZEN, Costs
from ..machine.isa import Isa
from ..problem import Convolution, Node
from ..runtime.program import Step

# Added to an estimate, in seconds, this means "only if nothing else can".
LAST_RESORT = 1e12

# A ref (see `runtime.program`), or a dense array that stands for its address.
Ref = int | np.ndarray

_Node = TypeVar("_Node", bound=Node)

_spelt = cache(format_impl_name)

ALL_TYPES = frozenset({"float32", "float64", "q8"})
FEATURES = frozenset({"strict", "stride", "dilation", "padding", "groups", "residual", "activation"})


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
class Key:
    """What a family supports, or what a node requires."""

    nodes: frozenset[str]  # names of node classes
    # That sums are in; "q8" for two 8-bit operands, and "blocks" for block-quantised weights.
    types: frozenset[str] = frozenset({"float32", "float64"})
    ranks: frozenset[int] = frozenset({1, 2, 3})
    layouts: frozenset[str] = frozenset({"channels first", "channels last"})
    features: frozenset[str] = FEATURES
    isas: frozenset[str] | None = None  # None is every instruction set

    @staticmethod
    def of(node: Node) -> "Key":
        """What `node` requires."""
        uses = {"strict": node.strict, "residual": node.residual, "activation": node.activation is not None}
        ranks: set[int] = set()
        layouts: set[str] = set()
        if isinstance(node, Convolution):
            ranks = {node.rank}
            layouts = {"channels last" if node.channels_last else "channels first"}
            uses["stride"] = max(node.stride) > 1
            uses["dilation"] = max(node.dilation) > 1
            uses["padding"] = any(upper(side) for sides in node.padding for side in sides)
            uses["groups"] = node.groups > 1
        summed = str(sum_dtype(node.dtype, node.weight_dtype))
        return Key(
            nodes=frozenset({type(node).__name__}),
            types=frozenset({"blocks" if node.blocks else "q8" if node.is_quantized else summed}),
            ranks=frozenset(ranks),
            layouts=frozenset(layouts),
            features=frozenset(name for name, is_used in uses.items() if is_used),
        )

    def is_for(self, node: Node) -> bool:
        """Whether it names this kind of node."""
        return type(node).__name__ in self.nodes

    def refusal(self, required: "Key", node: Node, isa: Isa) -> str | None:
        """Why this key does not cover `required`, which is `node`'s; None if it does."""
        if not required.nodes <= self.nodes:
            return f"runs {_either(self.nodes)}, got {_either(required.nodes)}"
        if ("blocks" in self.types) != ("blocks" in required.types):
            return f"{'takes no' if node.blocks else 'needs'} block-quantised weights"
        if not required.types <= self.types:
            wanted = _either(self.types).replace("q8", "8-bit integers")
            return f"computes in {wanted}, got {node.dtype} with {node.weight_dtype} weights"
        if not required.ranks <= self.ranks:
            return f"needs {_either(self.ranks)} spatial axes, got {_either(required.ranks)}"
        if not required.layouts <= self.layouts:
            return f"needs {_either(self.layouts)}"
        if self.isas is not None and isa.name not in self.isas:
            return f"needs {_either(self.isas)}"
        for feature in sorted(required.features - self.features):
            if feature == "strict":
                return "does not add up the plain products, as strict=True demands"
            needed = f"{feature} 1" if feature in ("stride", "dilation", "groups") else f"no {feature}"
            return f"needs {needed}, got {getattr(node, feature)}"
        return None


def _either(choices: frozenset[Any]) -> str:
    return " or ".join(map(str, sorted(choices)))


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


@dataclass(frozen=True)
class Quantization:
    """What an 8-bit node's sums are centred and scaled by. 0 stands for a zero point of 0, or for no scale.

    With `scale` the bias is float32. So are the output and the residual, unless the node's output has 8 bits.
    Such a node needs `scale` and `requantization`.
    """

    input_zero_point: Ref = 0  # one value of the input's type
    weight_zero_point: Ref = 0  # an int32 for each output channel
    scale: Ref = 0  # a float32 for each output channel
    input_scale: Ref = 0  # one float32, a further factor of `scale`
    requantization: Ref = 0  # four float32; see `problem.sums.requantized`
    sum_bias: Ref = 0  # an int32 for each output channel, which is added before the scale
    bounds: Ref = 0  # two float32, between which the scaled sums of an 8-bit output are made whole at once


class Strides(SimpleNamespace):
    """The strides, in bytes, of those of a node's operands that are views, by their names.

    A product's have a dense last axis, and a batch axis of an input may have stride 0. A residual lies like
    `y`. A convolution gets only the views that its family `takes`. Attention takes any for what it reads.
    """

    x: tuple[int, ...] | None = None
    weights: tuple[int, ...] | None = None  # only for a right side that is not constant
    y: tuple[int, ...] | None = None

    def of(self, name: str) -> tuple[int, ...] | None:
        """None for a dense operand."""
        return vars(self).get(name)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(vars(self).items()))


def is_given(ref: Ref) -> bool:
    """Tell whether an operand is there."""
    return isinstance(ref, np.ndarray) or ref != 0


def after(ref: Ref, offset: int) -> Ref:
    """The place `offset` bytes further on. An array for a ref is one of bytes."""
    return ref[offset:] if isinstance(ref, np.ndarray) else ref + offset


class Operands(SimpleNamespace):
    """Where a node's operands are: a `Ref` under each name. One that is written overlaps no other."""

    bias: Ref = 0
    residual: Ref = 0
    workspace: int = 0  # aligned to a cache line
    quantization = Quantization()
    strides = Strides()

    @staticmethod
    def of(node: Node, refs: Mapping[str, Any], workspace: int, strides: Strides) -> "Operands":
        """`refs` has the operands that are given, and beside them any fields of `Quantization`."""
        own = {name: refs.get(name, 0) for name in node.operands}
        quantization = Quantization(**{name: ref for name, ref in refs.items() if name not in own})
        return Operands(**own, workspace=workspace, quantization=quantization, strides=strides)

    def replace(self, **changes: Any) -> "Operands":
        return Operands(**vars(self) | changes)


class Family:
    """One algorithm, for every instruction set. Families may share a name; the best plan stands for it.

    `decline`, `misfit`, `weight_format`, `workspace_bytes`, `takes` and `steps` may get a node whose sizes
    are symbolic, with a plan that was made for its `sample`.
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
        return _spelt(self.impl_type(node, isa))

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

    def misfit(self, node: Any, plan: Any, target: Target) -> str | None:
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


def sample(node: _Node) -> _Node:
    """The node with an example for each of its symbolic sizes. Plans and estimates are made for that."""
    if not is_symbolic((node.input_shape, node.weight_shape, node.output_shape)):
        return node
    return node.with_options(**{name: example(value) for name, value in node.arguments.items()})


def stretched(part: int, extent: int) -> int:
    """A plan's `part` of an extent, and no more than that extent.

    For a symbolic one it grows, so that the largest size has no more parts than the example.
    """
    if not is_symbolic(extent):
        return min(part, extent)
    return -(-upper(extent) // max(1, -(-example(extent) // part)))


def table(words: Sequence[Any]) -> np.ndarray:
    """Integers, or tuples of them, as an argument of a step. They may be symbolic."""
    return np.array(words, object if is_symbolic(words) else np.int64)


def balanced(extent: int, limit: int, unit: int = 1) -> int:
    """The size of the fewest near-equal parts, each whole units and at most `limit`, that cover `extent`."""
    units = max(1, -(-extent // unit))
    parts = -(-units // max(1, limit // unit))
    return -(-units // parts) * unit
