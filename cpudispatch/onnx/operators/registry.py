"""The table of native operators, and the view of a node that their functions get."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ...base.dtypes import dtype_name
from ...base.symbols import Undecided, is_late, is_symbolic
from ...graph.builder import GraphBuilder
from ...graph.shape_arithmetic import elements
from ...graph.tensors import Tensor
from ..source import SourceNode

FLOAT32 = np.dtype(np.float32)
FLOATS = ("float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS + INTEGERS
STORABLE = (*NUMBERS, "bool", "float16", "bfloat16")


class Declined(Exception):
    """The node may be valid, but this form of it has no native code."""


@dataclass(frozen=True)
class Call:
    """A node with its inputs as tensors.

    It notes which attributes and inputs a translation asks for, and `translate` refuses a node that has any
    other. So nothing is ignored by oversight: only by `dismiss`.
    """

    node: SourceNode
    _inputs: Sequence[Tensor | None]
    _asked: set[str | int] = field(default_factory=set)
    # For a call that `like` made: the one that it stands for, and the attributes that are still that one's.
    _parent: Call | None = None
    _inherited: frozenset[str] = frozenset()

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def x(self) -> Tensor:
        return self[0]

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ValueError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        self._asked.add(position)
        return self._inputs[position] if position < len(self._inputs) else None

    def __len__(self) -> int:
        return len(self._inputs)

    def optionals(self, start: int = 0, stop: int | None = None) -> list[Tensor | None]:
        return list(map(self.optional, range(len(self))[start:stop]))

    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self))]

    def attribute(self, name: str, default: Any = None) -> Any:
        self._asked.add(name)
        if self._parent is not None and name in self._inherited:
            self._parent.attribute(name)
        return self.node.attributes.get(name, default)

    def choice(self, name: str, *allowed: str) -> str:
        """An attribute that is one of some words. The first is the default."""
        word = self.attribute(name, allowed[0])
        if word not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {word!r}")
        return word

    def flag(self, name: str, default: int = 0) -> bool:
        """An attribute that is 0 or 1. Runtimes disagree on what other numbers mean."""
        if (value := self.attribute(name, default)) not in (0, 1):
            raise ValueError(f"{name} must be 0 or 1, got {value}")
        return bool(value)

    def dismiss(self, *items: str | int) -> None:
        """Say that these attributes, and the inputs at these positions, cannot change this node's result."""
        for item in items:
            _ = self.attribute(item) if isinstance(item, str) else self.optional(item)

    def overlooked(self) -> list[str]:
        """The attributes and inputs that the node has, and that nothing has asked for."""
        names = [name for name in self.node.attributes if name not in self._asked and not _is_remark(name)]
        positions = [at for at, item in enumerate(self._inputs) if item and at not in self._asked]
        return [*(f"attribute {name!r}" for name in names), *(f"input {at}" for at in positions)]

    def setting(self, position: int, attribute: str = "") -> list[Any] | None:
        """As `sizes`, but as plain numbers. That pins those which were symbolic."""
        numbers = self.sizes(position, attribute)
        return list(map(int, numbers)) if numbers and is_symbolic(numbers) else numbers

    def sizes(self, position: int, attribute: str = "") -> list[Any] | None:
        """The numbers or symbolic sizes in an input, which older opsets keep in an attribute, or None."""
        tensor = self.optional(position)
        if tensor is None:
            return self.attribute(attribute)
        if tensor.formulas is not None:
            return list(tensor.formulas.flat)
        if tensor.constant is None:
            raise Declined
        return tensor.array().ravel().tolist()

    def required_setting(self, position: int, attribute: str) -> list[Any]:
        return list(map(int, self.required_sizes(position, attribute)))

    def required_sizes(self, position: int, attribute: str) -> list[Any]:
        numbers = self.sizes(position, attribute)
        if numbers is None:
            raise ValueError(f"{attribute} is missing")
        return numbers

    def axis(self, default: int | None = None) -> int:
        """The `axis` attribute, as an axis of the first input."""
        return normal_axes([self.attribute("axis", default)], self.x.ndim)[0]

    def like(self, operator: str, *inputs: Tensor | None, **attributes: Any) -> Call:
        """This node as another operator, with other inputs and some other attributes. None removes one."""
        node = copy.copy(self.node)
        node.operator = operator
        node.attributes = {
            name: value for name, value in (node.attributes | attributes).items() if value is not None
        }
        return Call(node, inputs, set(), self, frozenset(self.node.attributes.keys() - attributes.keys()))

    def wants(self, position: int) -> bool:
        """Whether an optional output is asked for."""
        return any(self.node.outputs[position : position + 1])


def _is_remark(attribute: str) -> bool:
    """Opset 1 had a hint about reusing memory, and ONNX leaves names with two underscores to tools."""
    return attribute == "consumed_inputs" or attribute.startswith("__")


def normal_axes(axes: Sequence[int], ndim: int) -> list[int]:
    if not all(-ndim <= axis < ndim for axis in axes) or len({axis % ndim for axis in axes}) != len(axes):
        raise ValueError(f"axes {list(axes)} do not fit a tensor with {ndim} axes")
    return [axis % ndim for axis in axes]


def same_type(*tensors: Tensor | None) -> None:
    types = [str(tensor.dtype) for tensor in tensors if tensor is not None]
    if len(set(types)) > 1:
        raise ValueError(f"operands must have one type, got {', '.join(types)}")


def check_shape(name: str, array: Tensor | np.ndarray | None, *shape: int) -> None:
    """Many a wrong shape would be broadcast in silence."""
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")


Lacks = Callable[[Call], str | None]
"""What about a node is not implemented, if anything."""


def without(*attributes: str, inputs: Sequence[int] = (), outputs: Sequence[int] = ()) -> Lacks:
    """For an operator that is implemented but for these attributes, and the operands at these positions."""

    def lacks(call: Call) -> str | None:
        node = call.node
        found = [name for name in attributes if call.attribute(name, 0) > 0]
        found += [f"input {at}" for at in inputs if any(node.inputs[at : at + 1])]
        found += [f"output {at}" for at in outputs if any(node.outputs[at : at + 1])]
        return ", ".join(found) or None

    return lacks


Translation = Callable[[GraphBuilder, Call], Tensor | Sequence[Tensor]]
AnyTranslation = TypeVar("AnyTranslation", bound=Translation)


@dataclass(frozen=True)
class Operator:
    translation: Translation
    types: tuple[str, ...] | None
    settings: tuple[int, ...]
    is_free: bool
    lacks: Lacks | None


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str,
    types: tuple[str, ...] | None = FLOATS,
    settings: tuple[int, ...] = (),
    is_free: bool = False,
    lacks: Lacks | None = None,
) -> Callable[[AnyTranslation], AnyTranslation]:
    """Register a translation.

    `types` are those that the first input may have (None: any), and `settings` the positions of inputs
    whose values must be known. A free operator computes nothing, so it is translated even for constants.
    With `lacks`, a form that nothing else could run is refused when the model is loaded.
    """

    def register(translation: AnyTranslation) -> AnyTranslation:
        OPERATORS.update(dict.fromkeys(names, Operator(translation, types, settings, is_free, lacks)))
        return translation

    return register


ON_SIZES: dict[str, Translation] = {}


def on_sizes(*names: str) -> Callable[[AnyTranslation], AnyTranslation]:
    """Register what is tried first for a node all of whose inputs are short lists of known integers."""

    def register(translation: AnyTranslation) -> AnyTranslation:
        ON_SIZES.update(dict.fromkeys(names, translation))
        return translation

    return register


def translate(g: GraphBuilder, node: SourceNode, operands: Sequence[Tensor]) -> list[Tensor] | None:
    """Add a node, given the values of `node.reads`. Gives its named outputs, or None if it is not native."""
    known, tensors = OPERATORS.get(node.operator), dict(zip(node.reads, operands, strict=True))
    inputs = [tensors[name] if name else None for name in node.inputs]
    g.origin = node.origin
    if node.operator in ON_SIZES and all(map(_holds_sizes, operands)):
        with suppress(Declined):
            return _results(g, ON_SIZES[node.operator], Call(node, inputs))
    call = Call(node, inputs)
    if known is None or (known.types is not None and dtype_name(call.x.dtype) not in known.types):
        return None
    if known.lacks and known.lacks(call):
        return None
    start = len(g.ops)
    try:
        return _results(g, known.translation, call)
    except (Declined, Undecided) as error:
        g.abandon(start)
        sizes = [
            (item.shape, () if item.formulas is None else tuple(item.formulas.flat)) for item in operands
        ]
        if isinstance(error, Undecided) and any(map(is_late, sizes)):
            raise
        return None


def _results(g: GraphBuilder, translation: Translation, call: Call) -> list[Tensor]:
    node, found = call.node, translation(g, call)
    results = [found] if isinstance(found, Tensor) else list(found)
    if any(node.outputs[len(results) :]):
        raise Declined
    if overlooked := call.overlooked():
        raise ValueError(f"cpudispatch does not implement its {' and '.join(overlooked)}")
    return [result for name, result in zip(node.outputs, results, strict=False) if name]


def _holds_sizes(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "i" and elements(tensor) is not None
