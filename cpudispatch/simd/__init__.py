"""Explicit vectors inside `numba.njit` functions and kernels. See docs/adding-a-kernel.md.

>>> import numba
>>> import numpy as np
>>> from cpudispatch import simd
>>> @numba.njit
... def dot(a, b):
...     total = simd.zeros(a)
...     for i in range(0, len(a), simd.lanes(a)):
...         total = simd.fma(simd.load(a, i, count=len(a) - i), simd.load(b, i, count=len(a) - i), total)
...     return simd.sum(total)
>>> dot(np.arange(100), np.arange(100))
328350

Importing this package does not import Numba. Using one of its names does.
"""

from typing import Any

from ..base.locking import LOCK as _LOCK

__all__ = [  # noqa: F822 - they come from `__getattr__`
    "abs", "all", "any", "clip", "convert", "fma", "lanes", "load", "max", "maximum", "min", "minimum",
    "prefetch", "splat", "sqrt", "store", "sum", "times_i", "where", "zeros",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _LOCK:
        from ..machine.cpu import usable_isas
        from .namespace import namespace
    return getattr(namespace(usable_isas()[0].vector_bytes), name)


def __dir__() -> list[str]:
    return list(__all__)
