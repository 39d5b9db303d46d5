"""A node of any kind with data, its result in float64, and the error that an implementation is allowed."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import ml_dtypes
import numpy as np
import oracle

import cpudispatch as cd
from cpudispatch.kernels.quantizer.weights import quantized

# In units of the epsilon of the type that is summed in. docs/guarantees.md states both.
PLAIN_ERROR = 16  # times the sum of an output's absolute terms
ROUNDED_ERROR = 2**13  # times the norms of an output's inputs and of its weights
ROUNDED_WINOGRAD_ERROR = 2**15  # times the norms of its window and of its filter
WINOGRAD_ERROR = 2048  # the same, with each channel's inputs times its gain and its weights over it
FFT_ERROR = 256  # likewise, times the window's largest input and the sum of the filter's absolute weights


def is_quantized(node):
    return all(dtype in (np.int8, np.uint8) for dtype in (node.dtype, node.weight_dtype))


def channel_axis(node):
    """The output's axis along which the bias runs."""
    is_convolution = isinstance(node, cd.ConvNode | cd.ConvTransposeNode)
    return 1 if is_convolution and not node.channels_last else -1


def _transposed_sums(node, x, w):
    x = x if node.channels_last else np.moveaxis(x, 1, -1)
    inputs, outputs = w.shape[0] // node.groups, w.shape[1]
    x = x.reshape(*x.shape[:-1], node.groups, inputs)
    kept = [slice(before, before + n) for (before, _), n in zip(node.padding, node.output_size, strict=True)]
    axes = list(zip(node.input_size, node.stride, node.dilation, node.kernel_size, kept, strict=True))
    whole = [max(n * s + k * d, part.stop) for n, s, d, k, part in axes]
    y = np.zeros((node.batch, *whole, node.groups, outputs))
    for tap in itertools.product(*map(range, node.kernel_size)):
        places = (slice(t * d, t * d + n * s, s) for t, (n, s, d, _, _) in zip(tap, axes, strict=True))
        weights = w[:, :, *tap].reshape(node.groups, inputs, outputs)
        y[:, *places] += np.einsum("...gi,gio->...go", x, weights)
    y = y[:, *kept].reshape(node.batch, *node.output_size, node.out_channels)
    return y if node.channels_last else np.moveaxis(y, -1, 1)


def sums(node, x, w):
    """The sums of products alone, of float64 or complex128 operands."""
    if np.iscomplexobj(x) or np.iscomplexobj(w):
        real = sums(node, x.real, w.real) - sums(node, x.imag, w.imag)
        return real + 1j * (sums(node, x.real, w.imag) + sums(node, x.imag, w.real))
    if isinstance(node, cd.ConvNode):
        return oracle.convolve(replace(node, activation=None), x, w)
    if isinstance(node, cd.ConvTransposeNode):
        return _transposed_sums(node, x, w)
    if isinstance(node, cd.GemmNode):
        return (x.mT if node.transpose_a else x) @ (w.mT if node.transpose_b else w)
    x = np.moveaxis(x, -1, 1) if node.channels_last else x
    return x.reshape(node.batch, node.in_features) @ w.T


def _widened(array):
    array = array.dequantize() if isinstance(array, cd.QuantizedWeights) else array
    return np.asarray(array).astype("complex128" if np.iscomplexobj(array) else "float64")


def _placed(array, place):
    if isinstance(array, cd.QuantizedWeights):
        return array.of(array.blocks, array.shape, place(array.stored))
    return None if array is None else place(array)


def _draw(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        low, high = max(np.iinfo(dtype).min, -128), min(np.iinfo(dtype).max, 255)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def crowded(rng, shape, dtype, zero_point, outliers=0.01, spread=20):
    """8-bit activations as networks have them: near their zero point, but for a share of any value."""
    limits = np.iinfo(dtype)
    usual = np.clip(zero_point + rng.normal(0, spread, shape), limits.min, limits.max).astype(dtype)
    return np.where(rng.random(shape) < outliers, _draw(rng, shape, dtype), usual)


@dataclass(frozen=True, eq=False)
class Case:
    node: object
    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray | None = None
    residual: np.ndarray | None = None
    quantization: dict = field(default_factory=dict)  # keywords of `prepare`
    is_uneven: bool = False  # an outlier keeps a running sum large, so that every later term rounds it

    @staticmethod
    def random(node, rng, *, has_bias=True, quantization=None):
        case = Case(node, _draw(rng, node.input_shape, node.dtype), None, quantization=quantization or {})
        has_bias = has_bias and not case.is_product
        bias_dtype = "float32" if node.is_requantized else case.dtype
        w = _draw(rng, node.weight_shape, node.weight_dtype)
        return replace(
            case,
            w=quantized(w, node.blocks) if node.blocks else w,
            bias=_draw(rng, node.output_shape[channel_axis(node)], bias_dtype) if has_bias else None,
            residual=_draw(rng, node.output_shape, case.dtype) if node.residual else None,
        )

    @property
    def is_product(self):
        """Whether the weights are an argument of each call."""
        return isinstance(self.node, cd.GemmNode) and not self.node.is_rhs_constant

    @property
    def dtype(self):
        is_float = "scale" in self.quantization and not self.node.is_requantized
        return np.dtype("float32") if is_float else self.node.output_dtype

    def prepare(self, impl, place=np.asarray):
        """A function `run(out=None)`. Every operand goes through `place` first."""
        operands = self.x, self.w, self.bias, self.residual
        x, w, bias, residual = (_placed(array, place) for array in operands)
        primitive = impl.prepare(*() if self.is_product else (w, bias), **self.quantization)
        inputs = (x, w) if self.is_product else (x,)
        return lambda out=None: primitive(*inputs, out=out, residual=residual)

    def _for_each_channel(self, values):
        trailing = len(self.node.output_shape) - 2 if channel_axis(self.node) == 1 else 0
        return _widened(values).reshape(-1, *[1] * trailing)

    def _weight_zero_points(self):
        node, points = self.node, _widened(self.quantization.get("weight_zero_point", 0))
        if not points.ndim or (isinstance(node, cd.GemmNode) and not node.transpose_b):
            return points
        if isinstance(node, cd.ConvTransposeNode):
            by_input = points.reshape(node.groups, -1).repeat(node.in_channels // node.groups, axis=0)
            return by_input.reshape(*by_input.shape, *[1] * node.rank)
        return points.reshape(-1, *[1] * (1 if isinstance(node, cd.GemmNode) else self.w.ndim - 1))

    def _total(self, each):
        """The result before the activation, with `each` applied to every operand."""
        x = _widened(self.x) - self.quantization.get("input_zero_point", 0)
        y = sums(self.node, each(x), each(_widened(self.w) - self._weight_zero_points()))
        y = y * each(self._for_each_channel(self.quantization.get("scale", 1)))
        y = y if self.bias is None else y + each(self._for_each_channel(self.bias))
        if self.residual is None:
            return y
        zero, scale = (
            self.quantization.get("residual_zero_point", 0),
            self.quantization.get("residual_scale", 1),
        )
        return y + each((_widened(self.residual) - zero) * scale)

    @cached_property
    def expected(self):
        activation = self.node.activation
        with np.errstate(all="ignore"):
            y = self._total(np.asarray)
            if self.dtype.kind in "iu" and not is_quantized(self.node):  # these wrap around
                y = _widened(np.asarray(y).astype("int64").astype(self.dtype))
            if activation is not None:
                name, *constants = activation if isinstance(activation, tuple) else [activation]
                y = oracle.ACTIVATIONS[name](y, *constants)
        if not self.node.is_requantized:
            return y
        y = y / self.quantization.get("output_scale", 1) + self.quantization.get("output_zero_point", 0)
        return np.clip(y, np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)

    @cached_property
    def _magnitude(self):
        return self._total(lambda array: np.nan_to_num(abs(array), posinf=0))

    @cached_property
    def _balanced(self):
        """The absolute inputs times their channel's gain, and the absolute weights over it."""
        node, (x, w) = self.node, (np.nan_to_num(abs(_widened(a)), posinf=0) for a in (self.x, self.w))
        grouped = w.reshape(node.groups, len(w) // node.groups, *w.shape[1:])
        gains = grouped.sum((2 if node.is_transposed else 1, *range(3, grouped.ndim)), keepdims=True)
        w = (grouped / np.where(gains, gains, 1)).reshape(w.shape)
        return x * self._for_each_channel(gains), w

    def _for_each_filter(self, w):
        """The sum of each output channel's weights."""
        totals = w.sum(tuple(range(2, w.ndim)))
        if self.node.is_transposed:
            totals = totals.reshape(self.node.groups, len(w) // self.node.groups, w.shape[1])
        return self._for_each_channel(totals.sum(1))

    def _window_norms(self, x, w):
        x, w = (np.nan_to_num(_widened(array), posinf=0, neginf=0) ** 2 for array in (x, w))
        return np.sqrt(sums(self.node, x, np.ones_like(w))) * np.sqrt(self._for_each_filter(w))

    @cached_property
    def _winograd_norms(self):
        return self._window_norms(*self._balanced)

    @cached_property
    def _fft_norms(self):
        x, w = self._balanced
        return oracle.window_maxima(self.node, x) * self._for_each_filter(w)

    @cached_property
    def _norms(self):
        x, w = (np.nan_to_num(_widened(array), posinf=0, neginf=0) ** 2 for array in (self.x, self.w))
        return np.sqrt(sums(self.node, x, np.ones_like(w)) * sums(self.node, np.ones_like(x), w))

    def _error_of_rounded_spans(self, steps):
        """Each input moves by half a step of its span's largest, and an activation may stretch that."""
        node, span = self.node, self.node.blocks.span
        rows = node.matrices(np.nan_to_num(abs(_widened(self.x)), posinf=0), np.empty((0, 0)))[0]
        rows = rows.reshape(*node.output_shape[:-1], node.depth)
        largest = np.maximum.reduceat(rows, range(0, node.depth, span), -1).repeat(span, -1)
        return largest[..., : node.depth] @ abs(_widened(self.w)).T * (0.5 / steps) * 1.6

    def allowed_error(self, impl):
        if self.node.is_requantized:  # `expected` is not rounded
            return 0.5 + 1e-6 * (1 + self._magnitude) / self.quantization.get("output_scale", 1)
        if self.dtype.kind in "iu":
            return 0
        epsilon = np.finfo("float64" if self.dtype in (np.float64, np.complex128) else "float32").eps
        plain = max(PLAIN_ERROR, self.node.depth // 2 * self.is_uneven)
        error, is_winograd = plain * epsilon * self._magnitude, impl.type & cd.ImplDescType.winograd
        is_rounded = impl.arithmetic == "int16" and not (is_quantized(self.node) or self.node.blocks)
        if is_rounded and is_winograd:
            error = error + ROUNDED_WINOGRAD_ERROR * epsilon * self._window_norms(self.x, self.w)
        elif is_rounded:
            error = error + ROUNDED_ERROR * epsilon * self._norms
        if is_winograd and not is_quantized(self.node):
            error = error + WINOGRAD_ERROR * epsilon * self._winograd_norms
        if impl.type & cd.ImplDescType.fft:
            error = error + FFT_ERROR * epsilon * self._fft_norms
        if self.node.blocks and impl.arithmetic.startswith("int"):
            error = error + self._error_of_rounded_spans(np.iinfo(impl.arithmetic).max)
        if self.node.activation is not None:
            error = error + 4 * epsilon
        limits = ml_dtypes.finfo(self.dtype)
        rounding = float(limits.eps) / 2 * (np.nan_to_num(abs(self.expected), posinf=0) + error)
        return (
            error + rounding + float(limits.smallest_subnormal) * (1 + self.node.depth * (limits.bits >= 32))
        )

    def check(self, impl, y):
        """Assert that `y` is right, and not finite exactly where the float64 result is not."""
        context = f"{impl.family.name} {impl!r} on {self.node!r}"
        assert (y.shape, y.dtype.newbyteorder("=")) == (self.node.output_shape, self.dtype), context
        y, expected = _widened(y), self.expected
        with np.errstate(invalid="ignore"):
            is_right = (abs(y - expected) <= self.allowed_error(impl)) | (y == expected)
        wrong = np.argwhere(~(is_right | (np.isnan(y) & np.isnan(expected))))
        if len(wrong):
            first = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong)} of {math.prod(y.shape)} outputs are wrong, first {y[first]} "
                f"for {expected[first]} at {first}: {context}"
            )
