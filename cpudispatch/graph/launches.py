"""The pieces that a plan is made of, and how each is bound to memory: as native steps or as Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..base.snapshots import release_pages
from ..dispatch.impl import Impl, Packed
from ..kernels.family import Operands, Quantization, Strides
from ..planning.plan import Frame, PythonPart
from ..planning.resources import Shared
from ..problem import GemmNode
from ..problem.quantized_weights import QuantizedWeights
from ..program.steps import ConstantRef, Step
from ..runtime.native import Driver
from .linker import Linker
from .problems import example_of, with_sizes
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
class Task:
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
    """A node on the implementation that was selected for it. The views' axes are in the node's order.

    `changing` holds the weights, and perhaps the bias, if they are only known in the call.
    """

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
        self.arithmetic = self.impl.arithmetic  # asked while the sizes have their scope
        self.workspace = View.allocate((self.impl.workspace_bytes,), BYTE)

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
            key: Any = ("packed", key_of(self.weights), key_of(self.bias), self.impl.weight_format)
            weights = linker.shared(key, lambda: self._packed(linker))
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
        weights, node = self.weights.array(), self.impl.node
        if node.blocks:
            return weights.reshape(node.operands["weights"].shape), self.bias.array() if self.bias else None
        is_transposed = isinstance(node, GemmNode) and node.transpose_b
        return weights.T if is_transposed else weights, self.bias.array() if self.bias else None

    def _packed(self, linker: Linker) -> Shared:
        node, (weights, bias) = self.impl.node, self._constants()
        given = QuantizedWeights.of(node.blocks, node.weight_shape, weights) if node.blocks else weights
        packed = self.impl.pack(given, bias, is_scaled="scale" in self.quantisation)
        release_pages(weights)
        data: Any = ConstantRef(linker.stored_copy(packed.data))
        return Shared(Packed(packed.format, data, packed.bias), packed.data.nbytes)

    def _in_python(self, linker: Linker) -> Bound:
        symbolic, family = self.impl.node, self.impl.family
        x, y, *changing = map(linker.array, (self.x, self.y, *self.changing))
        residual = linker.array(self.residual) if self.residual else None
        quantisation = {name: linker.array(view) for name, view in self.quantisation.items()}
        key = ("plain", key_of(self.weights), key_of(self.bias)) if not changing else None
        constants = key and linker.shared(key, lambda: Shared(self._constants(), self.weights.nbytes))
        compute = family.bind(example_of(symbolic), self.impl.plan, constants[0] if constants else None)

        def run(frame: Frame) -> None:
            node = with_sizes(symbolic, frame.value)
            weights, bias = constants or _with_bias(*(get(frame) for get in changing))
            operands = (
                x(frame).reshape(node.input_shape),
                weights.reshape(node.operands["weights"].shape),
                bias,
            )
            added = residual(frame).reshape(node.output_shape) if residual else None
            parameters = {name: get(frame) for name, get in quantisation.items()}
            compute(node, y(frame), *operands, added, **parameters)

        return run


def _with_bias(weights: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    return weights, bias
