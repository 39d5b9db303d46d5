"""The ATen operators that we run, each as a function of a `Call` and of the operator's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.symbols import is_symbolic
from ..graph.attention import attend
from ..graph.builder import BOOL, GraphBuilder, Span
from ..graph.compositions import affine, batch_norm, gelu_by_tanh, group_norm, layer_norm, per_channel
from ..graph.taps import adaptive_taps, pool_taps
from ..graph.tensors import Shape, Tensor, literal


class Declined(Exception):
    """This form of the operator is left to PyTorch."""


class Call(NamedTuple):
    """With the shape and the type that PyTorch expects of the first result."""

    g: GraphBuilder
    name: str
    shape: Shape
    dtype: np.dtype

    def typed(self, x: Any, dtype: np.dtype | None = None) -> Tensor:
        """A tensor, a number or a size in the result's type, or in another."""
        dtype = dtype or self.dtype
        if isinstance(x, Tensor):
            return self.g.cast(x, dtype)
        # PyTorch wraps a number that the type cannot hold, or widens the type, or raises, by operator.
        if dtype.kind in "iu" and not (is_symbolic(x) and dtype == np.int64):
            _require(np.iinfo(dtype).min <= x <= np.iinfo(dtype).max)
        elif dtype.kind == "f" and not is_symbolic(x):
            _require(not isinstance(x, complex) and not float(np.finfo(dtype).max) < abs(x) < math.inf)
        return self.g.sizes(x, dtype) if is_symbolic(x) else literal(x, dtype)

    def apply(self, function: str, *operands: Any) -> Tensor:
        return self.g.apply(function, *map(self.typed, operands))


OPERATORS: dict[str, Callable[..., Tensor]] = {}


def _operator(names: str, kinds: str = "fiub") -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """`kinds` are those of NumPy's types that the result may have."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def checked(call: Call, *arguments: Any, **keywords: Any) -> Tensor:
            _require(call.dtype.kind in kinds)
            return function(call, *arguments, **keywords)

        OPERATORS.update(dict.fromkeys(names.split(), checked))
        return function

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise Declined


# Movement


@_operator("view _unsafe_view reshape squeeze unsqueeze alias detach clone lift_fresh_copy")
def _reshape(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return call.g.reshape(x, call.shape)


@_operator("_to_copy convert_element_type")
def _convert(call: Call, x: Tensor, *_arguments: Any, **_: Any) -> Tensor:
    return call.typed(x)


@_operator("expand")
def _expand(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return call.g.expand(x, call.shape)


@_operator("permute")
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return call.g.transpose(x, [axis % x.ndim for axis in dims])


@_operator("transpose t")
def _swap(call: Call, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    _require(x.ndim)
    axes = list(range(x.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return call.g.transpose(x, axes)


@_operator("slice")
def _slice(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    start = 0 if start is None else max(start + x.shape[dim], 0) if start < 0 else start
    return call.g.slice(x, {dim % x.ndim: Span(start, call.shape[dim], int(step))})


@_operator("select")
def _select(call: Call, x: Tensor, dim: int, index: int) -> Tensor:
    return call.g.reshape(
        call.g.slice(x, {dim % x.ndim: Span(index + x.shape[dim] * (index < 0), 1)}), call.shape
    )


@_operator("cat")
def _cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return call.g.concat([call.typed(x) for x in tensors if x.ndim == len(call.shape)], dim % len(call.shape))


@_operator("embedding")
def _embedding(call: Call, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    g = call.g  # a negative index is an error here
    return g.gather(weight, g.apply("where", g.apply("less", indices, 0), weight.shape[0], indices), 0)


@_operator("constant_pad_nd")
def _pad(call: Call, x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    _require(all(side >= 0 for side in pad))
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return call.g.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, call.typed(value))


@_operator("full scalar_tensor")
def _full(call: Call, *arguments: Any, **_: Any) -> Tensor:
    return call.g.expand(call.typed(arguments[-1]), call.shape)


@_operator("arange", "fiu")
def _arange(call: Call, *ends: Any, **_: Any) -> Tensor:
    _require(not any(isinstance(end, float) for end in ends))
    return call.g.arange(
        call.shape[0], ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1, call.dtype
    )


@_operator("index _unsafe_index")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """With one tensor of indices, or one vector for each of some neighbouring axes, as interpolation has."""
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    _require(given[-1][0] - given[0][0] < len(given) and all(index.dtype == np.int64 for _, index in given))
    for later, (axis, index) in enumerate(reversed(given)):
        _require(len(given) == 1 or (index.ndim == later + 1 and index.size == index.shape[0]))
        x = call.g.gather(x, index if len(given) == 1 else call.g.reshape(index, (index.size,)), axis)
    return x


# Arithmetic


@_operator("relu sigmoid tanh exp log sqrt erf silu hardswish floor ceil", "f")
@_operator("neg abs", "fi")
def _unary(call: Call, x: Tensor) -> Tensor:
    return call.apply(call.name, x)


@_operator("sin cos", "f")
def _trigonometry(call: Call, x: Tensor) -> Tensor:
    _require(call.dtype == np.float32)
    return call.apply(call.name, x)


@_operator("rsqrt reciprocal", "f")
def _reciprocal(call: Call, x: Tensor) -> Tensor:
    return call.apply("div", 1, call.apply("sqrt", x) if call.name == "rsqrt" else x)


@_operator("gelu", "f")
def _gelu(call: Call, x: Tensor, approximate: str = "none") -> Tensor:
    return gelu_by_tanh(call.g, x) if approximate == "tanh" else call.apply("gelu", x)


@_operator("leaky_relu", "f")
def _leaky_relu(call: Call, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    _require(is_symbolic(negative_slope) or math.isfinite(negative_slope))
    return call.apply("leaky_relu", x, negative_slope)


@_operator("hardtanh clamp", "fi")
def _clamp(call: Call, x: Tensor, *bounds: Any) -> Tensor:
    _require(not any(isinstance(bound, Tensor) for bound in bounds))
    _require(not any(isinstance(bound, float) and math.isnan(bound) for bound in bounds))
    usual: list[Any] = [-1, 1] if call.name == "hardtanh" else [None, None]
    low, high = list(bounds) + usual[len(bounds) :]
    if call.dtype.kind == "f":
        return call.apply("clip", x, -math.inf if low is None else low, math.inf if high is None else high)
    x = x if low is None else call.apply("max", x, low)
    return x if high is None else call.apply("min", x, high)


@_operator("add sub mul maximum minimum", "fiu")
@_operator("div", "f")
def _binary(call: Call, a: Any, b: Any, alpha: float = 1, rounding_mode: str | None = None) -> Tensor:
    _require(rounding_mode is None and not isinstance(alpha, bool))
    _require(
        call.name != "sub"
        or not any(isinstance(x, bool) or getattr(x, "dtype", None) == BOOL for x in (a, b))
    )
    return call.apply(call.name[:3], a, b if alpha == 1 else call.apply("mul", b, alpha))


@_operator("pow", "f")
def _power(call: Call, x: Tensor, exponent: Any) -> Tensor:
    _require(isinstance(exponent, int | float) and exponent in (2, 3))
    square = call.apply("mul", x, x)
    return square if exponent == 2 else call.apply("mul", square, x)


@_operator("eq ne lt le gt ge")
def _compare(call: Call, a: Tensor, b: Any) -> Tensor:
    is_whole = isinstance(b, int) or is_symbolic(b)
    _require(
        b.dtype == a.dtype if isinstance(b, Tensor) else a.dtype.kind == "f" or (is_whole and a.dtype != BOOL)
    )
    pair = (a, call.typed(b, a.dtype))[:: -1 if call.name[0] == "g" else 1]
    y = call.g.apply(
        "equal" if call.name in ("eq", "ne") else "less" if call.name[1] == "t" else "less_equal", *pair
    )
    return call.apply("equal", y, False) if call.name == "ne" else y


@_operator("logical_and bitwise_and logical_or bitwise_or logical_not bitwise_not", "b")
def _logic(call: Call, a: Tensor, b: Any = False) -> Tensor:
    return call.apply({"and": "min", "or": "max", "not": "equal"}[call.name.partition("_")[2]], a, b)


@_operator("where")
def _where(call: Call, condition: Tensor, a: Any, b: Any) -> Tensor:
    return call.g.apply("where", condition, call.typed(a), call.typed(b))


@_operator("mean sum amax amin", "f")
def _reduce(call: Call, x: Tensor, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> Tensor:
    _require(x.ndim)
    axes = [axis % x.ndim for axis in dim or range(x.ndim)]
    return call.g.reshape(call.g.reduce(call.typed(x), call.name.removeprefix("a"), axes), call.shape)


@_operator("_softmax _log_softmax", "f")
def _softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    _require(x.ndim)
    return call.g.softmax(x, dim % x.ndim, log="log" in call.name)


# Layers


def _require_one_type(call: Call, *operands: Tensor | None) -> None:
    """PyTorch traces layers of mixed types, though it refuses most when they run. Our kernels take one."""
    _require(all(x.dtype == call.dtype for x in operands if x))


@_operator("mm bmm", "f")
def _product(call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer flattens its input. On the tensor as it was, the product can take what follows it."""
    _require_one_type(call, a, b)
    g, whole = call.g, call.g.unreshaped(a)
    is_flattened = b.ndim == 2 and whole.ndim > 2 and whole.shape[-1] == a.shape[-1]
    y = g.matmul(whole if is_flattened else a, b)
    return g.reshape(g.apply("add", y, bias) if bias else y, call.shape)


@_operator("addmm", "f")
def _linear(call: Call, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    _require_one_type(call, bias)
    return _product(call, a, b, bias) if bias.ndim == 1 else call.apply("add", _product(call, a, b), bias)


def _each(numbers: Any, rank: int) -> tuple[int, ...]:
    return tuple(map(int, np.broadcast_to(numbers, rank)))


@_operator("convolution", "f")
def _convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, is_transposed, extra, groups = geometry
    rank = x.ndim - 2
    _require_one_type(call, x, weight, bias)
    return call.g.conv(
        x,
        weight,
        bias,
        stride=_each(stride, rank),
        padding=tuple((side, side) for side in _each(padding, rank)),
        dilation=_each(dilation, rank),
        groups=int(groups),
        output_padding=_each(extra, rank) if is_transposed else None,
    )


@_operator("_native_batch_norm_legit_no_training", "f")
def _batch_norm(call: Call, x: Tensor, *arguments: Any) -> Tensor:
    *tensors, _, epsilon = arguments
    _require_one_type(call, *tensors)
    return batch_norm(call.g, call.typed(x), [t and per_channel(call.g, t, x) for t in tensors], epsilon)


@_operator("native_layer_norm", "f")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[int], scale: Any, bias: Any, epsilon: float) -> Tensor:
    _require_one_type(call, scale, bias)
    return affine(call.g, layer_norm(call.g, x, x.ndim - len(shape), epsilon)[0], scale, bias)


@_operator("native_group_norm", "f")
def _group_norm(call: Call, x: Tensor, scale: Any, bias: Any, *arguments: Any) -> Tensor:
    g, (*_, groups, epsilon) = call.g, arguments
    _require_one_type(call, scale, bias)
    return affine(g, group_norm(g, x, groups, epsilon), *(t and per_channel(g, t, x) for t in (scale, bias)))


def _pool(call: Call, x: Tensor, combine: str, *geometry: Any, **options: Any) -> Tensor:
    kernel, stride, padding, dilation = (_each(numbers, 2) for numbers in geometry)
    taps = {
        axis: pool_taps(
            call.g,
            x.shape[axis],
            call.shape[axis],
            kernel[i],
            stride[i],
            dilation[i],
            (padding[i],) * 2,
            **options,
        )
        for i, axis in enumerate((x.ndim - 2, x.ndim - 1))
    }
    return call.g.window(x, combine, taps)


@_operator("max_pool2d_with_indices", "f")
def _max_pool(
    call: Call, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> Tensor:
    return _pool(call, x, "max", kernel, stride or kernel, padding, dilation)


@_operator("avg_pool2d", "f")
def _average_pool(
    call: Call,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
) -> Tensor:
    return _pool(
        call, x, "sum", kernel, stride or kernel, padding, 1, average_in=x.dtype, count_padding=counts_padding
    )


@_operator("_adaptive_avg_pool2d", "f")
def _adaptive_pool(call: Call, x: Tensor, size: Sequence[int]) -> Tensor:
    axes = x.ndim - 2, x.ndim - 1
    taps = {axis: adaptive_taps(call.g, x.shape[axis], int(call.shape[axis]), x.dtype) for axis in axes}
    return call.g.window(x, "sum", taps)


@_operator("_scaled_dot_product_flash_attention_for_cpu", "f")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    _require(not dropout_p)
    _require_one_type(call, q, k, v, attn_mask)
    return attend(call.g, q, k, v, attn_mask, causal=is_causal, scale=scale)
