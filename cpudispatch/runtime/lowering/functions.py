"""Walks the statements and expressions of one function, and writes their code where the builder stands."""

import ast
import builtins
import inspect
from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .operations import OPERATIONS
from .syntax import definition_of
from .values import INT, Variable, View, items, truth, word


def inline(b: ir.IRBuilder, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Write a call's code, and return its result."""
    bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    bound.apply_defaults()
    return _Function(b, function).write(bound.arguments)


class _Function:
    def __init__(self, b: ir.IRBuilder, function: Any) -> None:
        self._b, self._function = b, function
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        enclosing = {name: cell.cell_contents for name, cell in cells}
        self._outer = ChainMap(enclosing, function.__globals__, vars(builtins))
        self._locals: dict[str, Variable] = defaultdict(lambda: Variable(b))
        self._result, self._exit = Variable(b), b.append_basic_block()
        self._loops: list[tuple[ir.Block, ir.Block]] = []  # where `continue` and `break` lead

    def write(self, arguments: dict[str, Any]) -> Any:
        for name, value in arguments.items():
            self._locals[name].store(value)
        self._statements(definition_of(self._function).body)
        self._go_on_at(self._exit)
        return self._result.load()

    def _statements(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._statement(statement)
            except TypeError as error:
                error.add_note(f"in {self._function.__name__}, line {statement.lineno}")
                raise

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
            case ast.For(target, ast.Call(ast.Name("range"), limits), body, []):
                self._count(self._values(limits), lambda index: index, target, body)
            case ast.For(target, sequence, body, []):
                each = items(self._b, self._value(sequence))
                self._count((len(each),), lambda index: self._item(each, index), target, body)
            case ast.Return(value):
                self._result.store(value and self._value(value))
                self._leave_for(self._exit)
            case ast.Continue() | ast.Break():
                self._leave_for(self._loops[-1][isinstance(statement, ast.Break)])
            case ast.Pass():
                pass
            case _:
                raise TypeError(f"a driver cannot have `{ast.unparse(statement).splitlines()[0]}`")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name("_"):
                pass
            case ast.Name(name):
                self._locals[name].store(value)
            case ast.Tuple(targets):
                for each, item in zip(targets, items(self._b, value), strict=True):
                    self._assign(each, item)
            case _:
                self._place(target).store(self._b, value)

    def _place(self, target: ast.expr) -> View:
        match target:
            case ast.Attribute(owner, name) if isinstance(record := self._value(owner), View):
                return record.field(self._b, name)
            case ast.Subscript(owner, index) if isinstance(array := self._value(owner), View):
                return array.element(self._b, self._value(index))
        raise TypeError(f"a driver cannot assign to `{ast.unparse(target)}`")

    def _value(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._locals:
                return self._locals[name].load()
            case ast.Name(name) if name in self._outer and name not in self._function.__code__.co_varnames:
                return self._outer[name]
            case ast.Tuple(elements):
                return self._values(elements)
            case ast.Attribute(owner, name):
                found = self._value(owner)
                return (
                    found.field(self._b, name).load(self._b)
                    if isinstance(found, View)
                    else getattr(found, name)
                )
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
            case ast.Call(callee, arguments, keywords):
                function, values = self._value(callee), self._values(arguments)
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                if function in OPERATIONS:
                    return OPERATIONS[function](self._b, *values, **named)
                if getattr(function, "helper", None) is function:
                    return inline(self._b, function, values, named)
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
        return OPERATIONS[type(operator)](self._b, *operands)

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, View):
            return owner.element(self._b, index).load(self._b)
        if not isinstance(index, ir.Value):
            return owner[index]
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
        result = Variable(self._b)
        with self._b.if_else(truth(self._b, condition)) as branches:
            for branch, side in zip(branches, sides, strict=True):
                with branch:
                    result.store(side())
        return result.load()

    def _count(
        self, limits: tuple[Any, ...], item: Callable[[Any], Any], target: ast.expr, body: Sequence[ast.stmt]
    ) -> None:
        b, counter = self._b, Variable(self._b)
        start, stop, step = map(word, (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3])
        counter.store(start)

        def goes_on() -> ir.Value:
            upwards, downwards = (b.icmp_signed(sign, counter.load(), stop) for sign in "<>")
            rises, falls = (b.icmp_signed(sign, step, INT(0)) for sign in "><")
            return b.zext(b.select(rises, upwards, b.and_(falls, downwards)), INT)

        def turn() -> None:
            self._assign(target, item(counter.load()))
            counter.store(b.add(counter.load(), step))
            self._statements(body)

        self._loop(goes_on, turn)

    def _loop(self, condition: Callable[[], Any], turn: Callable[[], None]) -> None:
        head, body, end = (self._b.append_basic_block() for _ in range(3))
        self._go_on_at(head)
        self._b.cbranch(truth(self._b, condition()), body, end)
        self._b.position_at_end(body)
        self._loops.append((head, end))
        turn()
        self._loops.pop()
        self._b.branch(head)
        self._b.position_at_end(end)

    def _go_on_at(self, block: ir.Block) -> None:
        self._b.branch(block)
        self._b.position_at_end(block)

    def _leave_for(self, block: ir.Block) -> None:
        """What follows goes into a block that nothing reaches."""
        self._b.branch(block)
        self._b.position_at_end(self._b.append_basic_block())
