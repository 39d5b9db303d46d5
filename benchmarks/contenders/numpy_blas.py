"""NumPy's `matmul`, and so the BLAS that it was built with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.contenders import Settings, Variant
from benchmarks.problems import Operands, aligned_copy, aligned_empty
from cpudispatch.problem import GemmNode

VERSION = np.__version__


def matmul(node: GemmNode, operands: Operands, settings: Settings) -> Iterator[Variant]:
    right_sides = {"matmul": operands.w}
    if node.is_rhs_constant:
        right_sides["matmul, transposed"] = aligned_copy(operands.w.T).T
    for name, b in right_sides.items():
        call = partial(np.matmul, operands.x, b, out=aligned_empty((node.m, node.n), b.dtype))
        yield Variant(name, call, call, operands.x.max)
