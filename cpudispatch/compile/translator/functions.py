"""Walks the statements and expressions of one function, and writes their code where the builder stands."""

import ast
import inspect
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from .operations import ON_CONSTANTS, OPERATIONS
from .syntax import definition_of
from .values import INT, Addressed, Variable, bounded, bounds, from_the_start, is_constant, items, truth, word

# The local names that have a value on every path to some place, or None if no path leads there.
Assigned = frozenset[str] | None


def inline(
    b: ir.IRBuilder,
    function: Any,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    callers: tuple[Any, ...] = (),
) -> Any:
    """Write a call's code, and return its result."""
    if function in callers:
        raise TypeError(f"a driver cannot recurse, but {function.__name__} does")
    if function.__code__.co_flags & inspect.CO_VARKEYWORDS:
        raise TypeError(f"a driver cannot take `**keywords`, but {function.__name__} does")
    bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    bound.apply_defaults()
    return _Function(b, function, callers).write(bound.arguments)


def _on_all(paths: Sequence[Assigned]) -> Assigned:
    taken = [path for path in paths if path is not None]
    return frozenset.intersection(*taken) if taken else None


class _Loop(NamedTuple):
    head: ir.Block
    end: ir.Block
    exits: list[Assigned]


class _Function:
    def __init__(self, b: ir.IRBuilder, function: Any, callers: tuple[Any, ...]) -> None:
        self._b, self._function, self._callers = b, function, (*callers, function)
        self._outer = ChainMap({}, function.__globals__, function.__builtins__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._outer[name] = cell.cell_contents
            except ValueError:
                raise TypeError(f"`{name}` has no value when {function.__name__} is compiled") from None
        self._locals: dict[str, Variable] = {}
        self._assigned: Assigned = frozenset()
        self._result, self._exit = Variable(b, "the result"), b.append_basic_block()
        self._loops: list[_Loop] = []

    def write(self, arguments: dict[str, Any]) -> Any:
        definition = definition_of(self._function)
        nodes = (node for statement in definition.body for node in ast.walk(statement))
        stores = Counter(
            node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        for name, count in (stores + Counter(arguments.keys())).items():
            self._locals[name] = Variable(self._b, f"`{name}`", keeps_bounds=count == 1)
        for name, value in arguments.items():
            self._assign(ast.Name(name), value)
        self._statements(definition.body)
        if self._assigned is not None:
            try:
                self._result.store(None)
            except TypeError:
                raise TypeError(
                    f"{definition.name} returns a value, but can reach its end without one"
                ) from None
        self._go_on_at(self._exit)
        return self._result.load()

    def _statements(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._statement(statement)
            except (ArithmeticError, AttributeError, LookupError, ValueError, TypeError) as error:
                # All but the last come from an operation on constants, which fails in Python too.
                refusal = (
                    error if isinstance(error, TypeError) else TypeError(f"{type(error).__name__}: {error}")
                )
                refusal.add_note(f"in {self._function.__name__}, line {statement.lineno}")
                raise refusal from None

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                found = self._value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name() as target, operator, value):
                self._assign(target, self._apply(operator, self._value(target), self._value(value)))
            case ast.AugAssign(target, operator, value):
                place = self._place(target)
                place.store(self._b, self._apply(operator, place.load(self._b), self._value(value)))
            case ast.Expr(value):
                self._value(value)
            case ast.If(test, body, otherwise):
                self._either(
                    self._value(test), lambda: self._statements(body), lambda: self._statements(otherwise)
                )
            case ast.While(test, body, []):
                self._loop(lambda: self._value(test), lambda: self._statements(body))
            case ast.For(target, ast.Call(callee, limits, []), body, []) if self._is_range(callee):
                self._count(self._values(limits), lambda index: index, target, body)
            case ast.For(target, sequence, body, []):
                each = self._value(sequence)
                self._count((len(items(self._b, each)),), lambda index: self._item(each, index), target, body)
            case ast.Return(value):
                self._result.store(value and self._value(value))
                self._leave_for(self._exit)
            case ast.Continue():
                self._leave_for(self._loops[-1].head)
            case ast.Break():
                self._loops[-1].exits.append(self._assigned)
                self._leave_for(self._loops[-1].end)
            case ast.Pass():
                pass
            case _:
                raise TypeError(f"a driver cannot have `{ast.unparse(statement).splitlines()[0]}`")

    def _is_range(self, callee: ast.expr) -> bool:
        return self._value(callee) is range

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name("_"):
                pass
            case ast.Name(name):
                self._locals[name].store(value)
                if self._assigned is not None:
                    self._assigned |= {name}
            case ast.Tuple(targets):
                for each, item in zip(targets, items(self._b, value), strict=True):
                    self._assign(each, item)
            case _:
                self._place(target).store(self._b, value)

    def _place(self, target: ast.expr) -> Addressed:
        match target:
            case ast.Attribute(owner, name) if isinstance(record := self._value(owner), Addressed):
                return record.field(self._b, name)
            case ast.Subscript(owner, index) if isinstance(array := self._value(owner), Addressed):
                return array.element(self._b, self._value(index))
        raise TypeError(f"a driver cannot assign to `{ast.unparse(target)}`")

    def _value(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._locals:
                if self._assigned is not None and name not in self._assigned:
                    raise TypeError(f"`{name}` may be read before it is assigned")
                return self._locals[name].load()
            case ast.Name(name) if name in self._outer:
                return self._outer[name]
            case ast.Tuple(elements):
                return self._values(elements)
            case ast.Attribute(owner, name):
                found = self._value(owner)
                if isinstance(found, Addressed):
                    return found.field(self._b, name).load(self._b)
                if is_constant(found):
                    return getattr(found, name)
            case ast.Subscript(owner, index):
                return self._item(self._value(owner), self._value(index))
            case ast.Slice(start, stop, step):
                return slice(*(end and self._value(end) for end in (start, stop, step)))
            case ast.UnaryOp(operator, operand):
                return self._apply(operator, self._value(operand))
            case ast.BinOp(left, operator, right):
                return self._apply(operator, self._value(left), self._value(right))
            case ast.BoolOp(operator, operands):
                return self._first_to_decide(isinstance(operator, ast.Or), operands)
            case ast.Compare(left, operators, others):
                return self._compare(self._value(left), operators, others)
            case ast.IfExp(test, body, otherwise):
                return self._either(
                    self._value(test), lambda: self._value(body), lambda: self._value(otherwise)
                )
            case ast.Call(callee, arguments, keywords) if all(keyword.arg for keyword in keywords):
                function, values = self._value(callee), self._values(arguments)
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                if function in OPERATIONS:
                    return OPERATIONS[function](self._b, *values, **named)
                if getattr(function, "helper", None) is function:
                    return inline(self._b, function, values, named, self._callers)
        raise TypeError(f"a driver cannot compute `{ast.unparse(expression)}`")

    def _values(self, expressions: Sequence[ast.expr]) -> tuple[Any, ...]:
        values: list[Any] = []
        for each in expressions:
            if isinstance(each, ast.Starred):
                values += items(self._b, self._value(each.value))
            else:
                values.append(self._value(each))
        return tuple(values)

    def _apply(self, operator: ast.AST, *operands: Any) -> Any:
        if type(operator) not in OPERATIONS:
            raise TypeError(f"a driver cannot use the operator {type(operator).__name__}")
        if type(operator) in ON_CONSTANTS and all(isinstance(operand, int) for operand in operands):
            return ON_CONSTANTS[type(operator)](*operands)
        return OPERATIONS[type(operator)](self._b, *operands)

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Addressed):
            return owner.element(self._b, index).load(self._b)
        if is_constant(index) and not isinstance(owner, ir.Value):
            return owner[index]
        if not isinstance(owner, tuple):
            raise TypeError("only a pointer, an array or a tuple can be indexed")
        least, most = bounds(index)
        if least < -len(owner) or most >= len(owner):
            raise TypeError(f"a tuple's index must plainly lie within it, such as `i % {len(owner)}`")
        index = from_the_start(self._b, index, len(owner))
        found = Variable(self._b)
        found.store(owner[0])
        for place, item in enumerate(owner):
            with self._b.if_then(self._b.icmp_signed("==", index, INT(place))):
                found.store(item)
        return found.load()

    def _first_to_decide(self, is_or: bool, operands: Sequence[ast.expr]) -> Any:
        first = self._value(operands[0])
        if len(operands) == 1:
            return first
        stop, go_on = lambda: first, lambda: self._first_to_decide(is_or, operands[1:])
        return self._either(first, stop, go_on) if is_or else self._either(first, go_on, stop)

    def _compare(self, left: Any, operators: Sequence[ast.cmpop], others: Sequence[ast.expr]) -> Any:
        outcome = self._apply(operators[0], left, right := self._value(others[0]))
        if len(others) == 1:
            return outcome
        return self._either(outcome, lambda: self._compare(right, operators[1:], others[1:]), lambda: 0)

    def _either(self, condition: Any, *sides: Callable[[], Any]) -> Any:
        result, before, after = Variable(self._b), self._assigned, []
        with self._b.if_else(truth(self._b, condition)) as branches:
            for branch, side in zip(branches, sides, strict=True):
                with branch:
                    self._assigned = before
                    result.store(side())
                    after.append(self._assigned)
        self._assigned = _on_all(after)
        return result.load()

    def _count(
        self, limits: tuple[Any, ...], item: Callable[[Any], Any], target: ast.expr, body: Sequence[ast.stmt]
    ) -> None:
        if not 1 <= len(limits) <= 3:
            raise TypeError(f"range takes one to three arguments, got {len(limits)}")
        b, counter = self._b, Variable(self._b, keeps_bounds=False)
        start, stop, step = map(word, (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3])
        if bounds(step) == (0, 0):
            raise TypeError("the step of a range is 0")
        least = min(bounds(start)[0], bounds(stop)[0] + 1) if bounds(step)[0] < 0 else bounds(start)[0]
        most = max(bounds(start)[1], bounds(stop)[1] - 1) if bounds(step)[0] < 0 else bounds(stop)[1] - 1
        counter.store(start)

        def goes_on() -> ir.Value:
            upwards, downwards = (b.icmp_signed(sign, counter.load(), stop) for sign in "<>")
            rises, falls = (b.icmp_signed(sign, step, INT(0)) for sign in "><")
            return b.zext(b.select(rises, upwards, b.and_(falls, downwards)), INT)

        def turn() -> None:
            self._assign(target, item(bounded(counter.load(), least, max(least, most))))
            counter.store(b.add(counter.load(), step))
            self._statements(body)

        self._loop(goes_on, turn)

    def _loop(self, condition: Callable[[], Any], turn: Callable[[], None]) -> None:
        head, body, end = (self._b.append_basic_block() for _ in range(3))
        self._go_on_at(head)
        goes_on = condition()
        self._b.cbranch(truth(self._b, goes_on), body, end)
        self._b.position_at_end(body)
        is_endless = is_constant(goes_on) and goes_on
        self._loops.append(_Loop(head, end, [] if is_endless else [self._assigned]))
        turn()
        self._assigned = _on_all(self._loops.pop().exits)
        self._b.branch(head)
        self._b.position_at_end(end)

    def _go_on_at(self, block: ir.Block) -> None:
        self._b.branch(block)
        self._b.position_at_end(block)

    def _leave_for(self, block: ir.Block) -> None:
        """What follows goes into a block that nothing reaches."""
        self._b.branch(block)
        self._b.position_at_end(self._b.append_basic_block())
        self._assigned = None
