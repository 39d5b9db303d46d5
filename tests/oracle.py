"""Convolution in float64 by the textbook, sharing no code with the package, and data to try it on."""

import itertools
import math

import numpy as np

import cpudispatch as cd
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "clip": np.clip,
}

PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def padded(node, x):
    """With channels last."""
    x = x if node.channels_last else np.moveaxis(x, 1, -1)
    return np.pad(x, [(0, 0), *node.padding, (0, 0)], PADDING_MODES[node.padding_mode if x.size else "zeros"])


def convolve(node, x, w, bias=None, residual=None):
    x, w = np.asarray(x).astype("float64"), np.asarray(w).astype("float64")
    x = padded(node, x)
    inputs, outputs = w.shape[1], w.shape[0] // node.groups
    y = np.zeros((node.batch, *node.output_size, node.groups, outputs))
    with np.errstate(all="ignore"):
        for tap in itertools.product(*map(range, w.shape[2:])):
            spans = zip(tap, node.dilation, node.stride, node.output_size, strict=True)
            seen = x[:, *(slice(t * d, t * d + n * s, s) for t, d, s, n in spans)]
            seen = seen.reshape(*seen.shape[:-1], node.groups, inputs)
            weights = w[:, :, *tap].reshape(node.groups, outputs, inputs)
            y += np.einsum("...gi,goi->...go", seen, weights, optimize=node.groups == 1)
        y = y.reshape(*y.shape[:-2], w.shape[0]) + (0 if bias is None else np.asarray(bias).astype("float64"))
        y = y if node.channels_last else np.moveaxis(y, -1, 1)
        y = y + (0 if residual is None else np.asarray(residual).astype("float64"))
        if node.activation is None:
            return y
        name, *constants = node.activation if isinstance(node.activation, tuple) else [node.activation]
        return ACTIVATIONS[name](y, *constants)


def window_maxima(node, x):
    """For each output, the largest of the inputs that it reads, which are not negative."""
    x = padded(node, x)
    x = x.reshape(*x.shape[:-1], node.groups, node.weight_shape[1]).max(-1, initial=0)
    y = np.zeros((node.batch, *node.output_size, node.groups))
    for tap in itertools.product(*map(range, node.kernel_size)):
        spans = zip(tap, node.dilation, node.stride, node.output_size, strict=True)
        y = np.maximum(y, x[:, *(slice(t * d, t * d + n * s, s) for t, d, s, n in spans)])
    y = y.repeat(node.out_channels // node.groups, -1)
    return y if node.channels_last else np.moveaxis(y, -1, 1)


def operands(node, rng, *, integers=False):
    """x, weights, bias and residual (or None). Sums of the small integers are exact in float32."""

    def draw(shape, dtype):
        values = rng.integers(-3, 4, shape) if integers else rng.standard_normal(shape)
        return (abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)

    x, w = draw(node.input_shape, node.dtype), draw(node.weight_shape, node.weight_dtype)
    residual = draw(node.output_shape, node.output_dtype) if node.residual else None
    return x, w, draw(node.out_channels, node.output_dtype), residual


def every_impl(node, max_isa=None):
    """Each family's best plan on each instruction set, also where two families share a name.

    Numba takes seconds for a kernel, so its families come with one type, instruction set and tile. The tests
    in test_numba_families.py have the others.
    """
    ranking = Ranking(node, max_isa)
    for family, target in ranking.runnable():
        plans = family.plans(node, target)
        if family.flags & cd.ImplDescType.numba:
            is_usual = target is ranking.targets[0] and node.dtype == node.weight_dtype == "float32"
            plans = [plan for plan in plans if is_usual and getattr(plan, "vectors", 2) == 2]
        if plans:
            plan = min(plans, key=lambda plan: family.estimate(node, plan, target))
            yield Impl(node, family, plan, target, 0.0)


def without_numba(impls):
    return [impl for impl in impls if not impl.type & cd.ImplDescType.numba]


def random_node(rng, **options):
    """A small convolution of any rank, with the odd extents that tiles and vectors do not divide."""
    rank = rng.choice([1, 2, 2, 2, 3])
    groups = rng.choice([1, 1, 1, 2, 3, 9, 16])
    inputs = rng.choice([1, 2, 3, 8, 17] if groups < 9 else [1, 1, 1, 4])
    outputs = rng.choice([1, 3, 8, 16, 19, 48] if groups < 9 else [1, 1, 2, 4])
    kernel = rng.choice([1, 2, 3, 3, 3, 5, 7] if rank < 3 else [1, 2, 3], rank)
    kernel = np.ones(rank, int) if rng.random() < 0.15 else kernel
    stride = rng.choice([1, 2, 3], rank) if rng.random() < 0.4 else 1
    dilation = rng.choice([1, 2, 3], rank) if rng.random() < 0.3 else np.ones(rank, int)
    padding = rng.choice([0, 0, 1, 1, 2, 5], (rank, 2)) * (rng.random() < 0.75)
    least = np.maximum((kernel - 1) * dilation + 1 - padding.sum(1), 1)
    size = least + rng.integers(0, {1: 500, 2: 30, 3: 7}[rank], rank)
    batch, channels_last = rng.choice([1, 1, 2, 3]), bool(rng.integers(2))
    shape = (batch, *size, groups * inputs) if channels_last else (batch, groups * inputs, *size)
    options = {"channels_last": channels_last, "residual": bool(rng.integers(2))} | options
    return cd.ConvNode(
        shape, (groups * outputs, inputs, *kernel), stride, padding, dilation, groups, **options
    )


def assert_close(y, expected, tolerance, context=""):
    """Within `tolerance` of the largest output, and not finite in exactly the same way."""
    assert y.shape == expected.shape, context
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        y.astype("float64"), expected, rtol=0, atol=tolerance * largest, err_msg=str(context)
    )
