"""The state of lowering one graph: the view of each tensor, the launches so far, and reordering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np

from ...codegen.compiler import Generator
from ...impl_type import ImplDescType, format_impl_name
from ...machine.cpu import usable_isas
from ...problem import Node
from .. import sweep
from ..graph import Graph
from ..launches import Dispatch, Launch, PythonCall
from ..ops import Op, Slice
from ..options import Options
from ..report import Row
from ..tensors import Tensor, derived
from ..views import Buffer, Order, View, dense_strides
from .joins import Joins


@dataclass
class Schedule:
    """Launches in order, each with the number of the row that it counts for.

    A call's arguments are the graph's inputs, then its outputs, then the flags that launches raise.
    """

    outputs: Sequence[Tensor]
    launches: list[tuple[int, Launch]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    # For each flag, the error that it stands for.
    failures: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[Node]:
        return [launch.node for _, launch in self.launches if isinstance(launch, Dispatch)]


Rule = TypeVar("Rule", bound=Callable[..., Any])
_RULES: dict[type[Op], Callable[..., Any]] = {}


def lowers(kind: type[Op]) -> Callable[[Rule], Rule]:
    """Register `rule(lowering, op)`, which adds an operation's launches and returns its result's view."""

    def register(rule: Rule) -> Rule:
        _RULES[kind] = rule
        return rule

    return register


class Lowering:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.select = cache(options.select)  # a network repeats its layers
        self.isas = usable_isas(options.max_isa)  # the best first
        self.isa = self.isas[0]
        self.schedule = Schedule(graph.outputs)
        self._views = {
            tensor: _whole(Buffer(tensor.nbytes, argument=number), tensor)
            for number, tensor in enumerate(graph.inputs)
        }
        self.joins = Joins(graph)
        self._reordered: dict[View, list[View]] = {}
        self._launches: list[tuple[Launch, Row | None]] = []  # of the operation at hand
        self._flags = Buffer(0, argument=len(graph.inputs) + len(graph.outputs))
        self._name = ""
        # Each node's row, and the flops of its largest part. By its origin's id, since names may repeat.
        self._row_of: dict[int, tuple[int, int]] = {}

    def finish(self) -> Schedule:
        for op in self.graph.ops(Op):
            self._name = op.origins[0].name
            if all(result.size == 0 for result in op.outputs):
                views = [View.allocate(result.shape, result.dtype) for result in op.outputs]
            else:
                views = _RULES[type(op)](self, op)
            self._views.update(zip(op.outputs, [views] if isinstance(views, View) else views, strict=True))
            self._record(op)
        for number, tensor in enumerate(self.graph.outputs, len(self.graph.inputs)):
            self._deliver(tensor, number)
        return self.schedule

    def view(self, tensor: Tensor) -> View:
        if tensor not in self._views:
            assert tensor.constant is not None
            self._views[tensor] = _whole(Buffer(tensor.nbytes, constant=tensor), tensor)
        return self._views[tensor]

    def allocate(self, tensor: Tensor, order: Order) -> View:
        """Where to compute a tensor: dense in this order, or as some channels of the join that follows."""
        return self.joins.place(tensor, order) or View.allocate(tensor.shape, tensor.dtype, order)

    def launch(self, launch: Launch) -> None:
        self._launches.append((launch, None))

    def sweep(self, generator: Generator, *arguments: Any, **options: Any) -> None:
        """Launch a row kernel, with the arguments of `Sweep` that follow the instruction set."""
        self.launch(sweep.Sweep(generator, self.isa, *arguments, **options))

    def copy(self, source: View, target: View) -> None:
        if target.size:
            self.launch(sweep.copy(source.broadcast(target.shape), target, self.isa))

    def dense(self, view: View, order: Order | None = None) -> View:
        """The same tensor, dense in this order. It is copied at most once for each order."""
        copies = self._reordered.setdefault(view, [view])
        for candidate in copies:
            if candidate.is_dense(order):
                return candidate
        copy = View.allocate(view.shape, view.dtype, order)
        stored = view.buffer.constant
        if stored is not None and view.size <= stored.size:
            # A constant is reordered once, and not in every call.
            axes = order or tuple(range(len(view.shape)))
            source = view.transposed(axes)
            arguments = (stored, source.shape, source.strides, source.offset)
            copy.buffer.constant = derived(_strided, source.shape, view.dtype, *arguments)
        else:
            self.reorder(view, copy)
        copies.append(copy)
        return copy

    def flag(self, failure: str) -> View:
        """A cell that a kernel sets to have the call raise an error."""
        offset = len(self.schedule.failures) * 8
        self.schedule.failures.append(failure)
        return View(self._flags, np.dtype(np.int64), (), (), offset)

    def reorder(self, source: View, target: View) -> None:
        if target.size:
            row = Row(self._name, "Reorder", "reorder", target.shape)
            self._launches.append((sweep.copy(source, target, self.isa), row))

    def _deliver(self, tensor: Tensor, argument: int) -> None:
        """Have the tensor end up in the caller's array: by computing it there, if its order is right."""
        view = self.view(tensor)
        buffer = view.buffer
        if view.is_dense() and buffer.in_arena and buffer.nbytes == tensor.nbytes:
            buffer.argument = argument
            return
        producer = self.graph.producer(tensor, Op)
        self._name = producer.origins[0].name if producer else "output"
        self.reorder(view, _whole(Buffer(tensor.nbytes, argument=argument), tensor))
        self._record(None)

    def _record(self, op: Op | None) -> None:
        """Move the launches of `op` into the schedule. Reorders get rows of their own."""
        rows = self.schedule.rows
        reorders = [row for _, row in self._launches if row]
        numbers = iter(range(len(rows), len(rows) + len(reorders)))
        rows += reorders
        own_row = self._add_to_row(op, [launch for launch, row in self._launches if not row]) if op else 0
        self.schedule.launches += [(next(numbers) if row else own_row, item) for item, row in self._launches]
        self._launches.clear()

    def _add_to_row(self, op: Op, launches: Sequence[Launch]) -> int:
        """A node that became several operations has one row, with the implementation that does the most."""
        rows, (origin, *fused) = self.schedule.rows, op.origins
        number, heaviest = self._row_of.get(id(origin), (len(rows), -1))
        if isinstance(op, Slice) and heaviest < 0:
            number = len(rows)  # each piece of a Split has a shape of its own
        if number == len(rows):
            rows.append(Row(*origin, "view", None))
        row, flops = rows[number], sum(item.node.flops for item in launches if isinstance(item, Dispatch))
        if launches and flops > heaviest:
            row, heaviest = replace(row, impl=self._impl_name(launches[0])), flops
        all_fused = tuple(dict.fromkeys([*row.fused, *fused]))
        rows[number] = replace(row, shape=op.y.shape, fused=all_fused, flops=row.flops + flops)
        self._row_of[id(origin)] = number, heaviest
        return number

    def _impl_name(self, launch: Launch) -> str:
        if isinstance(launch, Dispatch):
            return launch.impl.name
        return (
            "ref_any"
            if isinstance(launch, PythonCall)
            else format_impl_name(ImplDescType.jit | launch.isa.flag)
        )


def _whole(buffer: Buffer, tensor: Tensor) -> View:
    return View(buffer, tensor.dtype, tensor.shape, dense_strides(tensor.shape, tensor.dtype.itemsize))


def _strided(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> np.ndarray:
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array).ravel().view(np.uint8), offset, strides)
