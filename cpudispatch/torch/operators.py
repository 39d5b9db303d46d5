"""The ATen operators that we run, each as a function of a `Call` and of the operator's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..base.dtypes import is_half
from ..base.symbols import is_symbolic
from ..graph import ops
from ..graph.attention import attend
from ..graph.builder import BOOL, INT64, GraphBuilder, Span
from ..graph.choosing import best_along, take_along
from ..graph.compositions import affine, batch_norm, gelu_by_tanh, group_norm, layer_norm, per_channel
from ..graph.tables import padded_positions
from ..graph.taps import adaptive_taps, pool_taps
from ..graph.tensors import Shape, Tensor, literal, resized
from .halves import converted, widened


class Declined(Exception):
    """This form of the operator is left to PyTorch."""


class Call(NamedTuple):
    """With the shape and the type that PyTorch expects of the first result.

    A half type is float32 here, except for the operators in `MOVES`.
    """

    g: GraphBuilder
    name: str
    shape: Shape
    dtype: np.dtype

    def typed(self, x: Any, dtype: np.dtype | None = None) -> Tensor:
        """A tensor, a number or a size in the result's type, or in another."""
        dtype = dtype or self.dtype
        if isinstance(x, Tensor):
            return converted(self.g, x, dtype)
        # PyTorch wraps a number that the type cannot hold, or widens the type, or raises, by operator.
        if dtype.kind in "iu" and not (is_symbolic(x) and dtype == np.int64):
            _require(np.iinfo(dtype).min <= x <= np.iinfo(dtype).max)
        elif dtype.kind == "f" and not is_symbolic(x):
            _require(not isinstance(x, complex) and not float(np.finfo(dtype).max) < abs(x) < math.inf)
        return self.g.sizes(x, dtype) if is_symbolic(x) else literal(x, dtype)

    def apply(self, function: str, *operands: Any) -> Tensor:
        return self.g.apply(function, *map(self.typed, operands))


Operator = Callable[..., Tensor | list[Tensor]]
OPERATORS: dict[str, Operator] = {}
MOVES: set[str] = set()  # those that only move elements, and so take any type
_Function = TypeVar("_Function", bound=Operator)


def _operator(names: str, kinds: str = "fiub", *, moves: bool = False) -> Callable[[_Function], _Function]:
    """`kinds` are those of NumPy's types that the result may have."""
    MOVES.update(names.split() if moves else ())

    def register(function: _Function) -> _Function:
        def checked(call: Call, *arguments: Any, **keywords: Any) -> Tensor | list[Tensor]:
            _require(call.dtype.kind in kinds or is_half(call.dtype))
            return function(call, *arguments, **keywords)

        OPERATORS.update(dict.fromkeys(names.split(), checked))
        return function

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise Declined


# Movement


@_operator("view _unsafe_view reshape squeeze unsqueeze alias detach clone lift_fresh_copy", moves=True)
def _reshape(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return call.g.reshape(x, call.shape)


@_operator("_to_copy convert_element_type")
def _convert(call: Call, x: Tensor, *_arguments: Any, **_: Any) -> Tensor:
    return call.typed(x)


@_operator("expand", moves=True)
def _expand(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return call.g.expand(x, call.shape)


@_operator("permute", moves=True)
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return call.g.transpose(x, [axis % x.ndim for axis in dims])


@_operator("transpose t", moves=True)
def _swap(call: Call, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    _require(x.ndim)
    axes = list(range(x.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return call.g.transpose(x, axes)


@_operator("slice", moves=True)
def _slice(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    start = 0 if start is None else max(start + x.shape[dim], 0) if start < 0 else start
    return call.g.slice(x, {dim % x.ndim: Span(start, call.shape[dim], int(step))})


@_operator("select", moves=True)
def _select(call: Call, x: Tensor, dim: int, index: int) -> Tensor:
    return call.g.reshape(
        call.g.slice(x, {dim % x.ndim: Span(index + x.shape[dim] * (index < 0), 1)}), call.shape
    )


@_operator("cat", moves=True)
def _cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return call.g.concat([call.typed(x) for x in tensors if x.ndim == len(call.shape)], dim % len(call.shape))


@_operator("copy", moves=True)
def _copy(call: Call, _: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return call.g.expand(call.typed(source), call.shape)


@_operator("repeat", moves=True)
def _repeat(call: Call, x: Tensor, repeats: Sequence[int]) -> Tensor:
    g, pairs = call.g, list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spaced = g.reshape(x, [extent for _, length in pairs for extent in (1, length)])
    return g.reshape(g.expand(spaced, tuple(extent for pair in pairs for extent in pair)), call.shape)


@_operator("flip", moves=True)
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    _require(x.ndim)
    return call.g.slice(x, {axis % x.ndim: Span(x.shape[axis] - 1, x.shape[axis], -1) for axis in dims})


@_operator("roll", moves=True)
def _roll(call: Call, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    g = call.g
    _require(x.ndim and len(shifts) == max(len(dims), 1))
    x = x if dims else g.reshape(x, (x.size,))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, length = dim % x.ndim, x.shape[dim]
        if cut := -shift % length:
            x = g.concat([g.slice(x, {axis: span}) for span in (Span(cut, length - cut), Span(0, cut))], axis)
    return g.reshape(x, call.shape)


@_operator("pixel_shuffle pixel_unshuffle", moves=True)
def _shuffle(call: Call, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    if call.name == "pixel_shuffle":
        split, axes = (channels // (factor * factor), factor, factor, height, width), (0, 1, 4, 2, 5, 3)
    else:
        split, axes = (channels, height // factor, factor, width // factor, factor), (0, 1, 3, 5, 2, 4)
    return call.g.reshape(call.g.transpose(call.g.reshape(x, (math.prod(batch), *split)), axes), call.shape)


@_operator("reflection_pad1d reflection_pad2d reflection_pad3d", "fiu", moves=True)
@_operator("replication_pad1d replication_pad2d replication_pad3d", "fiu", moves=True)
def _extend(call: Call, x: Tensor, pad: Sequence[int]) -> Tensor:
    g, mode = call.g, "reflect" if call.name.startswith("reflection") else "edge"
    _require(all(side >= 0 for side in pad))
    for axis, pair in zip(range(x.ndim - 1, -1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        if any(pair):
            x = g.gather(
                x, g.table(padded_positions, (call.shape[axis],), INT64, x.shape[axis], pair, mode), axis
            )
    return x


@_operator("tril triu")
def _triangle(call: Call, x: Tensor, diagonal: int = 0) -> Tensor:
    g, (height, width) = call.g, x.shape[-2:]
    _require(abs(diagonal) < 2**62)
    pair = g.arange(width), g.reshape(g.arange(height, diagonal), (height, 1))
    return g.apply("where", g.apply("less_equal", *pair[:: 1 if call.name == "tril" else -1]), x, 0)


def _within(g: GraphBuilder, indices: Tensor, length: int) -> Tensor:
    """For the operators where a negative index is an error."""
    _require(indices.dtype in (np.int32, np.int64))
    indices = g.cast(indices, INT64)
    return g.apply("where", g.apply("less", indices, 0), length, indices)


@_operator("embedding", moves=True)
def _embedding(call: Call, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return call.g.gather(weight, _within(call.g, indices, weight.shape[0]), 0)


@_operator("index_select", moves=True)
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    _require(x.ndim and index.ndim == 1)
    return call.g.gather(x, _within(call.g, index, x.shape[dim]), dim % x.ndim)


@_operator("gather", moves=True)
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    _require(x.ndim)
    return take_along(call.g, x, _within(call.g, index, x.shape[dim]), dim % x.ndim)


@_operator("index_copy index_copy_", moves=True)
def _index_copy(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _require(x.ndim and index.ndim == 1 and index.dtype == INT64 and source.dtype == x.dtype)
    g, axis = call.g, dim % x.ndim
    _require(source.shape == resized(x.shape, {axis: index.size}))
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_inside = g.apply("equal", g.apply("clip", index, 0, length - 1), index)
    places = g.apply("add", g.reshape(g.arange(outer, 0, length), (outer, 1)), index)
    places = g.reshape(g.apply("where", is_inside, places, outer * length), (places.size,))
    rows, x = g.reshape(source, (places.size, inner)), g.reshape(x, (outer * length, inner))
    y = g.add(ops.Scatter, x.shape, x.dtype, x=x, indices=places, rows=rows, in_place=call.name.endswith("_"))
    return g.reshape(y, call.shape)


@_operator("topk", "fiu")
def _top(call: Call, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> list[Tensor]:
    _require(x.ndim)
    return best_along(call.g, x, k, dim % x.ndim, largest=largest)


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


@_operator("index _unsafe_index", moves=True)
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """With one tensor of indices, or one vector for each of some neighbouring axes, as interpolation has."""
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    _require(given[-1][0] - given[0][0] < len(given) and all(index.dtype == np.int64 for _, index in given))
    for later, (axis, index) in enumerate(reversed(given)):
        _require(len(given) == 1 or (index.ndim == later + 1 and index.size == index.shape[0]))
        x = call.g.gather(x, index if len(given) == 1 else call.g.reshape(index, (index.size,)), axis)
    return x


# Arithmetic


@_operator("relu sigmoid tanh exp expm1 log sqrt erf silu hardswish floor ceil", "f")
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


def _if_less(call: Call, a: Any, b: Any, then: Any, otherwise: Any) -> Tensor:
    return call.g.apply("where", call.apply("less", a, b), call.typed(then), call.typed(otherwise))


@_operator("_prelu_kernel", "f")
def _prelu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    return _if_less(call, 0, x, x, call.apply("mul", x, slope))


@_operator("elu", "f")
def _elu(call: Call, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    below = call.apply("mul", call.apply("expm1", call.apply("mul", x, input_scale)), alpha * scale)
    return _if_less(call, 0, x, call.apply("mul", x, scale), below)


@_operator("celu", "f")
def _celu(call: Call, x: Tensor, alpha: float = 1) -> Tensor:
    return _elu(call, x, alpha, 1, 1 / alpha)


@_operator("softplus", "f")
def _softplus(call: Call, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = call.apply("mul", x, beta)
    return _if_less(call, threshold, scaled, x, call.apply("div", call.apply("softplus", scaled), beta))


@_operator("mish", "f")
def _mish(call: Call, x: Tensor) -> Tensor:
    return call.apply("mul", x, call.apply("tanh", call.apply("softplus", x)))


@_operator("log_sigmoid_forward", "f")
def _log_sigmoid(call: Call, x: Tensor) -> Tensor:
    return call.apply("neg", call.apply("softplus", call.apply("neg", x)))


@_operator("glu", "f")
def _glu(call: Call, x: Tensor, dim: int = -1) -> Tensor:
    half = call.shape[dim]
    value, gate = (call.g.slice(x, {dim % x.ndim: Span(start, half)}) for start in (0, half))
    return call.apply("mul", value, call.apply("sigmoid", gate))


@_operator("threshold", "f")
def _threshold(call: Call, x: Tensor, threshold: float, value: float) -> Tensor:
    return call.g.apply("where", call.apply("less_equal", x, threshold), call.typed(value), x)


@_operator("sign", "fi")
def _sign(call: Call, x: Tensor) -> Tensor:
    return _if_less(call, 0, x, 1, _if_less(call, x, 0, -1, 0))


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


@_operator("cumsum", "fiu")
def _running_sum(call: Call, x: Tensor, dim: int, **_: Any) -> Tensor:
    """PyTorch adds floats up in float64."""
    _require(x.ndim)
    x = call.typed(call.typed(x), np.dtype(np.float64) if call.dtype.kind == "f" else None)
    return call.typed(call.g.add(ops.RunningSum, x.shape, x.dtype, x=x, axis=dim % x.ndim))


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
    g = call.g
    whole = widened(g, g.unreshaped(g.unwidened(a)))
    is_flattened = b.ndim == 2 and whole.ndim > 2 and whole.shape[-1] == a.shape[-1]
    y = g.matmul(whole if is_flattened else a, g.unwidened(b) if b.ndim == 2 else b)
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
        call.g.unwidened(weight) if weight.constant else weight,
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
    if call.g.unwidened(k).dtype == call.g.unwidened(v).dtype:
        k, v = call.g.unwidened(k), call.g.unwidened(v)
    return attend(call.g, q, k, v, attn_mask, causal=is_causal, scale=scale)
