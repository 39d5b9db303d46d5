"""float16 and bfloat16 to float32 and back, rounding to nearest even.

Where the target has no instruction for it, LLVM would call a helper that does not exist in this process,
so the conversion is spelt out in integers.
"""

import numpy as np
from llvmlite import ir

from ..base.dtypes import is_bfloat16
from ..machine.isa import Isa
from .value import INT32, Value

_INT16 = ir.IntType(16)
_FLOAT = ir.FloatType()
_REBIAS = (127 - 15) << 23  # the difference between the two formats' exponent biases, in place
_INFINITY = 0x7F800000


def _choose(condition: Value, a: Value, b: Value) -> Value:
    return Value(a.ir, a.ir.select(condition.raw, a.raw, b.raw))


def widen(bits: Value, dtype: np.dtype, isa: Isa) -> Value:
    """The float32 values of a vector of 16-bit patterns."""
    if is_bfloat16(dtype):
        return (bits.cast("zext", INT32) << 16).cast("bitcast", _FLOAT)
    if isa.has_f16c:
        return bits.cast("bitcast", ir.HalfType()).cast("fpext", _FLOAT)
    bits = bits.cast("zext", INT32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.cast("sitofp", _FLOAT) * 2.0**-24).cast("bitcast", INT32)
    result = _choose(magnitude >= 0x7C00, normal | _INFINITY, _choose(magnitude < 0x400, subnormal, normal))
    return (result | (bits & 0x8000) << 16).cast("bitcast", _FLOAT)


def narrow(x: Value, dtype: np.dtype, isa: Isa) -> Value:
    """The 16-bit patterns nearest to a vector of float32."""
    bits = x.cast("bitcast", INT32)
    if is_bfloat16(dtype):
        rounded = _choose(x.equals(x), bits + (bits >> 16 & 1) + 0x7FFF, bits | 0x400000)
        return (rounded >> 16).cast("trunc", _INT16)
    if isa.has_f16c:
        return x.cast("fptrunc", ir.HalfType()).cast("bitcast", _INT16)
    magnitude = bits & 0x7FFFFFFF
    normal = _round_off(magnitude - _REBIAS, 13)
    # The last bit of 0.5 is worth 2**-24, as float16's smallest step is, so this sum does the rounding.
    subnormal = (magnitude.cast("bitcast", _FLOAT) + 0.5).cast("bitcast", INT32) & 0x7FF
    result = _choose(magnitude < (127 - 14) << 23, subnormal, normal)
    result = _choose(magnitude >= (127 + 16) << 23, bits.like(0x7C00), result)
    result = _choose(magnitude > _INFINITY, bits.like(0x7E00), result)
    return (result | bits >> 16 & 0x8000).cast("trunc", _INT16)


def _round_off(bits: Value, dropped: int) -> Value:
    is_odd = bits >> dropped & 1
    return (bits + is_odd + ((1 << dropped - 1) - 1)) >> dropped
