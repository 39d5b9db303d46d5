"""Operators that `onnx.reference` lacks or gets wrong. It takes these classes in their place, by name."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop, op_scatter_elements


class Loop(op_loop.Loop):
    """The original never runs a loop without a condition, and joins its results along the wrong axis."""

    op_domain = ""

    def _run(  # type: ignore[override]
        self,
        limit: Any = None,
        condition: Any = None,
        *state: Any,
        context: Any = None,
        body: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        goes_on = np.array(True) if condition is None else condition
        scans: list[list[np.ndarray]] = [[] for _ in body.output_names[1 + len(state) :]]
        turn = 0
        while (condition is None or goes_on) and (limit is None or turn < limit):
            inputs = dict(zip(body.input_names, (np.array(turn, np.int64), goes_on, *state), strict=True))
            goes_on, *results = body.run(None, (context or {}) | inputs)
            state = tuple(results[: len(state)])
            for scan, result in zip(scans, results[len(state) :], strict=True):
                scan.append(result)
            turn += 1
        return (*state, *(np.stack(scan) if scan else np.empty(0, np.float32) for scan in scans))


class Hardmax(OpRun):
    """Before opset 13 it ran over all axes from `axis` on."""

    op_domain = ""

    def _run(self, x: Any, axis: int = -1) -> tuple[Any, ...]:  # type: ignore[override]
        rows = x
        if self.run_params["opsets"][""] < 13:
            axis = (axis if self.onnx_node.attribute else 1) % x.ndim
            rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        y = np.zeros(rows.shape, x.dtype)
        if y.size:
            np.put_along_axis(y, rows.argmax(axis, keepdims=True), 1, axis)
        return (y.reshape(x.shape),)


class Scatter(OpRun):
    """ScatterElements had this name before opset 11."""

    op_domain = ""

    def _run(self, data: Any, indices: Any, updates: Any, axis: int = 0) -> tuple[Any, ...]:  # type: ignore[override]
        return (op_scatter_elements.scatter_elements(data, indices, updates, axis=axis),)


CORRECTIONS: list[type[OpRun]] = [Hardmax, Loop, Scatter]
