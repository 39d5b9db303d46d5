"""Exporters often write a scalar input as a list of one number. ONNX Runtime takes that, and so do we."""

from __future__ import annotations

from typing import Any

from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from .registry import REPLACEMENTS

# The positions of the inputs where the reference insists on a scalar.
_SCALARS = {"CumSum": (1,), "DFT": (1, 2), "OneHot": (1,)}


class _Lenient(OpRun):
    op_domain = ""

    def __init__(self, onnx_node: Any, run_params: dict[str, Any]) -> None:
        super().__init__(onnx_node, run_params)
        self._original = load_op("", self.op_type, run_params["opsets"][""])(onnx_node, run_params)

    def _run(self, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        arrays = list(inputs)
        for position, array in enumerate(inputs):
            if position in _SCALARS[self.op_type] and array is not None and array.size == 1:
                arrays[position] = array.reshape(())
        return self._original.run(*arrays)


REPLACEMENTS.extend(type(name, (_Lenient,), {}) for name in _SCALARS)
