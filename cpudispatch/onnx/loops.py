"""Loop, Scan and SequenceMap: Python takes the turns, and each turn is a call of a planned body."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..errors import ModelError
from .rope import Rope
from .source import SourceNode, nested_nodes

Turn = Callable[..., list[Any]]
"""From the body's inputs to its outputs."""


def loop(node: SourceNode, turn: Turn, limit: Any = None, condition: Any = None, *state: Any) -> list[Any]:
    """Without `condition` the body's own still ends the loop, as in ONNX Runtime. ONNX would ignore it."""
    # A body may declare its count and its condition as lists of one.
    declared = [(1,) * len(value.type.tensor_type.shape.dim) for value in node.attributes["body"].input[:2]]
    count_shape, condition_shape = [*declared, (), ()][:2]
    goes_on = np.array(True if condition is None else condition.item()).reshape(condition_shape)
    most = None if limit is None else limit.item()
    turns: list[list[np.ndarray]] = []
    while goes_on.item() and (most is None or len(turns) < most):
        goes_on, *results = turn(np.array(len(turns), np.int64, ndmin=len(count_shape)), goes_on, *state)
        state = tuple(results[: len(state)])
        turns.append(results[len(state) :])
    first = np.zeros(count_shape, np.int64), goes_on, *state
    return [*state, *(_stacked(turns) if turns else _empty_scans(node, 1 + len(state), turn, first))]


def scan(node: SourceNode, turn: Turn, *inputs: Any) -> list[Any]:
    if node.opset >= 9:
        return _scan(node, turn, inputs, node.attributes)
    # In opset 8 every input is a batch, whose members may each have their own length.
    lengths, *batches = inputs
    count = len(batches) - node.attributes["num_scan_inputs"]
    size, longest = batches[-1].shape[:2]
    options = node.attributes | {"scan_input_directions": node.attributes.get("directions")}
    members = []
    for index, length in enumerate([longest] * size if lengths is None else lengths):
        if not 0 < length <= longest:
            raise ValueError(f"sequence_lens must be from 1 to {longest}, got {length}")
        member = [x[index, ...] for x in batches[:count]] + [x[index, :length] for x in batches[count:]]
        results = _scan(node, turn, member, options)
        scans = (np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:])
        members.append([*results[:count], *scans])
    return list(map(np.stack, zip(*members, strict=True)))


def _scan(node: SourceNode, turn: Turn, inputs: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    def courses(side: str, arrays: Sequence[np.ndarray]) -> zip[tuple[np.ndarray, int, int]]:
        """Each array with its axis and its step along that."""
        axes = options.get(f"scan_{side}_axes") or [0] * len(arrays)
        backwards = options.get(f"scan_{side}_directions") or [0] * len(arrays)
        return zip(arrays, axes, [-1 if flag else 1 for flag in backwards], strict=True)

    count = len(inputs) - options["num_scan_inputs"]
    state, turns = list(inputs[:count]), []
    scanned = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in courses("input", inputs[count:])]
    if len({len(x) for x in scanned}) != 1:
        raise ValueError(f"the scanned inputs must have one length, got {[len(x) for x in scanned]}")
    for number in range(len(scanned[0])):
        results = turn(*state, *(np.asarray(x[number, ...], order="C") for x in scanned))
        state = results[:count]
        turns.append(results[count:])
    first = chain(state, (np.zeros(x.shape[1:], x.dtype) for x in scanned))
    scans = courses("output", _stacked(turns) if turns else _empty_scans(node, count, turn, first))
    return [*state, *(np.moveaxis(y[::step], 0, axis) for y, axis, step in scans)]


def sequence_map(node: SourceNode, turn: Turn, *inputs: Any) -> list[Any]:
    columns = (x if isinstance(x, Rope) else [x] * len(inputs[0]) for x in inputs)
    turns = [turn(*items) for items in zip(*columns, strict=True)]
    return [Rope.of(results[number] for results in turns) for number in range(len(node.outputs))]


def _stacked(turns: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(values) for values in zip(*turns, strict=True)]


def _empty_scans(node: SourceNode, first: int, turn: Turn, inputs: Iterable[Any]) -> list[np.ndarray]:
    """The body's outputs from `first` on, after no turn. Where they have no declared type, a trial tells."""
    body = node.attributes["body"]
    kinds = [output.type.tensor_type for output in body.output[first:]]
    may_not_end = any(inner.op_type == "Loop" for outer in body.node for inner in nested_nodes(outer))
    if not (may_not_end or all(kind.elem_type for kind in kinds)):
        with suppress(ModelError):  # the body was not meant for these inputs
            return [np.empty((0, *y.shape), y.dtype) for y in turn(*inputs)[first:]]
    return [
        np.empty(
            (0, *(max(dim.dim_value, 0) for dim in kind.shape.dim)),
            helper.tensor_dtype_to_np_dtype(kind.elem_type or TensorProto.FLOAT),
        )
        for kind in kinds
    ]


LOOPS: dict[str, Callable[..., list[Any]]] = {"Loop": loop, "Scan": scan, "SequenceMap": sequence_map}
