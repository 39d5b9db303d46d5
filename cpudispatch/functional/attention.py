"""`attention`. Views are read where they lie, by their strides."""

from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.dtypes import as_dtype, result_dtype, sum_dtype
from ..dispatch.primitive import Runner
from ..dispatch.ranking import Name
from ..dispatch.selection import demand_impl
from ..kernels.family import Strides
from ..problem import AttentionNode
from .calls import remember

_Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype]  # an array's shape, strides and type


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    impl: Name | None = None,
    out: Any = None,
) -> np.ndarray:
    """Return `softmax(scale * q @ k.T + mask) @ v`, without ever holding the scores.

    Shapes and meanings are those of PyTorch's `scaled_dot_product_attention` with `enable_gqa=True`:
    `(..., heads, tokens, size)`, where the heads of `k` and `v` divide those of `q`. The mask broadcasts to
    `(..., heads, queries, keys)`. It is added, or is True where a query sees a key. With `causal`, query
    `i` sees the keys up to `i`. A query that sees no key gives zeros. `scale` is `1 / sqrt(size)` by default.

    >>> keys, values = np.float32([[1, 0], [1, 0]]), np.float32([[2], [4]])
    >>> attention(keys, keys, values, causal=True)
    array([[2.],
           [3.]], dtype=float32)
    """
    given = [arrays.as_array(q, "q"), arrays.as_array(k, "k"), arrays.as_array(v, "v")]
    if mask is not None:
        given.append(arrays.as_array(mask, "mask"))
    runner, conversions, shortcut = _call(
        (tuple([(x.shape, x.strides, x.dtype) for x in given]),), (causal, scale, impl)
    )
    for index, dtype in conversions:
        with np.errstate(over="ignore"):  # a mask's lowest number may become -inf, which means the same
            given[index] = capacity.contiguous(given[index], dtype, "an operand")
    if shortcut is not None:
        y = runner.new_output() if out is None else out
        if shortcut(y, *given):
            return y
    return runner.run(out, *given)


@remember
def _call(
    layouts: tuple[_Layout, ...], causal: bool, scale: float | None, impl: Name | None
) -> tuple[Runner, list[tuple[int, np.dtype]], Any]:
    """The runner, the operands that it needs as dense copies of another type, and its shortcut."""
    shapes, strides, given = zip(*layouts, strict=True)
    names = ("q", "k", "v", "mask")
    q, k, v, *mask = (
        as_dtype(dtype, f"the type of {name}") for dtype, name in zip(given, names, strict=False)
    )
    kv = k if k == v else result_dtype(k, v)
    work = sum_dtype(q, kv)
    mask = [work if dtype.kind == "f" and dtype.itemsize > work.itemsize else dtype for dtype in mask]
    masking = {"mask_shape": shapes[3], "mask_dtype": mask[0]} if mask else {}
    node = AttentionNode(*shapes[:3], **masking, causal=causal, scale=scale, dtype=q, kv_dtype=kv)
    conversions = [(i, dtype) for i, dtype in enumerate((q, kv, kv, *mask)) if dtype != given[i]]
    kept = dict(zip(node.operands, strides, strict=True))
    for index, _ in conversions:
        kept[list(kept)[index]] = None
    runner = Runner(demand_impl(node, impl), None, strides=Strides(**kept))
    return runner, conversions, runner.shortcut()
