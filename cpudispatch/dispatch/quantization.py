"""An 8-bit node's zero points and scale, checked, and the depth up to which its sums are exact."""

from typing import Any

import numpy as np

from ..base import arrays
from ..base.dtypes import is_8bit
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..problem import Node
from ..problem.activation import clip_bounds

NAMES = ("input_zero_point", "weight_zero_point", "scale")
OUTPUT_NAMES = {"output_scale": 1, "output_zero_point": 0, "residual_scale": 1, "residual_zero_point": 0}
_INT32_MAX = 2**31 - 1


def checked(
    dtypes: tuple[np.dtype, np.dtype],
    channels: int,
    values: tuple[Any, Any, Any],
    names: tuple[str, ...] = NAMES,
) -> dict[str, np.ndarray]:
    """New arrays as `kernels.family.Quantization` describes them, without those that change nothing.

    `values` are the two zero points and the scale. `names` is what the caller knows them by.
    """
    given = {}
    for field, name, value, dtype in zip(NAMES, names, values, (*dtypes, None), strict=True):
        if value is None or (dtype is not None and type(value) is int and value == 0):
            continue
        if not (is_8bit(dtypes[0]) and is_8bit(dtypes[1])):
            raise UnsupportedError(f"{name} needs two 8-bit operands, got {dtypes[0]} and {dtypes[1]}")
        array = arrays.as_array(value, name)
        count = 1 if field == "input_zero_point" else channels
        if array.size != 1 and array.shape not in ((count,), (1, count)):
            each = "" if field == "input_zero_point" else f" or have one value for each of {count} outputs"
            raise ArgumentError(f"{name} must be a scalar{each}, got shape {array.shape}")
        array = np.broadcast_to(array.reshape(-1), (count,))
        if dtype is None:
            given[field] = arrays.converted(array, name, (count,), np.dtype(np.float32)).copy()
        elif _zero_point(array, name, dtype).any():
            given[field] = array.astype(dtype if field == "input_zero_point" else np.int32)
    return given


def _zero_point(array: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must be an integer, got {array.dtype}")
    limits = np.iinfo(dtype)
    outside = array[(array < limits.min) | (array > limits.max)]
    if outside.size:
        raise ArgumentError(f"{name} must be from {limits.min} to {limits.max} for {dtype}, got {outside[0]}")
    return array


def checked_output(node: Node, values: tuple[Any, ...]) -> dict[str, np.ndarray]:
    """The values of `OUTPUT_NAMES` as new arrays, without those that change nothing."""
    given = {}
    for (name, usual), value in zip(OUTPUT_NAMES.items(), values, strict=True):
        if value is None or (type(value) is int and value == usual):
            continue
        if not node.is_requantized:
            raise UnsupportedError(f"{name} needs a node with an 8-bit output_dtype, got {node.output_dtype}")
        if (array := arrays.as_array(value, name)).size != 1:
            raise ArgumentError(f"{name} must be a scalar, got shape {array.shape}")
        if name.endswith("zero_point"):
            given[name] = _zero_point(array, name, node.output_dtype).reshape(1).copy()
        else:
            given[name] = arrays.converted(array.reshape(1), name, (1,), np.dtype(np.float32)).copy()
    if not np.finfo(np.float32).tiny <= given.get("output_scale", 1) < np.inf:
        raise ArgumentError(f"output_scale must be a positive, finite number, got {values[0]}")
    return given


def requantization(**given: Any) -> np.ndarray:
    """The four numbers of `problem.sums.requantized`, from some of `OUTPUT_NAMES`."""
    numbers = np.array([np.ravel(value)[0] for value in (OUTPUT_NAMES | given).values()], np.float32)
    numbers[0] = 1 / numbers[0]
    return numbers


def for_kernels(node: Node, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Checked values as the fields of `Quantization`, with those that an 8-bit output cannot do without."""
    if not node.is_requantized:
        return given
    how = requantization(**{name: given[name] for name in OUTPUT_NAMES if name in given})
    rest = {name: array for name, array in given.items() if name not in OUTPUT_NAMES}
    return {"scale": np.ones(node.out_channels, np.float32), "requantization": how} | rest


def check_range(node: Node, given: dict[str, np.ndarray], bias: np.ndarray | None = None) -> None:
    """Refuse an 8-bit node whose int32 sums could overflow, or whose activation integers cannot take."""
    if not node.is_quantized:
        return
    if "scale" not in given and node.activation is not None and not clip_bounds(node.activation):
        raise ArgumentError(f"activation {node.activation!r} needs a scale, since the result is an integer")
    depth, room, beside = node.depth, _INT32_MAX, ""
    if bias is not None and bias.size and "scale" not in given:
        largest_bias = max(int(bias.max()), -1 - int(bias.min()))
        room, beside = room - largest_bias, f" and a bias of {largest_bias:,}" if largest_bias else ""
    if depth * 255 * 255 <= room:
        return
    left = _largest(node.dtype, given.get("input_zero_point"))
    right = _largest(node.weight_dtype, given.get("weight_zero_point"))
    if depth * left * right > room:
        raise UnsupportedError(
            f"the depth {depth} could overflow int32: with {node.dtype} times {node.weight_dtype} products "
            f"of up to {left} * {right}{beside}, the limit is a depth of {room // (left * right)}"
        )


def may_overflow(node: Node, addends: list[np.ndarray | None]) -> bool:
    """Whether int32 sums could leave their range with this bias and residual, for some operands."""
    sizes = [
        max(int(array.max()), -int(array.min())) for array in addends if array is not None and array.size
    ]
    return sum(sizes) + node.depth * 255 * 255 > _INT32_MAX


def _largest(dtype: np.dtype, zero_points: np.ndarray | None) -> int:
    """The largest magnitude of a value less its zero point."""
    limits = np.iinfo(dtype)
    if zero_points is None:
        return max(limits.max, -limits.min)
    return max(limits.max - int(zero_points.min()), int(zero_points.max()) - limits.min)
