"""The state of lowering one graph: the view of each tensor, the launches so far, and reordering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ...base.strides import dense_strides
from ...base.symbols import Size, is_symbolic, surely_equal
from ...compile.compiler import Generator
from ...dispatch.impl import Impl
from ...machine.cpu import usable_isas
from ...problem import Node
from .. import strided_loop
from ..graph import Graph
from ..launches import Launch
from ..ops import Op, Table, Trim
from ..options import Options
from ..schedule import Entry, Schedule, Work
from ..tensors import Shape, Tensor, derived, is_zero
from ..views import Buffer, Order, View
from .joins import Joins

# A constant may be broadcast to this size in advance, such as one scale to all channels.
SPREAD_BYTES = 256 << 10

Rule = TypeVar("Rule", bound=Callable[..., Any])
_RULES: dict[type[Op], Callable[..., Any]] = {}


def lowers(kind: type[Op]) -> Callable[[Rule], Rule]:
    """Register `rule(lowering, op)`, which adds an operation's launches and returns its result's view."""

    def register(rule: Rule) -> Rule:
        _RULES[kind] = rule
        return rule

    return register


class Lowering:
    def __init__(self, graph: Graph, options: Options, symbols: Sequence[Size]) -> None:
        self.graph = graph
        self.options = options
        self.isas = usable_isas(options.max_isa)  # the best first
        self.isa = self.isas[0]
        self.schedule = Schedule(graph.outputs, symbols, self.isa)
        self._views = {
            tensor: _whole(Buffer(tensor.nbytes, argument=number), tensor)
            for number, tensor in enumerate(graph.inputs)
        }
        self.joins = Joins(graph)
        self._reordered: dict[View, list[View]] = {}
        self._selected: dict[Any, Impl] = {}
        self._tables: dict[Any, View] = {}
        self._work: list[Work] = []  # of the operation at hand
        self._cell_argument = len(graph.inputs) + len(graph.outputs)
        self._cells = Buffer(0, argument=self._cell_argument)

    def finish(self) -> Schedule:
        for op in self.graph.ops(Op):
            if all(result.is_empty for result in op.outputs) and not isinstance(op, Trim):
                views = [View.allocate(result.shape, result.dtype) for result in op.outputs]
            else:
                views = _RULES[type(op)](self, op)
            self._views.update(zip(op.outputs, [views] if isinstance(views, View) else views, strict=True))
            self._record(op.origins[0].name, op)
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

    def select(self, problem: Callable[..., Node], op: Op, **layout: Any) -> Impl:
        """The implementation of `problem(op, **layout)`. Layers repeat, so it is remembered."""
        key = (problem, *map(_outline, vars(op).items()), *layout.items())
        if key not in self._selected:
            self._selected[key] = self.options.select(problem(op, **layout))
        return self._selected[key]

    def launch(self, launch: Launch) -> None:
        self._work.append(Work(launch))

    def loop(self, generator: Generator, *arguments: Any, **options: Any) -> None:
        """Launch a row kernel, with the arguments of `StridedLoop` that follow the instruction set."""
        self.launch(strided_loop.StridedLoop(generator, self.isa, *arguments, **options))

    def copy(self, source: View, target: View) -> None:
        if not is_zero(target.size):
            self.launch(strided_loop.copy(source.broadcast(target.shape), target, self.isa))

    def reorder(self, source: View, target: View) -> None:
        if not is_zero(target.size):
            self._work.append(Work(strided_loop.copy(source, target, self.isa), target.shape))

    def dense(self, view: View, order: Order | None = None) -> View:
        """The same tensor, dense in this order. It is copied at most once for each order."""
        if view.is_dense(order):
            return view
        copies = self._reordered.setdefault(view, [])
        for candidate in copies:
            if candidate.is_dense(order):
                return candidate
        copy = View.allocate(view.shape, view.dtype, order)
        stored = view.buffer.constant
        if (
            stored is not None
            and not is_symbolic(view[2:])
            and view.nbytes <= max(stored.nbytes, SPREAD_BYTES)
        ):
            # A constant is reordered once, and not in every call.
            axes = order or tuple(range(len(view.shape)))
            source = view.transposed(axes)
            arguments = (stored, source.shape, source.strides, source.offset)
            copy.buffer.constant = derived(_strided, source.shape, view.dtype, *arguments)
        else:
            self.reorder(view, copy)
        copies.append(copy)
        return copy

    def table(self, function: Callable[..., Any], shape: Shape, dtype: np.dtype, *arguments: Any) -> View:
        """As `GraphBuilder.table`."""
        if not is_symbolic((shape, arguments)):
            return self.view(derived(function, shape, dtype, *arguments))
        key, tables = (function, shape, dtype, arguments), self.schedule.tables
        if key not in self._tables:
            y = Tensor(shape, dtype)
            tables.append(Table(origins=(), y=y, function=function, arguments=arguments))
            self._tables[key] = _whole(Buffer(y.nbytes, argument=self._cell_argument + len(tables)), y)
        return self._tables[key]

    def cell(self, symbol: int) -> View:
        """Where a step puts the value of a late symbol."""
        return self._cell(next(i for i, other in enumerate(self.schedule.symbols) if other is symbol))

    def flag(self, *failure: str | int) -> View:
        """A cell that a kernel sets to have the call raise an error, made of these words and sizes."""
        self.schedule.failures.append(failure)
        return self._cell(len(self.schedule.symbols) + len(self.schedule.failures) - 1)

    def _cell(self, number: int) -> View:
        return View(self._cells, np.dtype(np.int64), (), (), 8 * number)

    def _deliver(self, tensor: Tensor, argument: int) -> None:
        """Have the tensor end up in the caller's array: by computing it there, if its order is right."""
        view = self.view(tensor)
        buffer = view.buffer
        if view.is_dense() and buffer.in_arena and surely_equal(buffer.nbytes, tensor.nbytes):
            buffer.argument = argument
            return
        producer = self.graph.producer(tensor, Op)
        self.reorder(view, _whole(Buffer(tensor.nbytes, argument=argument), tensor))
        self._record(producer.origins[0].name if producer else "output", None)

    def _record(self, name: str, op: Op | None) -> None:
        self.schedule.entries.append(Entry(name, op, self._work))
        self._work = []


def _outline(field: tuple[str, Any]) -> Any:
    """What of a layer's field can matter to its node."""
    name, value = field
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.constant is None
    return None if name == "origins" else value


def _whole(buffer: Buffer, tensor: Tensor) -> View:
    return View(buffer, tensor.dtype, tensor.shape, dense_strides(tensor.shape, tensor.dtype.itemsize))


def _strided(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> np.ndarray:
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array).ravel().view(np.uint8), offset, strides)
