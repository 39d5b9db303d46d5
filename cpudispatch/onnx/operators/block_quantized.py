"""Operators whose weights have a scale for each block of 2-bit, 4-bit or 8-bit codes.

Constant weights that our kernels can read become a block constant, and so stay quantized. Any others are
dequantized by plain operations, which fold where their operands are constant.
"""

from __future__ import annotations

import math

import numpy as np

from ...graph import tables
from ...graph.builder import INT64, GraphBuilder, Span
from ...graph.quantized_weights import block_constant, stored_shape
from ...graph.tensors import Shape, Tensor, constant, derived, resized
from ...problem.block_format import MIN_BLOCK, BlockFormat, packed, unpacked
from ...problem.quantized_weights import QuantizedWeights, narrowest_format
from .registry import FLOAT32, Call, normal_axes, operator

UINT8, INT32 = np.dtype(np.uint8), np.dtype(np.int32)
SUB_BYTE = ("int2", "uint2", "int4", "uint4")
_AXES = ("gather_axis", 0), ("quantize_axis", 1)
_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}

# What the codes of bitsandbytes stand for. FP4's have a sign bit; NF4's are normal quantiles.
_FP4 = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip


def _size(call: Call, name: str, default: int | None = None, *allowed: int) -> int:
    value = call.attribute(name, default)
    if not isinstance(value, int) or value < 1 or (allowed and value not in allowed):
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed)) or 'positive'}, got {value}")
    return value


def _shaped(g: GraphBuilder, tensor: Tensor, name: str, *shape: int) -> Tensor:
    """Older files store these operands flat."""
    if tensor.size != math.prod(shape):
        raise ValueError(f"{name} must have shape {shape}, got {tensor.shape}")
    return g.reshape(tensor, shape)


def _first(g: GraphBuilder, x: Tensor, count: int) -> Tensor:
    return g.slice(x, {x.ndim - 1: Span(0, count)})


def _looked_up(g: GraphBuilder, data: Tensor, values: np.ndarray) -> Tensor:
    """Each byte of `data` replaced by its row of `values`, along the last axis."""
    found = g.gather(constant(values.astype(np.float32)), g.cast(data, INT32), 0)
    return g.reshape(found, (*data.shape[:-1], data.shape[-1] * values.shape[1]))


def _unpacked(g: GraphBuilder, data: Tensor, bits: int) -> Tensor:
    """The codes in bytes, as floats."""
    if bits == 8:
        return g.cast(data, FLOAT32)
    return _looked_up(g, data, unpacked(np.arange(256, dtype=np.uint8)[:, None], bits))


def unpacked_codes(g: GraphBuilder, data: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` along the last axis."""
    return _first(g, _unpacked(g, data, bits), count)


def _blocks_of(g: GraphBuilder, length: int, block: int) -> Tensor:
    return g.table(tables.block_numbers, (length,), INT64, length, block)


def _scaled(
    g: GraphBuilder, codes: Tensor, scales: Tensor, zeros: Tensor | int, axis: int, blocks: Tensor
) -> Tensor:
    """`blocks` has the block of each position along the axis."""
    zeros = g.gather(zeros, blocks, axis) if isinstance(zeros, Tensor) else zeros
    return g.apply("mul", g.apply("sub", codes, zeros), g.gather(scales, blocks, axis))


def _as_block_constant(
    shape: Shape, plain: BlockFormat, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> Tensor:
    blocks = narrowest_format(plain, scales.array(), zeros.array() if zeros else None)
    parts = codes, scales, zeros if blocks.zero_type else None
    return block_constant(
        derived(_stored, stored_shape(blocks, shape), UINT8, blocks, shape, *parts), blocks, shape
    )


def _stored(blocks: BlockFormat, shape: Shape, *parts: np.ndarray) -> np.ndarray:
    return QuantizedWeights.storing(blocks, shape, *parts).stored


def _packed(values: np.ndarray, bits: int, offset: int = 0) -> np.ndarray:
    return packed((values.astype(np.int16) + offset).astype(np.uint8), bits)


def _pack(codes: Tensor, bits: int, offset: int = 0) -> Tensor:
    """A constant matrix of codes, as our formats are given them."""
    return derived(_packed, (codes.shape[0], -(-codes.shape[1] * bits // 8)), UINT8, codes, bits, offset)


def block_weights(
    g: GraphBuilder,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    depth: int,
    bits: int,
    block: int,
    level: int,
) -> Tensor:
    """The `(out, depth)` floats that bytes of codes stand for. Without `zeros` the middle code is zero."""
    if not all(item.constant for item in (data, scales, zeros) if item):
        codes = unpacked_codes(g, data, bits, depth)
        return _scaled(g, codes, scales, zeros or 1 << bits - 1, 1, _blocks_of(g, depth, block))
    if bits == 2:
        zeros = zeros or g.table(np.full, scales.shape, FLOAT32, scales.shape, 2)
        data = _pack(derived(unpacked, (data.shape[0], 4 * data.shape[1]), UINT8, data, bits), 4)
    plain = BlockFormat(max(bits, 4), block, accuracy_level=level)
    return _as_block_constant((data.shape[0], depth), plain, data, scales, zeros)


def _product(g: GraphBuilder, x: Tensor, weights: Tensor) -> Tensor:
    return g.matmul(x, g.transpose(weights, (1, 0)))


@operator("com.microsoft.MatMulNBits", types=("float32",))
def matmul_n_bits(g: GraphBuilder, call: Call) -> Tensor:
    depth, outputs, block = (_size(call, name) for name in ("K", "N", "block_size"))
    if call.attribute("weight_prepacked"):
        raise ValueError("its weights are packed for a GPU")
    if not call.x.ndim or call.x.shape[-1] != depth:
        raise ValueError(f"K is {depth}, but the input has shape {call.x.shape}")
    if call[1].size == 0:  # an adapter that is left out
        call.dismiss("bits", "accuracy_level", 2, 3, 4)
        y = g.zeros((*call.x.shape[:-1], outputs), FLOAT32)
    else:
        y = _product(g, *_n_bits_operands(g, call, (outputs, depth), block))
    bias = call.optional(5)
    return g.apply("add", y, _shaped(g, bias, "the bias", outputs)) if bias else y


def _n_bits_operands(g: GraphBuilder, call: Call, shape: Shape, block: int) -> tuple[Tensor, Tensor]:
    (outputs, depth), bits, x = shape, _size(call, "bits", 4, 2, 4, 8), call.x
    count, zeros, groups = -(-depth // block), call.optional(3), call.optional(4)
    if block % MIN_BLOCK or call[1].dtype != UINT8:
        raise ValueError(
            f"it needs uint8 in blocks of a multiple of {MIN_BLOCK}, got {call[1].dtype} in {block}"
        )
    data = g.reshape(
        _shaped(g, call[1], "B", outputs, count, block * bits // 8), (outputs, count * block * bits // 8)
    )
    scales = _shaped(g, call[2], "the scales", outputs, count)
    if zeros and zeros.dtype == UINT8:
        zeros = _shaped(g, zeros, "the zero points", outputs, -(-count * bits // 8))
        zeros = unpacked_codes(g, zeros, bits, count)
    elif zeros:
        zeros = _shaped(g, zeros, "the zero points", outputs, count)
    if groups and groups.shape not in ((depth,), (count * block,)):
        raise ValueError(f"g_idx must have shape {(depth,)}, got {groups.shape}")
    groups, level = groups and _first(g, groups, depth), min(max(call.attribute("accuracy_level", 0), 0), 4)
    in_order = np.arange(depth) // block
    if groups and not (groups.constant and np.array_equal(groups.array(), in_order)):
        is_constant = all(item.constant for item in (data, scales, zeros, groups) if item)
        if not (is_constant and np.array_equal(np.sort(groups.array()), in_order)):
            return x, _scaled(
                g, unpacked_codes(g, data, bits, depth), scales, zeros or 1 << bits - 1, 1, groups
            )
        # GPTQ shuffles the features, so the input is put in the order of the blocks.
        places = derived(_order, (depth,), INT64, groups)
        codes = derived(unpacked, (outputs, count * block), UINT8, data, bits)
        zeros = zeros or g.table(np.full, scales.shape, FLOAT32, scales.shape, 1 << bits - 1)
        x, bits = g.gather(x, places, x.ndim - 1), max(bits, 4)
        data = _pack(g.gather(codes, places, 1), bits)
    return x, block_weights(g, data, scales, zeros, depth, bits, block, level)


def _order(groups: np.ndarray) -> np.ndarray:
    return np.argsort(groups, kind="stable")


@operator("com.microsoft.MatMulBnb4", types=("float32",))
def matmul_bnb4(g: GraphBuilder, call: Call) -> Tensor:
    """Its codes are no evenly spaced steps, so the weights become floats."""
    depth, outputs, block = (_size(call, name) for name in ("K", "N", "block_size"))
    if (kind := call.attribute("quant_type")) not in (0, 1):
        raise ValueError(f"quant_type must be 0 or 1, got {kind}")
    call.dismiss("training_mode")  # it only says what to keep for a backward pass
    count = outputs * depth
    data, scales = _shaped(g, call[1], "B", -(-count // 2)), _shaped(g, call[2], "absmax", -(-count // block))
    pairs = np.array(_NF4 if kind else _FP4)[np.stack(np.divmod(np.arange(256), 16), 1)]
    weights = _scaled(
        g, _first(g, _looked_up(g, data, pairs), count), scales, 0, 0, _blocks_of(g, count, block)
    )
    weights = g.reshape(weights, (outputs, depth))
    return _product(g, call.x, weights) if call.attribute("transB", 1) else g.matmul(call.x, weights)


def dequantize_blocks(g: GraphBuilder, call: Call) -> Tensor:
    """DequantizeLinear with a `block_size`, in float32."""
    x, scales, zeros = call.x, call[1], call.optional(2)
    axis, block = call.axis(1), _size(call, "block_size")
    by_block = resized(x.shape, {axis: -(-x.shape[axis] // block)})
    if scales.shape != by_block or (zeros and zeros.shape != by_block):
        raise ValueError(
            f"blocks of {block} need scales and zero points of shape {by_block}, got {scales.shape}"
        )
    zeros, bits = zeros and g.cast(zeros, FLOAT32), _BITS.get(x.dtype.name)
    is_constant = all(item.constant for item in (x, scales, zeros) if item)
    if not (bits and is_constant and x.ndim == 2 and x.size and block % MIN_BLOCK == 0):
        return _scaled(g, g.cast(x, FLOAT32), scales, zeros or 0, axis, _blocks_of(g, x.shape[axis], block))

    plain, axes = BlockFormat(max(bits, 4), block), (1 - axis, axis)
    offset = 0 if x.dtype.name.startswith("u") else plain.middle
    zeros = g.apply("add", zeros or g.table(np.zeros, by_block, FLOAT32, by_block), offset)
    x, scales, zeros = (g.transpose(item, axes) for item in (x, scales, zeros))
    return g.transpose(_as_block_constant(x.shape, plain, _pack(x, plain.bits, offset), scales, zeros), axes)


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint8)


@operator("com.microsoft.GatherBlockQuantized", types=None)
def gather_blocks(g: GraphBuilder, call: Call) -> Tensor:
    """Only what is gathered is dequantized. An index outside the table gives zeros."""
    data, indices, scales, zeros = call[0], call[1], call[2], call.optional(3)
    gathered, blocked = (normal_axes([call.attribute(*named)], data.ndim)[0] for named in _AXES)
    call.dismiss("bits")  # for any type but uint8, which says how many it has
    bits = _size(call, "bits", 4, 2, 4, 8) if data.dtype == UINT8 else 8
    shape = resized(data.shape, {data.ndim - 1: data.shape[-1] * 8 // bits})
    block = _size(call, "block_size", 128) if call.attribute("block_size", 128) else max(1, shape[blocked])
    by_block = resized(shape, {blocked: -(-shape[blocked] // block)})
    if scales.ndim != data.ndim or any(
        have not in (1, need) for have, need in zip(scales.shape, by_block, strict=True)
    ):
        raise ValueError(f"blocks of {block} need scales of shape {by_block}, got {scales.shape}")
    packed_shape = resized(by_block, {data.ndim - 1: -(-by_block[-1] * bits // 8)})
    if zeros and (zeros.shape, zeros.dtype) != (packed_shape, data.dtype):
        raise ValueError(f"the zero points must be {data.dtype} of shape {packed_shape}, got {zeros.shape}")
    if data.dtype.itemsize != 1 or (bits < 8 and gathered == data.ndim - 1):
        raise ValueError(f"cannot gather {data.dtype} with {bits} bits along axis {gathered}")

    length = shape[gathered]
    picks = g.apply("clip", indices, -length, length - 1)
    picks = g.apply("where", g.apply("less", picks, 0), g.apply("add", picks, length), picks)
    block_picks = g.gather(_blocks_of(g, length, block), picks, 0) if gathered == blocked else picks

    def taken(table: Tensor, places: Tensor) -> Tensor:
        if table.dtype == UINT8:
            return _unpacked(g, g.gather(table, places, gathered), bits)
        if not table.constant:
            raise ValueError(f"a table of {table.dtype} must be constant")
        found = g.gather(derived(_bytes, table.shape, UINT8, table), places, gathered)
        values = np.arange(256, dtype=np.uint8).view(table.dtype).astype(np.float32)
        return g.gather(constant(values), g.cast(found, INT32), 0)

    codes, factors = taken(data, picks), g.gather(g.expand(scales, by_block), block_picks, gathered)
    middle = 1 << bits - 1 if data.dtype == UINT8 else 0
    offsets = _first(g, taken(zeros, block_picks), factors.shape[-1]) if zeros else middle
    if gathered == blocked:
        y = g.apply("mul", g.apply("sub", codes, offsets), factors)
    else:
        axis = blocked if blocked < gathered else blocked + indices.ndim - 1
        y = _scaled(g, codes, factors, offsets, axis, _blocks_of(g, shape[blocked], block))
    is_inside = g.apply("equal", g.apply("clip", indices, -length, length - 1), indices)
    return g.apply("where", g.reshape(is_inside, indices.shape + (1,) * (data.ndim - gathered - 1)), y, 0)
