"""The operators that PyTorch is asked to spell in those that we have."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch._decomp import get_decompositions

from . import transformer

aten = torch.ops.aten
_BY_PYTORCH = """
    baddbmm full_like hardsigmoid masked_fill new_full new_ones new_zeros ones ones_like rsub split stack
    zeros zeros_like
"""


def _split_with_sizes(x: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    """By slices. PyTorch's own spelling is in strides, which our tensors do not keep."""
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


DECOMPOSITIONS = {
    **get_decompositions([getattr(aten, name) for name in _BY_PYTORCH.split()]),
    **transformer.DECOMPOSITIONS,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, at) for at in range(x.shape[dim])],
}
