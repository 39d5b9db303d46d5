"""The list of replacements, and the adapters that make one from a plain function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from ...base.dtypes import is_half
from ..operators.registry import FLOAT32, Call
from ..source import SourceNode

Function = Callable[..., Any]

REPLACEMENTS: list[type[OpRun]] = []


class _Adapter(OpRun):
    operator: str  # with its domain
    function: Function

    def __init__(self, onnx_node: Any, run_params: dict[str, Any]) -> None:
        super().__init__(onnx_node, run_params)
        self._call = Call(SourceNode(onnx_node, run_params["opsets"].get("", 0)), ())


class _Replacement(_Adapter):
    widens: bool

    def __init__(self, onnx_node: Any, run_params: dict[str, Any]) -> None:
        super().__init__(onnx_node, run_params)
        self._bound = self.bind(self._call)

    @classmethod
    def bind(cls, call: Call) -> Callable[..., tuple[Any, ...]]:
        return partial(_apply, partial(cls.function, call), cls.widens)

    def _run(self, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        return self._bound(*inputs)


class _Preparation(_Replacement):
    @classmethod
    def bind(cls, call: Call) -> Callable[..., tuple[Any, ...]]:
        return partial(_apply, cls.function(call), False)


class _Amendment(_Adapter):
    def __init__(self, onnx_node: Any, run_params: dict[str, Any]) -> None:
        super().__init__(onnx_node, run_params)
        self._original = load_op("", self.op_type, self._call.opset)(onnx_node, run_params)

    def _run(self, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        return _several(self.function(self._call, self._original.run, *inputs))


def _apply(function: Function, widens: bool, *inputs: Any) -> tuple[Any, ...]:
    if not (widens and is_half(dtype := inputs[0].dtype)):
        return _several(function(*inputs))
    # Half-precision nodes compute in float32, as the native ones do.
    found = function(*(_retyped(array, dtype, FLOAT32) for array in inputs))
    return tuple(_retyped(y, FLOAT32, dtype) for y in _several(found))


def direct(node: SourceNode) -> Callable[..., tuple[Any, ...]] | None:
    """The node's replacement as a function of its inputs, without an evaluator's tens of microseconds."""
    for kind in REPLACEMENTS:
        if issubclass(kind, _Replacement) and kind.operator == node.operator:
            return kind.bind(Call(node, ()))
    return None


def _retyped(array: np.ndarray | None, old: np.dtype, new: np.dtype) -> np.ndarray | None:
    return array.astype(new, copy=False) if array is not None and array.dtype == old else array


def _several(found: Any) -> tuple[Any, ...]:
    return found if isinstance(found, tuple) else (found,)


def replaces(*names: str, widens: bool = True) -> Callable[[Function], Function]:
    """Register a function of a `Call`, for the attributes, and the input arrays. An omitted one is None.

    It returns an array or a tuple of them, and must leave its inputs as they are. One that only moves
    elements can say `widens=False`, and gets half-precision arrays unconverted.
    """
    return partial(_register, _Replacement, names, widens=widens)


def prepares(*names: str) -> Callable[[Function], Function]:
    """As `replaces`, for an operator with much in its attributes, which are then read once, at load.

    It takes the `Call` alone, and returns the function of the inputs.
    """
    return partial(_register, _Preparation, names)


def amends(*names: str) -> Callable[[Function], Function]:
    """As `replaces`, for an operator that is mostly right. The original comes before the inputs."""
    return partial(_register, _Amendment, names)


def _register(adapter: type[_Adapter], names: Sequence[str], function: Function, **members: Any) -> Function:
    members["function"] = staticmethod(function)
    for operator in names:
        domain, _, name = operator.rpartition(".")
        REPLACEMENTS.append(type(name, (adapter,), members | {"operator": operator, "op_domain": domain}))
    return function
