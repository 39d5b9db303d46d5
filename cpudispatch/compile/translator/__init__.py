"""Translates a driver from Python's syntax tree to LLVM IR.

A driver only computes addresses, so a small part of Python serves: 64-bit integers, tuples, records and
pointers; assignments, `if`, `while` and `for`; calls of helpers, which are inlined. Numba compiles that
too, but takes more than ten times as long, and a first call would wait for it.

What is accepted gives Python's result whenever Python has one and every integer on the way fits in 64 bits.
All else is refused with a `TypeError` if the source shows it, and so is a tuple's index or a left shift whose
range the source does not show. What only a run can show goes as in NumPy: sums and products wrap, a divisor
of 0 gives 0, and a negative right shift gives the sign. A `range` with a step of 0 is empty. An index into
memory is not checked.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from ...base.locking import LOCK
from ...machine.isa import Isa
from ..compiler import target_machine
from .functions import inline
from .syntax import keep_source as keep_source
from .values import INT, Addressed


def to_ir(function: Callable[..., Any], isa: Isa, parameters: tuple[np.dtype | None, ...], name: str) -> str:
    """A module that defines `function` as the C function `name`, which returns nothing."""
    with LOCK:
        module = ir.Module()
        target = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT] * len(parameters)), name)
        b = ir.IRBuilder(target.append_basic_block())
        pairs = zip(target.args, parameters, strict=True)
        arguments = [word if layout is None else Addressed(word, layout) for word, layout in pairs]
        if inline(b, function, arguments, {}) is not None:
            raise TypeError(f"a driver cannot return a value, but {function.__name__} does")
        b.ret_void()
        # Otherwise a loop could become a call of memset, which cached code cannot reach.
        return _optimized(str(module).replace(")\n{", ') nounwind "no-builtins"\n{', 1), isa)


def _optimized(text: str, isa: Isa) -> str:
    import llvmlite.binding as llvm

    machine = target_machine(isa)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return str(module)
