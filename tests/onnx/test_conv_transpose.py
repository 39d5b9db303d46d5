"""The transposed convolution's family, bit for bit against a sum of shifted products."""

import itertools

import numpy as np
import pytest

import cpudispatch as cd


def scattered(node, x, w):
    """Channels first, in float64."""
    full = [(n - 1) * s + (k - 1) * d + 1 + e for n, s, k, d, e in zip(
        node.input_size, node.stride, node.kernel_size, node.dilation, node.output_padding, strict=True
    )]  # fmt: skip
    y = np.zeros((node.batch, node.groups, w.shape[1], *full))
    x = x.reshape(node.batch, node.groups, w.shape[0] // node.groups, *node.input_size).astype(float)
    w = w.reshape(node.groups, -1, *w.shape[1:]).astype(float)
    for tap in itertools.product(*map(range, node.kernel_size)):
        geometry = zip(tap, node.dilation, node.stride, node.input_size, strict=True)
        where = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in geometry)
        y[(..., *where)] += np.einsum("ngi...,gio->ngo...", x, w[(..., *tap)])
    kept = (slice(before, size - after) for size, (before, after) in zip(full, node.padding, strict=True))
    return y[(..., *kept)].reshape(node.batch, node.out_channels, *node.output_size)


@pytest.mark.parametrize("seed", range(60))
def test_random_layers_match_exactly(seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([1, 2, 2, 3]), int(random.choice([1, 1, 2, 16]))
    inputs, outputs = (1, 1) if groups == 16 else random.choice([1, 3, 16], 2)
    size, kernel, stride, dilation = (random.integers(1, high, rank) for high in (8, 5, 4, 4))
    room = ((size - 1) * stride + (kernel - 1) * dilation) // 2
    dtype = random.choice(["float32", "float32", "float64", "float16"])
    x, w, bias = (
        random.integers(-2, 3, shape).astype(dtype)
        for shape in (
            (1 + seed % 2, groups * inputs, *size),
            (groups * inputs, outputs, *kernel),
            groups * outputs,
        )
    )
    last = seed % 3 > 0
    options = {
        "stride": stride,
        "padding": np.stack([random.integers(room + 1) for _ in range(2)], axis=1),
        "dilation": dilation,
        "groups": groups,
        "output_padding": random.integers(stride),
        "channels_last": last,
        "activation": "relu",
    }

    def laid_out(array):
        return np.moveaxis(array, 1, -1) if last else array

    node = cd.ConvTransposeNode(laid_out(x).shape, w.shape, dtype=dtype, residual=seed % 4 == 0, **options)
    residual = random.integers(-2, 3, node.output_shape).astype(dtype) if node.residual else None
    expected = laid_out(scattered(node, x, w) + bias.reshape(-1, *[1] * rank))
    expected = np.maximum(expected + (residual if node.residual else 0), 0)

    impl = cd.select_impl(node)
    assert impl.name.startswith("jit_")
    run = impl.prepare(w, bias)
    np.testing.assert_array_equal(impl.pack(w).weights(), w)
    np.testing.assert_array_equal(run(laid_out(x), residual=residual), expected)
    np.testing.assert_array_equal(
        cd.conv_transpose(laid_out(x), w, bias, residual=residual, **options), expected
    )


def test_a_nan_reaches_only_the_outputs_that_its_taps_do():
    x, w = np.ones((1, 8, 6, 6), np.float32), np.ones((8, 8, 3, 3), np.float32)
    x[0, 0, 2, 3] = np.nan
    expected = np.zeros((1, 8, 13, 13), bool)
    expected[..., 4:7, 6:9] = True
    np.testing.assert_array_equal(np.isnan(cd.conv_transpose(x, w, stride=2)), expected)
