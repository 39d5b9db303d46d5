"""`attention`. Views are read where they lie, by their strides."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.dtypes import as_dtype, result_dtype, sum_dtype
from ..base.symbols import Range, Scope
from ..dispatch.names import Name, as_name
from ..dispatch.runner import Runner
from ..dispatch.selection import demand_impl
from ..kernels.operands import Strides
from ..problem.attention import AttentionNode, token_range
from .buckets import for_bucket
from .calls import remember

_FARTHEST = 2**62  # of strides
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
    shapes, _, given = zip(*layouts, strict=True)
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
    types = (q, kv, kv, *mask)
    conversions = [(i, dtype) for i, dtype in enumerate(types) if dtype != given[i]]
    views = {
        name: layout for name, layout, dtype in zip(names, layouts, types, strict=False) if layout[2] == dtype
    }
    ranges = [token_range(node.queries), token_range(node.keys)]
    ranges += [known for name, layout in views.items() for known in _stride_ranges(name, *layout)]

    def make(sizes: list[int], scope: Scope) -> Runner:
        rest = iter(sizes[2:])
        strides = Strides(**{name: tuple(next(rest) for _ in shape) for name, (shape, _, _) in views.items()})
        chosen = replace(demand_impl(node.typical, impl), node=node.with_tokens(*sizes[:2]))
        return Runner(chosen, None, strides=strides, symbols=scope.symbols)

    # All but the numbers of tokens.
    outline = [(*shape[:-2], shape[-1]) for shape in shapes[:3]]
    outline += [(*shape[:-2], *(n == 1 for n in shape[-2:])) for shape in shapes[3:]]
    options = (causal, node.scale, node.precision, impl is None or as_name(impl, "impl"))
    runner = for_bucket((*outline, *types, *views, *options), ranges, make)
    assert runner is not None
    return runner.at(node, [known.value or 0 for known in ranges]), conversions


def _stride_ranges(
    name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> list[Range]:
    """One program serves any strides, apart from those that decide how its kernels read.

    Those are a dense last axis, and the distance between keys or values that have other heads between them.
    """
    fixed = 0
    if strides[-1:] == (dtype.itemsize,):
        fixed = 2 if name in ("k", "v") and strides[-2] > shape[-1] * dtype.itemsize else 1
    free = len(strides) - fixed
    return [
        *(Range(-_FARTHEST, _FARTHEST, 0, step) for step in strides[:free]),
        *(Range(step, step, step, step) for step in strides[free:]),
    ]
