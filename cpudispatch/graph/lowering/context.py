"""The state of lowering one graph: the view of each tensor, the launches so far, and reordering."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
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
from ..launches import Launch, is_native
from ..ops import Op, Table, Trim
from ..options import Options
from ..repeats import UNCHANGED, Renaming, layout_of
from ..schedule import Entry, Schedule, Work
from ..tensors import Shape, Tensor, derived, is_zero
from ..views import Buffer, Order, View
from .joins import Joins

# A constant may be broadcast to this size in advance, such as one scale to all channels.
SPREAD_BYTES = 256 << 10

Rule = TypeVar("Rule", bound=Callable[..., Any])
Answer = TypeVar("Answer")
_RULES: dict[type[Op], Callable[..., Any]] = {}


def lowers(kind: type[Op]) -> Callable[[Rule], Rule]:
    """Register `rule(lowering, op)`, which adds an operation's launches and returns its result's view.

    It is not called for a repeat of an earlier operation. So it must not look at the contents of a constant,
    though it may derive another from it.
    """

    def register(rule: Rule) -> Rule:
        _RULES[kind] = rule
        return rule

    return register


@dataclass(slots=True)
class _Lowered:
    """What a rule has asked and done for one operation."""

    tensors: Sequence[Tensor]  # its results and operands
    buffers: Sequence[Buffer]  # of its operands
    answers: list[tuple[Callable[..., Any], int, Any]] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[View, View]] = field(default_factory=list)
    results: Sequence[View] = ()
    layouts: Sequence[int] = ()  # of the results
    can_repeat: bool = True


class Lowering:
    def __init__(
        self, graph: Graph, forms: Mapping[Op, int], options: Options, symbols: Sequence[Size]
    ) -> None:
        self._graph, self._forms = graph, forms
        self.options = options
        self.isas = usable_isas(options.max_isa)  # the best first
        self.isa = self.isas[0]
        self.schedule = Schedule(graph.outputs, symbols, self.isa)
        self._views = {
            tensor: _whole(Buffer(tensor.nbytes, argument=number), tensor)
            for number, tensor in enumerate(graph.inputs)
        }
        self._layout_numbers: dict[Hashable, int] = {}
        self._layouts = {tensor: self._layout_number(view) for tensor, view in self._views.items()}
        self.joins = Joins(graph)
        self._reordered: dict[Buffer, list[tuple[View, View]]] = {}  # views, and copies of them
        self._selected: dict[Any, Impl] = {}
        self._tables: dict[Any, View] = {}
        self._originals: dict[Hashable, list[_Lowered]] = {}
        self._now = _Lowered((), ())
        self._cell_argument = len(graph.inputs) + len(graph.outputs)
        self._cells = Buffer(0, argument=self._cell_argument)

    def finish(self) -> Schedule:
        views, layouts = self._views, self._layouts
        for op, form in self._forms.items():
            inputs, outputs = op.inputs, op.outputs
            buffers = [self.view(x).buffer for x in inputs]
            # The form says how a constant lies.
            key = None if self.joins.involves(op) else (form, *map(layouts.get, inputs))
            original, renaming = self._once(key, [*outputs, *inputs], buffers, _by_its_rule, op)
            for y, view, layout in zip(outputs, original.results, original.layouts, strict=True):
                views[y], layouts[y] = renaming.view(view), layout
            self.schedule.entries.append(Entry(op.origins[0].name, op, original.work, renaming))
        for number, tensor in enumerate(self._graph.outputs, len(self._graph.inputs)):
            self._deliver(tensor, number)
        return self.schedule

    def _once(
        self,
        key: Hashable,
        tensors: list[Tensor],
        buffers: list[Buffer],
        rule: Callable[..., Any],
        *given: Any,
    ) -> tuple[_Lowered, Renaming]:
        """What `rule(self, *given)` does, or did for this key, and how that is to be renamed."""
        originals = []
        # An operand that has been copied already may not need to be again.
        if key is not None and self._reordered.keys().isdisjoint(buffers):
            originals = self._originals.setdefault((key, *map(buffers.index, buffers)), [])
        for original in originals:
            for question, place, answer in original.answers:
                if question(self._graph, tensors[place]) != answer:
                    break
            else:
                renaming = Renaming.of(original.buffers, buffers)
                for view, copy in original.copies:
                    pair = renaming.view(view), renaming.view(copy)
                    self._reordered.setdefault(pair[0].buffer, []).append(pair)
                return original, renaming
        self._now = now = _Lowered(tensors, buffers)
        now.results = rule(self, *given) or ()
        now.layouts = list(map(self._layout_number, now.results))
        if now.can_repeat:
            originals.append(now)
        return now, UNCHANGED

    def _layout_number(self, view: View) -> int:
        return self._layout_numbers.setdefault(layout_of(view), len(self._layout_numbers))

    def ask(self, question: Callable[[Graph, Tensor], Answer], tensor: Tensor) -> Answer:
        """How a rule looks at the graph around a result or an operand. A repeat must get the same answer."""
        answer = question(self._graph, tensor)
        self._now.answers.append((question, self._now.tensors.index(tensor), answer))
        return answer

    def view(self, tensor: Tensor) -> View:
        if tensor not in self._views:
            assert tensor.constant is not None
            self._views[tensor] = _whole(Buffer(tensor.nbytes, constant=tensor), tensor)
        return self._views[tensor]

    def region(self, argument: View, start: int, nbytes: int) -> Buffer:
        """Some bytes of an input as a buffer of their own, so that work on the next region is a repeat."""
        self._now.can_repeat = False
        return Buffer(nbytes, argument.buffer.argument, start=argument.buffer.start + argument.offset + start)

    def allocate(self, tensor: Tensor, order: Order) -> View:
        """Where to compute a tensor: dense in this order, or as some channels of the join that follows."""
        return self.joins.place(tensor, order) or View.allocate(tensor.shape, tensor.dtype, order)

    def select(self, problem: Callable[..., Node], op: Op, **layout: Any) -> Impl:
        """The implementation of `problem(op, **layout)`. Layers repeat, so it is remembered."""
        key = (problem, self._forms[op], *layout.items())
        if key not in self._selected:
            self._selected[key] = self.options.select(problem(op, **layout))
        return self._selected[key]

    def launch(self, launch: Launch) -> None:
        self._now.work.append(Work(launch))
        self._now.can_repeat &= is_native(launch)

    def loop(self, generator: Generator, *arguments: Any, **options: Any) -> None:
        """Launch a row kernel, with the arguments of `StridedLoop` that follow the instruction set."""
        self.launch(strided_loop.StridedLoop(generator, self.isa, *arguments, **options))

    def copy(self, source: View, target: View) -> None:
        if not is_zero(target.size):
            self.launch(strided_loop.copy(source.broadcast(target.shape), target, self.isa))

    def reorder(self, source: View, target: View) -> None:
        if not is_zero(target.size):
            self._now.work.append(Work(strided_loop.copy(source, target, self.isa), target.shape))

    def dense(self, view: View, order: Order | None = None) -> View:
        """The same tensor, dense in this order. It is copied at most once for each order."""
        if view.is_dense(order):
            return view
        copies = self._reordered.setdefault(view.buffer, [])
        for source, candidate in copies:
            if _is_same(source, view) and candidate.is_dense(order):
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
        copies.append((view, copy))
        self._now.copies.append((view, copy))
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
        self._now.can_repeat = False
        return View(self._cells, np.dtype(np.int64), (), (), 8 * number)

    def _deliver(self, tensor: Tensor, argument: int) -> None:
        """Have the tensor end up in the caller's array: by computing it there, if its order is right."""
        view = self.view(tensor)
        buffer = view.buffer
        if view.is_dense() and buffer.in_arena and surely_equal(buffer.nbytes, tensor.nbytes):
            buffer.argument = argument
            return
        producer, target = self._graph.producer(tensor, Op), _whole(Buffer(tensor.nbytes, argument), tensor)
        key = "output", layout_of(view), layout_of(target)
        original, renaming = self._once(key, [], [buffer, target.buffer], Lowering.reorder, view, target)
        name = producer.origins[0].name if producer else "output"
        self.schedule.entries.append(Entry(name, None, original.work, renaming))


def _by_its_rule(lowering: Lowering, op: Op) -> Sequence[View]:
    if all(result.is_empty for result in op.outputs) and not isinstance(op, Trim):
        return [View.allocate(result.shape, result.dtype) for result in op.outputs]
    views = _RULES[type(op)](lowering, op)
    return [views] if isinstance(views, View) else views


def _is_same(a: View, b: View) -> bool:
    """By their formulas. The hashes come first, since comparing sizes that differ leaves a guard."""
    return hash(a) == hash(b) and a == b


def _whole(buffer: Buffer, tensor: Tensor) -> View:
    return View(buffer, tensor.dtype, tensor.shape, dense_strides(tensor.shape, tensor.dtype.itemsize))


def _strided(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> np.ndarray:
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array).ravel().view(np.uint8), offset, strides)
