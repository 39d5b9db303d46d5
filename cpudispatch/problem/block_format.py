"""Block-quantized weights: what describes them, as a record and as text, and how their bytes lie.

Each `block` neighbouring weights of one output share a scale and a zero point, and a weight is
`(code - zero point) * scale`. Without zero points the middle code, 8 or 128, stands for zero.

There is one layout for every instruction set, so kernels read the weights where they lie. A *panel* is 16
outputs. For each *span* of the depth it has a record: the codes, in 32-bit *packs* with one for each output
side by side, then 16 scales, then perhaps 16 zero points. A span is a block, or an equal part of a long one.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..base.arguments import MAX_ELEMENTS, as_int
from ..errors import ArgumentError, ArgumentTypeError

PANEL = 16
MIN_BLOCK = 16
_MAX_SPAN = 128  # so many products of bytes stay below 2**22, which the kernels rely on

# NumPy has no bfloat16, so such a scale is held as the upper half of its float32.
SCALE_TYPES = {
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
_TEXT = re.compile(
    r"(int|uint|offset)([48])_block([0-9]{1,18})(?:_(float16|float32))?(?:_level([1-4]))?", re.ASCII
)
_ZERO_TYPES = {"int": None, "uint": "uint8", "offset": "float32"}


@dataclass(frozen=True)
class BlockFormat:
    """Its text is like "uint4_block32_float32_level4".

    That begins with "int" for no zero points, "uint" for integers or "offset" for floats. The scales' type is
    left out if it is bfloat16, and the accuracy level if it is 0.
    """

    bits: int
    block: int
    zero_type: str | None = None
    scale_type: str = "bfloat16"
    accuracy_level: int = 0  # as in ONNX Runtime: 2 and 3 let inputs be rounded to 16 bits, and 4 to 8

    def __post_init__(self) -> None:
        for name, low, high in (("bits", 4, 8), ("block", MIN_BLOCK, MAX_ELEMENTS), ("accuracy_level", 0, 4)):
            vars(self)[name] = as_int(getattr(self, name), name, low, high)
        if self.bits not in (4, 8):
            raise ArgumentError(f"bits must be 4 or 8, got {self.bits}")
        if self.block % MIN_BLOCK:
            raise ArgumentError(f"block must be a multiple of {MIN_BLOCK}, got {self.block}")

    @staticmethod
    def parse(text: Any) -> "BlockFormat":
        if not isinstance(text, str):
            raise ArgumentTypeError(f"weight_blocks must be the format of quantized weights, got {text!r}")
        if not (match := _TEXT.fullmatch(text)):
            raise ArgumentError(f"weight_blocks must be a format such as 'uint4_block32', got {text!r}")
        kind, bits, block, scale_type, level = match.groups()
        return BlockFormat(
            int(bits), int(block), _ZERO_TYPES[kind], scale_type or "bfloat16", int(level or 0)
        )

    def __str__(self) -> str:
        kind = next(name for name, zero_type in _ZERO_TYPES.items() if zero_type == self.zero_type)
        words = [f"{kind}{self.bits}", f"block{self.block}"]
        words += [self.scale_type] * (self.scale_type != "bfloat16")
        words += [f"level{self.accuracy_level}"] * (self.accuracy_level > 0)
        return "_".join(words)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def span(self) -> int:
        return math.gcd(self.block, _MAX_SPAN)

    @property
    def packs(self) -> int:
        """In a span of one output."""
        return self.span * self.bits // 32

    @cached_property
    def record(self) -> np.dtype:
        parts = [("codes", "<u4", (self.packs, PANEL)), ("scales", SCALE_TYPES[self.scale_type], (PANEL,))]
        return np.dtype(parts + [("zeros", self.zero_type, (PANEL,))] * (self.zero_type is not None))

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Of the bytes of `(out, features)` weights: panels, spans, and a record."""
        return -(-shape[0] // PANEL), -(-shape[1] // self.span), self.record.itemsize

    # Between the layout and plain arrays. These have a row for each output: the codes as bytes, the earlier
    # of two in the lower bits, and the scales and zero points of its blocks.

    def store(self, data: np.ndarray, codes: np.ndarray, scales: np.ndarray, zeros: Any) -> None:
        """Fill `data`. The scales are float32, with values that their type holds."""
        records = data.view(self.record)[..., 0]
        panels, spans = records.shape
        packs = _filled(codes, (panels * PANEL, spans * self.packs * 4)).view("<u4")
        records["codes"] = packs.reshape(panels, PANEL, spans, self.packs).transpose(0, 2, 3, 1)
        block_of = np.arange(spans) * self.span // self.block
        narrow = scales.view(np.uint32) >> 16 if self.scale_type == "bfloat16" else scales
        for name, values in (("scales", narrow), ("zeros", zeros)):
            if name in (records.dtype.names or ()):
                by_span = _filled(values[:, block_of], (panels * PANEL, spans))
                records[name] = by_span.reshape(panels, PANEL, spans).mT

    def parts(self, data: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, Any]:
        """The codes, scales and zero points (or None) that `store` was given."""
        records, (outputs, features) = data.view(self.record)[..., 0], shape
        rows, spans = len(records) * PANEL, records.shape[1]

        def by_block(name: str) -> np.ndarray:
            return records[name].mT.reshape(rows, spans)[:outputs, :: self.block // self.span].copy()

        packs = records["codes"].transpose(0, 3, 1, 2).copy().reshape(rows, spans * self.packs)
        scales = by_block("scales")
        if self.scale_type == "bfloat16":
            scales = (scales.astype(np.uint32) << 16).view(np.float32)
        codes = packs.view(np.uint8)[:outputs, : -(-features * self.bits // 8)]
        return codes, scales.astype(np.float32), by_block("zeros") if self.zero_type else None

    def dequantize(self, data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        codes, scales, zeros = self.parts(data, shape)
        block_of = np.arange(shape[1]) // self.block
        weights = unpacked(codes, self.bits)[:, : shape[1]].astype(np.float32)
        weights -= self.middle if zeros is None else zeros[:, block_of]
        with np.errstate(all="ignore"):
            weights *= scales[:, block_of]
        return weights


def unpacked(codes: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each code, from bytes that hold several along the last axis."""
    parts = [codes >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*codes.shape[:-1], codes.shape[-1] * len(parts))


def packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpacked`, for a matrix."""
    if bits == 8:
        return codes
    even = _filled(codes, (len(codes), codes.shape[1] + codes.shape[1] % 2))
    return even[:, ::2] | even[:, 1::2] << 4


def _filled(matrix: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A dense matrix of this shape, cut or filled up with zeros."""
    if matrix.shape == shape:
        return np.ascontiguousarray(matrix)
    result = np.zeros(shape, matrix.dtype)
    result[: len(matrix), : matrix.shape[1]] = matrix[:, : shape[1]]
    return result
