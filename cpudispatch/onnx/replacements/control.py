"""Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnx.reference.op_run import OpRun

from ...base.stopping import stop_if_asked
from .registry import REPLACEMENTS


class _Repeated(OpRun):
    """The body's last outputs are scans: their values from all turns are stacked."""

    op_domain = ""
    body: Any

    def need_context(self) -> bool:
        return True

    def _turn(self, context: dict[str, Any], *inputs: Any) -> list[Any]:
        stop_if_asked()
        return self.body.run(None, context | dict(zip(self.body.input_names, inputs, strict=True)))

    def _stacked(self, turns: Sequence[Sequence[np.ndarray]], first: int) -> list[np.ndarray]:
        """The body's outputs from `first` on. After no turn, only their declarations tell what they are."""
        if turns:
            return [np.stack(scan) for scan in zip(*turns, strict=True)]
        kinds = [output.type.tensor_type for output in self.body.proto_.output[first:]]
        return [
            np.empty(
                (0, *(max(dim.dim_value, 0) for dim in kind.shape.dim)),
                helper.tensor_dtype_to_np_dtype(kind.elem_type or TensorProto.FLOAT),
            )
            for kind in kinds
        ]


class Loop(_Repeated):
    """The original never runs a loop without a condition, and joins its results along the wrong axis."""

    def _run(self, *inputs: Any, **options: Any) -> tuple[Any, ...]:
        limit, condition, *state = inputs
        goes_on = np.array(True) if condition is None else condition
        turns: list[list[np.ndarray]] = []
        while (condition is None or goes_on) and (limit is None or len(turns) < limit):
            goes_on, *results = self._turn(
                options["context"], np.array(len(turns), np.int64), goes_on, *state
            )
            state = results[: len(state)]
            turns.append(results[len(state) :])
        return (*state, *self._stacked(turns, 1 + len(state)))


class Scan(_Repeated):
    """The original only goes forwards along the first axis, and at least once."""

    def _run(self, *inputs: Any, **options: Any) -> tuple[Any, ...]:
        if self.run_params["opsets"][""] >= 9:
            return self._scan(inputs, options)
        # In opset 8 every input is a batch, whose members may each have their own length.
        lengths, *batches = inputs
        count = len(batches) - options["num_scan_inputs"]
        size, longest = batches[-1].shape[:2]
        options |= {"scan_input_directions": options.get("directions")}
        members = []
        for index, length in enumerate([longest] * size if lengths is None else lengths):
            if not 0 < length <= longest:
                raise ValueError(f"sequence_lens must be from 1 to {longest}, got {length}")
            member = [x[index, ...] for x in batches[:count]] + [x[index, :length] for x in batches[count:]]
            results = self._scan(member, options)
            scans = (np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:])
            members.append([*results[:count], *scans])
        return tuple(map(np.stack, zip(*members, strict=True)))

    def _scan(self, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[Any, ...]:
        def courses(side: str, arrays: Sequence[np.ndarray]) -> zip[tuple[np.ndarray, int, int]]:
            """Each array with its axis and its step along that."""
            axes = options[f"scan_{side}_axes"] or [0] * len(arrays)
            backwards = options[f"scan_{side}_directions"] or [0] * len(arrays)
            return zip(arrays, axes, [-1 if flag else 1 for flag in backwards], strict=True)

        count = len(inputs) - options["num_scan_inputs"]
        state, turns = list(inputs[:count]), []
        scanned = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in courses("input", inputs[count:])]
        if len({len(x) for x in scanned}) != 1:
            raise ValueError(f"the scanned inputs must have one length, got {[len(x) for x in scanned]}")
        for turn in range(len(scanned[0])):
            results = self._turn(options["context"], *state, *(x[turn, ...] for x in scanned))
            state = results[:count]
            turns.append(results[count:])
        scans = courses("output", self._stacked(turns, count))
        return (*state, *(np.moveaxis(y[::step], 0, axis) for y, axis, step in scans))


REPLACEMENTS.extend([Loop, Scan])
