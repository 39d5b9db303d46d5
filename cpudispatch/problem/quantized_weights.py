"""`QuantizedWeights`: a matrix in a block format."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.arguments import as_shape
from ..base.pickles import remake
from ..errors import ArgumentError, ArgumentTypeError
from .block_format import BlockFormat

_ALIGNMENT = 64


class QuantizedWeights:
    """A matrix `(out, features)` of 4-bit or 8-bit codes. It cannot be changed, so layers share its memory.

    A weight is `(code - zero point) * scale`. `codes` has a row of bytes for each output, with the earlier of
    two 4-bit codes in the lower half. `scales` and `zero_points` are `(out, blocks)`. Without zero points the
    middle code, 8 or 128, stands for zero. `accuracy_level` is that of `quantize_weights`.

    >>> QuantizedWeights((1, 2), [[0x9A]], [[0.5]]).dequantize()
    array([[1. , 0.5]], dtype=float32)
    """

    shape: tuple[int, ...]
    blocks: BlockFormat
    stored: np.ndarray  # the bytes, as `blocks` lays them out

    def __init__(
        self,
        shape: Any,
        codes: Any,
        scales: Any,
        zero_points: Any = None,
        *,
        bits: int = 4,
        block: int = 32,
        accuracy_level: int = 0,
    ) -> None:
        shape, plain = as_shape(shape, "shape"), BlockFormat(bits, block, accuracy_level=accuracy_level)
        if len(shape) != 2:
            raise ArgumentError(f"shape must be (out, features), got {shape}")
        by_block, single = (shape[0], -(-shape[1] // plain.block)), np.dtype(np.float32)
        codes = arrays.converted(codes, "codes", (shape[0], -(-shape[1] * bits // 8)), np.dtype(np.uint8))
        scales = arrays.converted(scales, "scales", by_block, single)
        if zero_points is not None:
            zero_points = arrays.converted(zero_points, "zero_points", by_block, single)
        blocks = narrowest_format(plain, scales, zero_points)
        vars(self).update(vars(self.storing(blocks, shape, codes, scales, zero_points)))

    @staticmethod
    def storing(blocks: BlockFormat, shape: tuple[int, ...], *parts: Any) -> "QuantizedWeights":
        """From codes, scales and zero points that have been checked, and that this format holds."""
        data = allocate(blocks, shape)
        blocks.store(data, *parts)
        return QuantizedWeights.of(blocks, shape, data)

    @staticmethod
    def of(blocks: BlockFormat, shape: tuple[int, ...], data: np.ndarray) -> "QuantizedWeights":
        """The weights whose bytes these are."""
        weights = object.__new__(QuantizedWeights)
        data.flags.writeable = False
        vars(weights).update(shape=shape, blocks=blocks, stored=data)
        return weights

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"quantized weights cannot be changed, so {name} cannot be set")

    @property
    def bits(self) -> int:
        return self.blocks.bits

    @property
    def block(self) -> int:
        return self.blocks.block

    @property
    def format(self) -> str:
        """What a node for these weights has as its `weight_blocks`."""
        return str(self.blocks)

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes

    def dequantize(self) -> np.ndarray:
        """Return the weights as float32."""
        return self.blocks.dequantize(self.stored, self.shape)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise ArgumentTypeError(
            "quantized weights are for linear and for a prepared matrix product; dequantize() gives an array"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        parts = zip(
            ("codes", "scales", "zero_points"), self.blocks.parts(self.stored, self.shape), strict=True
        )
        options = {"bits": self.bits, "block": self.block, "accuracy_level": self.blocks.accuracy_level}
        return remake, (None, "QuantizedWeights", {"shape": self.shape, **dict(parts), **options})

    def __repr__(self) -> str:
        return f"<QuantizedWeights {self.shape} {self.format}, {self.nbytes:,} bytes>"


def narrowest_format(plain: BlockFormat, scales: np.ndarray, zeros: np.ndarray | None) -> BlockFormat:
    """The types that hold these float32 exactly. A model trained in 16 bits often has such scales."""
    zero_type, scale_type = None, "bfloat16"
    if zeros is not None and (zeros != plain.middle).any():
        zero_type = "uint8" if (zeros == zeros.round().clip(0, 2 * plain.middle - 1)).all() else "float32"
    if (scales.view(np.uint32) & 0xFFFF).any():
        with np.errstate(all="ignore"):
            scale_type = "float16" if (scales.astype(np.float16) == scales).all() else "float32"
    return replace(plain, zero_type=zero_type, scale_type=scale_type)


def allocate(blocks: BlockFormat, shape: tuple[int, ...]) -> np.ndarray:
    stored = blocks.stored_shape(shape)
    raw = capacity.allocate(math.prod(stored) + _ALIGNMENT, f"quantized weights of shape {shape}")
    return np.ndarray(stored, np.uint8, raw, -raw.ctypes.data % _ALIGNMENT)
