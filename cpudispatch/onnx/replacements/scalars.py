"""Exporters often write a scalar input as a list of one number. ONNX Runtime takes that, and so do we."""

from __future__ import annotations

from typing import Any

from ..operators.registry import Call
from .registry import Function, amends

# The positions of the inputs where the reference insists on a scalar.
_SCALARS = {"DFT": (1, 2), "OneHot": (1,)}


@amends(*_SCALARS)
def with_scalars(call: Call, original: Function, *inputs: Any) -> Any:
    arrays = list(inputs)
    for position, array in enumerate(inputs):
        if position in _SCALARS[call.node.operator] and array is not None and array.size == 1:
            arrays[position] = array.reshape(())
    return original(*arrays)
