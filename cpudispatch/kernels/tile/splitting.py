"""When 8-bit inputs are split for `pmaddubsw` (see `outlier_split`), and the drivers' record for that.

A driver splits a block of its input. If too much is set aside, as with evenly spread random bytes, it
multiplies that block as int16 after all. The sums are the same either way.
"""

from typing import Any

import numpy as np

from ...base.symbols import surely_equal
from ...compile.drivers import fields, helper
from ...machine.isa import Isa
from ..operands import Operands, is_given
from .dots import Dot, Pairs, has_pmaddubsw
from .outlier_split import UNIT, split_outliers

# `kernel` is 0 if nothing is split.
SPLITTING = fields("kernel zero")

_MIN_DEPTH = 64
_MIN_COLUMNS = 64  # that share the cost of splitting
_ELEMENTS_PER_PAIR_ASIDE = 24  # with fewer, int16 is faster
_ZERO = np.zeros(1, np.uint8)


def may_split(isa: Isa, dot: Dot, weight_dtype: np.dtype, depth: int, columns: int) -> bool:
    """Whether it can pay, for runs of this depth that meet so many columns of widened panels."""
    suits = isa.has_fma and has_pmaddubsw(isa) and dot == Pairs(False) and weight_dtype == np.int8
    return suits and surely_equal(depth % UNIT, 0) and depth >= _MIN_DEPTH and columns >= _MIN_COLUMNS


def splitting(isa: Isa, dtype: np.dtype, stored: np.dtype, operands: Operands) -> dict[str, Any]:
    """The `SPLITTING` record for an input of this type, which may have been widened."""
    zero = operands.quantization.input_zero_point
    return {"kernel": split_outliers(isa, np.int32, dtype, stored), "zero": zero if is_given(zero) else _ZERO}


@helper
def are_few(pairs_aside: int, elements: int) -> bool:
    return pairs_aside * _ELEMENTS_PER_PAIR_ASIDE <= elements
