"""A `Primitive`: a prepared implementation, whose parameters are the operands that its node declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base import arrays, hooks
from ..base.pickles import remake
from ..errors import ArgumentError, ArgumentTypeError
from ..runtime import memory
from . import quantization
from .runner import Runner, is_usable

if TYPE_CHECKING:
    from .impl import Impl

_SIDES = {"x": "a", "weights": "b"}  # what a product of two changing operands calls them

# Written out for each list of parameters, since binding `*args` would take longer than a small product.
_CALL = """
def __call__(self, {signature}):
    if self._shortcut is not None{lacks_the_rest}:
        y = self._runner.new_output() if out is None else out
        if self._shortcut(y, {inputs}):
            return y
    return self._run(out, ({inputs},), ({rest}))
"""


class Primitive:
    """What `Impl.prepare` gives, such as `run(x, out=None, residual=None)`. Many threads may call it at once.

    A product of two changing operands is `run(a, b, out=None, residual=None)`, and attention is
    `run(q, k, v, mask=None, out=None)`. State is updated in place. Several results are a tuple, as is `out`.
    """

    __call__: Callable[..., Any]

    def __init__(self, runner: Runner, parameters: dict[str, str], keywords: dict[str, Any]) -> None:
        self.impl = runner.impl
        self._keywords = keywords  # of `prepare`
        self._runner = runner
        self._node = node = runner.impl.node
        self._shortcut = runner.shortcut()
        self._numba_type: Any = None
        self._parameters, self._written, operands = parameters, node.written, node.operands
        # For each input: what converts it, and that function's other arguments.
        self._checks: list[tuple[Any, ...]] = [
            (arrays.converted, parameter, runner.shape, runner.dtype)
            if name == "residual"
            else (
                arrays.checked_out if name in self._written else arrays.dense,
                parameter,
                *operands[name][:2],
            )
            for name, parameter in parameters.items()
        ]

    @staticmethod
    def prepare(impl: Impl, weights: Any, bias: Any, keywords: dict[str, Any]) -> Primitive:
        """`keywords` are those of `Impl.prepare`, the first three as `quantization.checked` gives them."""
        node, packed = impl.node, None
        constants = quantization.for_kernels(node, keywords)
        if "weights" not in node.operands and (weights is not None or bias is not None):
            listed = ", ".join(node.inputs)
            raise ArgumentError(f"{node.kind} has no constants: pass {listed} to what prepare() returns")
        if bias is not None and "bias" not in node.operands:
            raise ArgumentError(f"{node.kind} takes no bias")
        if weights is not None:
            packed = impl.pack(weights, bias, is_scaled="scale" in constants)
            if not impl.family.gives_weights_back:
                given = arrays.dense(weights, "weights", *node.operands["weights"][:2])
                packed = replace(packed, given=given.copy())
        elif node.has_weights:
            raise ArgumentTypeError(f"prepare needs weights of shape {node.weight_shape}, got None")
        elif bias is not None:
            raise ArgumentError("bias needs a constant right side: pass the weights to prepare as well")
        runner = Runner(impl, packed, constants=constants)
        renamed = _SIDES if "weights" in runner.names else {}
        parameters = {name: renamed.get(name, name) for name in node.inputs if name in runner.names}
        kind = _with_parameters(tuple(parameters.values()), tuple(node.LAST_PARAMETERS))
        return kind(runner, parameters, keywords)

    def _run(self, out: Any, inputs: tuple[Any, ...], rest: tuple[Any, ...]) -> Any:
        """`rest` has the names of the operands that this node lacks, with what was passed for each."""
        checked = []
        for value, (convert, name, shape, dtype) in zip(inputs, self._checks, strict=True):
            if value is None and (reason := self._node.LAST_PARAMETERS.get(name)):
                raise ArgumentError(f"{name} is missing: the node was made with {reason}")
            checked.append(convert(value, name, shape, dtype))
        for name, value in rest:
            if value is not None:
                reason = self._node.LAST_PARAMETERS[name]
                raise ArgumentError(f"{name} was given, but the node was made without {reason}")
        if len(self._written) == 1:
            return self._runner.run(out, *checked)
        return self._run_for_several(out, dict(zip(self._parameters, checked, strict=True)))

    def _run_for_several(self, out: Any, given: dict[str, np.ndarray]) -> Any:
        """What kernels cannot write where it lies goes through a copy."""
        results = {name: spec for name, spec in self._written.items() if spec.access == "write"}
        outs = [out] * len(results) if out is None or len(results) == 1 else out
        if not isinstance(outs, tuple | list) or len(outs) != len(results):
            raise ArgumentTypeError(f"out must be a tuple with an array for each of {', '.join(results)}")
        for (name, (shape, dtype, *_)), array in zip(results.items(), outs, strict=True):
            is_new = array is None
            given[name] = (
                memory.empty(shape, dtype, name) if is_new else arrays.checked_out(array, "out", shape, dtype)
            )
        for first, second in combinations(self._written, 2):
            if np.shares_memory(given[first], given[second]):
                raise ArgumentError(f"{first} and {second} are both written, so they must not overlap")
        used = dict(given)
        for name, spec in self._written.items():
            if not is_usable(given[name], tuple(array for other, array in given.items() if other != name)):
                used[name] = np.array(given[name], spec.dtype, order="C")
        self._runner.run(used[next(iter(results))], *(used[name] for name in self._runner.names))
        for name in self._written:
            if used[name] is not given[name]:
                given[name][...] = used[name]
        found = tuple(given[name] for name in results)
        return found if len(found) > 1 else found[0]

    @property
    def _numba_type_(self) -> Any:
        """Numba asks every argument that it does not know for this attribute."""
        if self._numba_type is None:
            self._numba_type = hooks.numba_type_of(self)
        return self._numba_type

    def __reduce__(self) -> tuple[Any, ...]:
        packed = self._runner.packed
        constants = {} if packed is None else {"weights": packed.weights(), "bias": packed.bias}
        return remake, (self.impl, "prepare", constants | self._keywords)

    def __repr__(self) -> str:
        return f"<Primitive {self.impl.name} for {self._node!r}>"


@cache
def _with_parameters(inputs: tuple[str, ...], last: tuple[str, ...]) -> type[Primitive]:
    """The class of the primitives that take these inputs. The `last` parameters may be left out."""
    rest = [name for name in last if name not in (*inputs, "out")]
    source = _CALL.format(
        signature=", ".join(
            [*(name for name in inputs if name not in last), *(f"{name}=None" for name in last)]
        ),
        lacks_the_rest="".join(f" and {name} is None" for name in rest),
        inputs=", ".join(inputs),
        rest="".join(f"({name!r}, {name})," for name in rest),
    )
    members = {"__module__": __name__, "__doc__": Primitive.__doc__}
    exec(source, {}, members)
    return type("Primitive", (Primitive,), members)
