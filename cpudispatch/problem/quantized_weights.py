"""`QuantizedWeights`, and `quantize_weights`, which rounds floats to them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..base import arrays, capacity
from ..base.arguments import as_bool, as_shape
from ..base.dtypes import is_bfloat16
from ..base.pickles import remake
from ..errors import ArgumentError, ArgumentTypeError
from .block_format import PANEL, BlockFormat, packed

_ALIGNMENT = 64
_ELEMENTS_AT_ONCE = 1 << 17  # which bounds the quantizer's temporaries, and keeps them in cache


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
        data = _allocate(blocks, shape)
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


def quantize_weights(
    w: Any, bits: int = 4, block: int = 32, *, zero_points: bool = True, accuracy_level: int = 0
) -> QuantizedWeights:
    """Round `(out, features)` weights to 4 or 8 bits, with a scale for each `block` features of an output.

    Each weight moves by at most half of its block's step. Without `zero_points` the steps are a little larger
    and products a little faster. `accuracy_level` is ONNX Runtime's: 4 lets a product round its input to 8
    bits, and 2 or 3 to 16.

    >>> w4 = quantize_weights(np.ones((64, 128), "float32"))
    >>> w4.shape, w4.nbytes
    ((64, 128), 4864)
    """
    zero_type = "uint8" if as_bool(zero_points, "zero_points") else None
    return quantized(w, BlockFormat(bits, block, zero_type, accuracy_level=accuracy_level))


def quantized(w: Any, blocks: BlockFormat) -> QuantizedWeights:
    """Floats, rounded to this format."""
    w = arrays.as_array(w, "w")
    if w.ndim != 2:
        raise ArgumentError(f"w must be (out, features), got shape {w.shape}")
    if not (w.dtype.kind in "fiu" or is_bfloat16(w.dtype)):
        raise ArgumentTypeError(f"w must hold real numbers, got {w.dtype}")
    data = _allocate(blocks, w.shape)
    step = max(1, _ELEMENTS_AT_ONCE // (PANEL * max(1, w.shape[1])))
    for first in range(0, len(data) if w.size else 0, step):
        with np.errstate(all="ignore"):
            parts = _round(w[first * PANEL : (first + step) * PANEL].astype(np.float32), blocks)
        blocks.store(data[first : first + step], *parts)
    return QuantizedWeights.of(blocks, w.shape, data)


def _round(w: np.ndarray, blocks: BlockFormat) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    (outputs, features), middle, top = w.shape, blocks.middle, 2 * blocks.middle - 1
    size = min(blocks.block, features)
    # With the blocks along the last axis, NumPy works in long runs.
    values = np.pad(w, ((0, 0), (0, -features % size))).reshape(-1, size).T.copy()
    low, high = values.min(0, initial=0), values.max(0, initial=0)
    if blocks.zero_type:
        scales = _rounded_up((high - low) / top, blocks.scale_type)
    else:  # there is one more code below zero than above, and the scale's sign gives it to the longer side
        longer, shorter = np.maximum(high, -low), np.minimum(high, -low)
        scales = _rounded_up(np.maximum(longer / middle, shorter / (middle - 0.5)), blocks.scale_type)
        scales = np.where(high > -low, -scales, scales)
    if not np.isfinite(scales).all():
        raise ArgumentError(f"w must be finite, and within the range of {blocks.scale_type}, to be quantized")
    divisors = np.where(scales == 0, 1, scales)
    zeros = np.rint(-low / divisors).clip(0, top) if blocks.zero_type else np.float32(middle)
    codes = (np.rint(values / divisors) + zeros).clip(0, top).astype(np.uint8).T.reshape(outputs, -1)
    by_block = zeros.reshape(outputs, -1) if blocks.zero_type else None
    return packed(codes, blocks.bits), scales.reshape(outputs, -1), by_block


def _rounded_up(scales: np.ndarray, scale_type: str) -> np.ndarray:
    """Scales that are not negative, as the nearest that this type holds and that are no smaller."""
    scales = np.abs(scales)
    if scale_type == "bfloat16":
        return (scales.view(np.uint32) + 0xFFFF & 0xFFFF0000).view(np.float32)
    narrow = scales.astype(scale_type)
    return np.where(narrow < scales, np.nextafter(narrow, np.inf), narrow).astype(np.float32)


def narrowest_format(plain: BlockFormat, scales: np.ndarray, zeros: np.ndarray | None) -> BlockFormat:
    """The types that hold these float32 exactly. A model trained in 16 bits often has such scales."""
    zero_type, scale_type = None, "bfloat16"
    if zeros is not None and (zeros != plain.middle).any():
        zero_type = "uint8" if (zeros == zeros.round().clip(0, 2 * plain.middle - 1)).all() else "float32"
    if (scales.view(np.uint32) & 0xFFFF).any():
        with np.errstate(all="ignore"):
            scale_type = "float16" if (scales.astype(np.float16) == scales).all() else "float32"
    return replace(plain, zero_type=zero_type, scale_type=scale_type)


def _allocate(blocks: BlockFormat, shape: tuple[int, ...]) -> np.ndarray:
    stored = blocks.stored_shape(shape)
    raw = capacity.allocate(math.prod(stored) + _ALIGNMENT, f"quantized weights of shape {shape}")
    return np.ndarray(stored, np.uint8, raw, -raw.ctypes.data % _ALIGNMENT)
