"""Has attention read a cache of 16 or 8 bits as it lies, instead of a float32 copy."""

from __future__ import annotations

from dataclasses import replace

from ...base.dtypes import is_half
from ...base.symbols import surely_equal
from ..attention import Attention
from ..caches import Append
from ..graph import Graph
from ..ops import Op, Reshape
from ..tensors import Tensor


def read_caches_as_stored(graph: Graph) -> None:
    changes: dict[Op, list[Op]] = {}
    for op in graph.ops(Attention):
        k, v = _stored(graph, op.k), _stored(graph, op.v)
        if k and v and k[0].dtype == v[0].dtype:
            changes[op] = [replace(op, k=k[0], v=v[0], k_scales=k[1], v_scales=v[1])]
    graph.rewrite(changes)


def _stored(graph: Graph, tensor: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The elements and the scales that `Cache` decodes this from."""
    shape, scales = tensor.shape, None
    while reshape := graph.producer(tensor, Reshape):
        tensor = reshape.x
    if (product := graph.applying("mul", tensor)) and graph.producer(product.operands[1], Append):
        tensor, scales = product.operands
    cast = graph.applying("cast", tensor)
    append = cast and graph.producer(cast.operands[0], Append)
    if (
        append
        and surely_equal(append.y.shape, shape)
        and (append.y.dtype == "int8" if scales else is_half(append.y.dtype))
    ):
        return append.y, scales
    return None
