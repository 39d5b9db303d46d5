"""Random drivers against Python. For a long run: `python random_drivers.py FIRST_SEED COUNT`."""

import ast
import ctypes
import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cpudispatch.compile import compiler, translator
from cpudispatch.compile.drivers import fields, helper
from cpudispatch.machine.isa import ISAS

RECORD = fields("result", cells=(np.int64, 4))
EDGES = [63, 64, 65, 255, 2**31, -(2**31), 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
OPERATORS = "+ - * // % & | ^ >> + - &".split()
COMPARISONS = "< <= > >= == !=".split()


class Writer:
    """Writes a helper and a driver. Now and then it slips, and writes what has to be refused."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.can_call = False

    def slips(self):
        return self.random.random() < 0.06

    def number(self, depth):
        pick = self.random.choice
        if depth <= 0:
            if self.random.random() < 0.7:
                return pick(self.names)
            return f"({pick(EDGES) if self.slips() else pick([-7, -3, -2, -1, 1, 2, 3, 5, 8, True])})"
        a, b, c = (self.number(depth - self.random.randint(1, 2)) for _ in range(3))
        index = (
            b if self.slips() else pick([f"{b} % 3", f"{b} % -3", f"{b} % 6 - 3", f"{b} & 1", f"{b} < {c}"])
        )
        count = b if self.slips() else pick([f"{b} % 9", f"{b} & 63", f"min(max({b}, 0), 40)"])
        cell = f"record.cells[{b} % 8 - 4]"
        forms = [
            *[f"{a} {pick(OPERATORS)} {b}"] * 6,
            f"{pick(['-', '~', 'not '])}{a}",
            f"{a} {pick(COMPARISONS)} {b}",
            f"{a} {pick(COMPARISONS)} {b} {pick(COMPARISONS)} {c}",
            f"{a} {pick(['and', 'or'])} {b} {pick(['and', 'or'])} {c}",
            f"{a} if {b} else {c}",
            f"{pick(['min', 'max'])}({a}, *({b}, {c}))",
            f"{pick(['abs', 'bool', 'int'])}({a})",
            f"divmod({a}, {b})[{pick([0, 1, -1])}]",
            f"({a}, {c}, 5)[{index}]",
            f"TABLE[{pick(['1:', ':3', '::-1'])}][{index}]",
            f"{a} << ({count})",
            f"{a} >> abs({b})",
            f"int({cell})",
        ]
        if self.can_call:
            forms += [f"inner(record, {a}, {b})", f"inner(record, y={a}, x={b})", f"inner(record, {a})"]
        return f"({pick(forms)})"

    def block(self, depth, in_loop=False):
        """Names that a block assigns are forgotten after it, unless the writer slips."""
        before = list(self.names)
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        if not self.slips():
            self.names = before
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        pick, (a, b) = self.random.choice, (self.number(2) for _ in range(2))
        old, new = pick(self.names), pick("xyabcd")
        match pick(
            ["set", "swap", "update", "store", "leave"] + ["if", "range", "each", "while"] * (depth > 0)
        ):
            case "set":
                self.names.append(new)
                return [f"{new} = {a}"]
            case "swap":
                self.names.append(new)
                return [f"{new}, {old} = {old}, {a}"]
            case "update":
                return [f"{old} {pick(OPERATORS)}= {a}"]
            case "store":
                return [f"record.cells[{a} % -4] {pick(['=', '^='])} {b}"]
            case "leave":
                ways = ["return" if self.slips() else f"return {b}", *["break", "continue"] * in_loop]
                return [f"if {a}:", f"    {pick(ways)}"]
            case "if":
                return [f"if {a}:", *self.block(depth - 1, in_loop), "else:", *self.block(depth - 1, in_loop)]
            case "while":
                turns = f"turns{depth}"
                head = [f"{turns} = 0", f"while {pick([a, True])}:", f"    {turns} += 1"]
                return [*head, f"    if {turns} > 4: break", *self.block(depth - 1, True)]
            case kind:
                limits = pick(
                    [f"{a} % 5", f"{a} % 9 - 4, {b} % 7, {pick([1, 2, -1, -3, f'{old} % 5 - 2 or 1'])}"]
                )
                over = (
                    f"range({limits})" if kind == "range" else pick([f"({a}, {b})", "TABLE", "record.cells"])
                )
                before, self.names = self.names, [*self.names, new]
                body = self.block(depth - 1, True)
                self.names = self.names if self.slips() else before
                return [f"for {new} in {over}:", *body]

    def function(self, head):
        self.names = ["x", "y"]
        body = [f"    {line}" for _ in range(2) for line in self.statement(2, False)]
        return [head, *body, "    pass" if self.slips() else f"    return {self.number(2)}"]

    def module(self):
        lines = ["TABLE = (2, -3, 5, 7)", *self.function("def inner(record, x, y=3):")]
        self.can_call = True
        lines += self.function("def outer(record, x, y):")
        return "\n".join([*lines, "def driver(record, x, y):", "    record.result = outer(record, x, y)", ""])


def fitting(value):
    if not -(2**63) <= value < 2**63:
        raise OverflowError
    return value


class Watched(ast.NodeTransformer):
    """Makes Python raise when a result does not fit in 64 bits."""

    def visit_BinOp(self, node):
        return ast.Call(ast.Name("fitting", ast.Load()), [self.generic_visit(node)], [])

    visit_UnaryOp = visit_BinOp

    def visit_Call(self, node):
        return self.visit_BinOp(node) if node.func.id == "abs" else self.generic_visit(node)

    def visit_AugAssign(self, node):
        check = ast.parse(f"fitting({node.target.id})").body if isinstance(node.target, ast.Name) else []
        return [self.generic_visit(node), *check]


def compare(seed, folder):
    """The number of calls that were compared, or None if the driver was refused."""
    text, path = Writer(seed).module(), Path(folder) / f"driver_{seed}.py"
    path.write_text(text)
    ours, python = {}, {"fitting": fitting, "divmod": lambda x, y: (fitting(x // y), x % y)}
    exec(compile(text, path, "exec"), ours)
    exec(compile(ast.fix_missing_locations(Watched().visit(ast.parse(text))), path, "exec"), python)
    helper(ours["inner"]), helper(ours["outer"])
    isa, name = ISAS["uni"], f"random_driver_{seed}"
    try:
        ir = translator.to_ir(ours["driver"], isa, (RECORD, None, None), name)
    except TypeError:
        return None
    code = compiler._linker.link(name, compiler._emit(ir, isa))  # which keeps it out of the cache
    run, rng, compared = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.address), random.Random(seed), 0
    for _ in range(60):
        x, y, *cells = (rng.choice(EDGES) if rng.random() < 0.1 else rng.randint(-9, 9) for _ in range(6))
        expected, found = SimpleNamespace(cells=list(cells)), np.array((0, cells), RECORD)
        run(found.ctypes.data, x, y)
        try:
            python["driver"](expected, x, y)
        except (OverflowError, ZeroDivisionError, ValueError):  # any other error should have been refused
            continue
        assert (found["result"], list(found["cells"])) == (expected.result, expected.cells), (
            text,
            x,
            y,
            cells,
        )
        compared += 1
    return compared


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        counts = [compare(seed, folder) for seed in range(first, first + count)]
    print(f"{counts.count(None)} of {count} drivers refused; {sum(filter(None, counts))} calls agree")
