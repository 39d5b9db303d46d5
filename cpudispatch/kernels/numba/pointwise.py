"""`jit_<isa>_1x1_numba`: a 1×1 layer is a product whose rows are the pixels."""

import math
from typing import Any

import numpy as np

from ...problem import ConvNode
from ..plain.kernel import kernel
from .common import COMPLEX, REAL, TILES, lacks_generated_code, tile_seconds
from .gemm import Array, multiply, panels_for
from .gemm import pack as pack_matrix


def pack(w: Array, panels: Array, vectors: int) -> None:
    """For any convolution. Its taps and channels together are the depth of a product."""
    depth = w.shape[0] * w.shape[1] * w.shape[2]
    rows = panels.reshape(len(panels), depth * panels.shape[4], panels.shape[5])
    pack_matrix(w.reshape(depth * w.shape[3], w.shape[4]), rows, vectors)


def estimate(node: ConvNode, dtype: np.dtype, lanes: int, registers: int, vectors: int) -> float:
    """For any convolution, as a product for each image and group."""
    pixels, outputs = math.prod(node.output_size), node.out_channels // node.groups
    return (
        max(1, node.batch)
        * node.groups
        * tile_seconds(pixels, node.depth, outputs, dtype, lanes, registers, vectors)
    )


# What the convolutions that multiply such panels have in common.
ON_PANELS: dict[str, Any] = {
    "dtypes": REAL + COMPLEX,
    "named_by_flags": True,
    "rank": 3,
    "each_group": True,
    "variants": TILES,
    "pack": pack,
    "packed": panels_for,
    "default": lacks_generated_code,
}


def _decline(node: ConvNode) -> str | None:
    return None if max(node.kernel_size) == 1 else f"needs a 1×1 kernel, got {node.kernel_size}"


@kernel(ConvNode, flags="jit_1x1", when=_decline, estimate=estimate, **ON_PANELS)
def pointwise(
    x: Array, panels: Array, y: Array, stride: Any, bias: Array, bounds: tuple[Any, Any], vectors: int
) -> None:
    """`x` holds only the pixels that are read, so the stride that it asks for is always 1."""
    pixels, real = y.shape[0] * y.shape[1] * y.shape[2], panels.dtype
    a, sums = x.reshape(pixels, x.shape[3]).view(real), y.reshape(pixels, y.shape[3]).view(real)
    rows = panels.reshape(len(panels), panels.shape[4], panels.shape[5])
    multiply(a, rows, sums, bias.view(real), bounds, vectors)
