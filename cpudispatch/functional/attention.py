"""`attention`. Views are read where they lie, by their strides."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.dtypes import as_dtype, result_dtype, sum_dtype
from ..base.symbols import Range, Scope, symbol
from ..dispatch.names import Name
from ..dispatch.runner import Runner
from ..dispatch.selection import demand_impl
from ..kernels.family import Strides
from ..problem.attention import AttentionNode, token_range
from .calls import remember

_ANY_STRIDE = Range(-(2**62), 2**62, 0, 0)
_Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype]  # an array's shape, strides and type


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    precision: str | None = None,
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
    runner, conversions = _call(
        (tuple([(x.shape, x.strides, x.dtype) for x in given]),), (causal, scale, precision, impl)
    )
    for index, dtype in conversions:
        with np.errstate(over="ignore"):  # a mask's lowest number may become -inf, which means the same
            given[index] = capacity.contiguous(given[index], dtype, "an operand")
    return runner.run(out, *given)


@remember
def _call(
    layouts: tuple[_Layout, ...], causal: bool, scale: float | None, precision: str | None, impl: Name | None
) -> tuple[Runner, list[tuple[int, np.dtype]]]:
    """The runner, and the operands that it needs as dense copies of another type."""
    shapes, strides, given = zip(*layouts, strict=True)
    names = ("q", "k", "v", "mask")
    q, k, v, *mask = (
        as_dtype(dtype, f"the type of {name}") for dtype, name in zip(given, names, strict=False)
    )
    kv = k if k == v else result_dtype(k, v)
    work = sum_dtype(q, kv)
    mask = [work if dtype.kind == "f" and dtype.itemsize > work.itemsize else dtype for dtype in mask]
    masking = {"mask_shape": shapes[3], "mask_dtype": mask[0]} if mask else {}
    node = AttentionNode(
        *shapes[:3], **masking, causal=causal, scale=scale, dtype=q, kv_dtype=kv, precision=precision
    )
    conversions = [(i, dtype) for i, dtype in enumerate((q, kv, kv, *mask)) if dtype != given[i]]
    # None stands for a dense copy.
    kept = [None if i in dict(conversions) else steps for i, steps in enumerate(strides)]
    kinds = tuple(
        None if steps is None else steps[-1:] == (dtype.itemsize,)
        for steps, dtype in zip(kept, given, strict=True)
    )
    runner = _for_all_sizes((node.typical, kinds), (impl,))
    sizes = [node.queries, node.keys, *(step for steps in kept for step in steps or ())]
    return runner.at(node, sizes), conversions


@remember
def _for_all_sizes(typical: AttentionNode, kinds: tuple[bool | None, ...], impl: Name | None) -> Runner:
    """One program for all numbers of tokens that are like these, and all strides.

    For each operand, `kinds` says whether its last axis is dense, or by None that all of it is.
    """
    chosen = demand_impl(typical, impl)
    with Scope() as scope:

        def declared(known: Range) -> int:
            scope.declare(size := symbol("size"), known)
            return known.lower if known.lower == known.upper else size

        node = typical.with_tokens(*(declared(token_range(n)) for n in (typical.queries, typical.keys)))
        strides = {}
        for (name, (shape, dtype, _)), kind in zip(node.operands.items(), kinds, strict=True):
            if kind is not None:
                steps = [declared(_ANY_STRIDE) for _ in shape]
                strides[name] = (*steps[:-1], dtype.itemsize) if kind else tuple(steps)
        return Runner(replace(chosen, node=node), None, strides=Strides(**strides), symbols=scope.symbols)
