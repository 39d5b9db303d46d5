"""The pieces that a plan is made of, and how each is bound to memory: as native steps or as Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..base.snapshots import release_pages
from ..compile.drivers import Driver
from ..dispatch.impl import Impl, Packed
from ..kernels.operands import Operands, Strides
from ..planning.plan import Frame, PythonPart
from ..planning.resources import Shared
from ..problem import GemmNode
from ..problem.quantized_weights import QuantizedWeights
from ..problem.sizes import with_sizes
from ..program.steps import ConstantRef, Step
from .linker import Linker
from .repeats import Renaming
from .tensors import Tensor, key_of
from .views import View

Bound = list[Step] | Callable[[Frame], None]

BYTE = np.dtype(np.uint8)


class Launch(Protocol):
    @property
    def views(self) -> Sequence[View]:
        """All memory that it reads or writes."""

    def bind(self, linker: Linker) -> Bound: ...


@dataclass(frozen=True)
class DriverLaunch:
    """One `Step` of any driver. A view among its arguments stands for its ref.

    With `binds` it gives a late symbol its value.
    """

    driver: Driver
    args: dict[str, Any]
    items: int = 1
    seconds: float = 0.0
    scratch: int = 0
    binds: bool = False
    resumes: bool = False

    @property
    def views(self) -> list[View]:
        return [value for value in self.args.values() if isinstance(value, View)]

    def bind(self, linker: Linker) -> Bound:
        args = {name: linker.ref(v) if isinstance(v, View) else v for name, v in self.args.items()}
        return [Step(self.driver, args, self.items, self.seconds, self.scratch, self.resumes)]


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
        return PythonPart(self.name, self.function, operands, results)


@dataclass
class Dispatch:
    """A node on the implementation that was selected for it.

    `operands` has a view, with its axes in the node's order, for each name that `Operands.of` takes.
    Weights and bias that are not among them are the constants `weights` and `bias`.
    """

    impl: Impl
    operands: Mapping[str, View]
    weights: Tensor | None = None
    bias: Tensor | None = None
    workspace: View = field(init=False)
    tally: np.ndarray | None = None  # see `Operands.tally`; only a plan that can report has one

    def __post_init__(self) -> None:
        self.arithmetic = self.impl.arithmetic  # asked while the sizes have their scope
        self.workspace = View.allocate((self.impl.workspace_bytes,), BYTE)

    @property
    def views(self) -> list[View]:
        return [*self.operands.values(), self.workspace]

    def bind(self, linker: Linker) -> Bound:
        if not self.impl.is_native:
            return self._in_python(linker)
        refs: dict[str, Any] = {name: linker.ref(view) for name, view in self.operands.items()}
        if self.weights:
            weight_format = self.impl.weight_format
            data, bias = linker.open(partial(self._find_packed, weight_format), 2)
            refs["weights"] = Packed(weight_format, data, bias if self.bias else None)
        views = {name: view.strides for name, view in self.operands.items() if not view.is_dense()}
        operands = Operands.of(self.impl.node, refs, linker.ref(self.workspace), Strides(**views))
        return self.impl.steps(operands if self.tally is None else operands.replace(tally=self.tally))

    def _constants(self, stored: Tensor, bias: Tensor | None) -> dict[str, Any]:
        weights, node = stored.array(), self.impl.node
        if node.blocks:
            weights = weights.reshape(node.operands["weights"].shape)
        elif isinstance(node, GemmNode) and node.transpose_b:
            weights = weights.T
        return {"weights": weights, "bias": bias.array() if bias else None}

    def _find_packed(self, weight_format: Any, linker: Linker, renaming: Renaming) -> Sequence[Any]:
        weights, bias = renaming[self.weights], renaming[self.bias]
        key = ("packed", key_of(weights), key_of(bias), weight_format)
        return linker.shared(key, lambda: self._packed(linker, **self._constants(weights, bias)))

    def _packed(self, linker: Linker, weights: np.ndarray, bias: np.ndarray | None) -> Shared:
        node = self.impl.node
        given = QuantizedWeights.of(node.blocks, node.weight_shape, weights) if node.blocks else weights
        packed = self.impl.pack(given, bias, is_scaled="scale" in self.operands)
        release_pages(weights)
        refs = (
            ConstantRef(linker.stored_copy(packed.data)),
            0 if packed.bias is None else ConstantRef(packed.bias),
        )
        return Shared(refs, packed.data.nbytes)

    def _in_python(self, linker: Linker) -> Bound:
        getters, constants = {name: linker.array(view) for name, view in self.operands.items()}, {}
        if weights := self.weights:
            key = ("plain", key_of(weights), key_of(self.bias))
            constants = linker.shared(
                key, lambda: Shared(self._constants(weights, self.bias), weights.nbytes)
            )
        symbolic, compute = self.impl.node, self.impl.in_python(constants.get("weights"))

        def run(frame: Frame) -> None:
            compute(
                with_sizes(symbolic, frame.value),
                constants | {name: get(frame) for name, get in getters.items()},
            )

        return run


def is_native(launch: Launch) -> bool:
    return launch.impl.is_native if isinstance(launch, Dispatch) else not isinstance(launch, PythonCall)
