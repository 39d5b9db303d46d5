"""The pieces that a plan is made of, and how each is bound to memory: as native steps or as Python."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..dispatch.impl import Impl
from ..kernels.family import Operands, Quantization, Strides
from ..problem import GemmNode, Node
from ..runtime.program import Step, slot
from .errors import ModelError
from .sweep import Sweep
from .tensors import Tensor, key_of
from .views import Buffer, View

Memory = Sequence[np.ndarray]
"""The arrays of one call: the arena, then the arguments."""

Bound = list[Step] | Callable[[Memory], None]


@dataclass(frozen=True)
class Shared:
    """Something made from constants, which lives as long as a plan uses it."""

    value: Any


class Linker:
    """Says where views are, for the launches of one plan, and keeps what their steps point to."""

    def __init__(
        self, offsets: Mapping[Buffer, int], store: weakref.WeakValueDictionary[Hashable, Shared]
    ) -> None:
        self._offsets = offsets
        self._store = store
        self.kept: list[Shared] = []
        self.constant_bytes = 0  # of the constants that were made for this plan, such as masks and tables

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """`make()`, unless a plan of this model already holds the value for `key`."""
        found = self._store.get(key)
        if found is None:
            found = self._store[key] = Shared(make())
        self.kept.append(found)
        return found.value

    def ref(self, view: View) -> int:
        if view.buffer.constant is not None:
            return self._contents(view.buffer.constant).ctypes.data + view.offset
        index, offset = self._place(view)
        return slot(index) + offset

    def array(self, view: View) -> Callable[[Memory], np.ndarray]:
        """How to get the view as an ndarray in a call."""
        stored = self._contents(view.buffer.constant) if view.buffer.constant else None
        index, offset = self._place(view) if stored is None else (0, view.offset)

        def get(memory: Memory) -> np.ndarray:
            if view.size == 0:
                return np.empty(view.shape, view.dtype)
            raw = (memory[index] if stored is None else stored).reshape(-1).view(np.uint8)
            return np.ndarray(view.shape, view.dtype, raw, offset, view.strides)

        return get

    def _place(self, view: View) -> tuple[int, int]:
        if view.buffer.argument is None:
            return 0, self._offsets[view.buffer] + view.offset
        return 1 + view.buffer.argument, view.offset

    def _contents(self, tensor: Tensor) -> np.ndarray:
        key = ("dense", key_of(tensor))
        if key not in self._store and not isinstance(key_of(tensor), str):
            self.constant_bytes += tensor.nbytes
        return self.shared(key, lambda: np.require(tensor.array(), requirements=["C", "A"]))


@dataclass(frozen=True)
class PythonCall:
    """`function` maps the operands' arrays to the results'."""

    name: str
    function: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
    operands: Sequence[View]
    results: Sequence[View]

    @property
    def views(self) -> list[View]:
        return [*self.results, *self.operands]

    def bind(self, linker: Linker) -> Bound:
        operands, results = (
            [linker.array(view) for view in views] for views in (self.operands, self.results)
        )
        name, function = self.name, self.function

        def run(memory: Memory) -> None:
            for get, found in zip(results, function([get(memory) for get in operands]), strict=True):
                target = get(memory)
                if np.shape(found) != target.shape:
                    raise ModelError(f"node {name!r} gave shape {np.shape(found)} instead of {target.shape}")
                target[...] = found

        return run


@dataclass
class Dispatch:
    """A node on the implementation that was selected for it. The views' axes are in the node's order.

    `changing` holds the weights, and perhaps the bias, if they are only known in the call.
    """

    node: Node
    impl: Impl
    weights: Tensor
    bias: Tensor | None
    x: View
    changing: Sequence[View]
    y: View
    residual: View | None
    quantisation: dict[str, View] = field(default_factory=dict)  # by the names of `Quantization`
    workspace: View = field(init=False)

    def __post_init__(self) -> None:
        self.workspace = View.allocate((self.impl.workspace_bytes,), np.dtype(np.uint8))

    @property
    def views(self) -> list[View]:
        optional = [*self.changing, *self.quantisation.values(), *filter(None, [self.residual])]
        return [self.y, self.x, self.workspace, *optional]

    def bind(self, linker: Linker) -> Bound:
        if not self.impl.is_native:
            return self._in_python(linker)
        weights: Any
        if self.changing:
            weights = linker.ref(self.changing[0])
        else:
            is_scaled = "scale" in self.quantisation
            key: Any = ("packed", key_of(self.weights), key_of(self.bias), self.impl.weight_format)
            weights = linker.shared(key, lambda: self.impl.pack(*self._constants(), is_scaled=is_scaled))
        operands = Operands(
            x=linker.ref(self.x),
            weights=weights,
            y=linker.ref(self.y),
            bias=linker.ref(self.changing[1]) if len(self.changing) > 1 else 0,
            residual=linker.ref(self.residual) if self.residual else 0,
            workspace=linker.ref(self.workspace),
            quantization=Quantization(**{name: linker.ref(view) for name, view in self.quantisation.items()}),
            strides=self._strides(),
        )
        return list(self.impl.steps(operands))

    def _strides(self) -> Strides:
        views = {"x": self.x, "y": self.y} | dict(zip(["weights"], self.changing, strict=False))
        return Strides(**{name: view.strides for name, view in views.items() if not view.is_dense()})

    def _constants(self) -> tuple[np.ndarray, np.ndarray | None]:
        weights = self.weights.array()
        is_transposed = isinstance(self.node, GemmNode) and self.node.transpose_b
        return weights.T if is_transposed else weights, self.bias.array() if self.bias else None

    def _in_python(self, linker: Linker) -> Bound:
        node, family = self.node, self.impl.family
        x, y, *changing = map(linker.array, (self.x, self.y, *self.changing))
        residual = linker.array(self.residual) if self.residual else None
        quantisation = {name: linker.array(view) for name, view in self.quantisation.items()}
        key = ("plain", key_of(self.weights), key_of(self.bias)) if not changing else None
        constants = linker.shared(key, self._constants) if key else None
        compute = family.bind(node, self.impl.plan, constants[0] if constants else None)

        def run(memory: Memory) -> None:
            weights, bias = constants or _with_bias(*(get(memory) for get in changing))
            operands = x(memory).reshape(node.input_shape), weights.reshape(node.weight_shape), bias
            added = residual(memory).reshape(node.output_shape) if residual else None
            parameters = {name: get(memory) for name, get in quantisation.items()}
            compute(node, y(memory), *operands, added, **parameters)

        return run


def _with_bias(weights: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    return weights, bias


Launch = Sweep | Dispatch | PythonCall


def bind(launch: Launch, linker: Linker) -> Bound:
    return [launch.step(linker.ref)] if isinstance(launch, Sweep) else launch.bind(linker)
