"""Seeded cases of every native operator, and of random networks, against ONNX Runtime."""

import dataclasses
import os

import numpy as np
import pytest
from onnx import helper
from onnx_support import Sketch, assert_close

import cpudispatch as cd
from cpudispatch.machine.cpu import usable_isas

SEEDS = int(os.environ.get("MODEL_SEEDS", "10"))  # raise it for a longer search


def window(s, rank, *, auto_pad=True):
    """Attributes of a convolution or a pool, and an image size that they fit."""
    kernel, dilation = s.ints(1, 4, rank), s.pick([1] * rank, s.ints(1, 3, rank))
    attributes = {"kernel_shape": kernel, "strides": s.ints(1, 3, rank), "dilations": dilation}
    # ONNX Runtime has no automatic padding with a dilation, or with a stride beyond the kernel.
    is_plain = max(dilation) == 1 and all(np.less_equal(attributes["strides"], kernel))
    if auto_pad and is_plain and s.pick(True, False):
        attributes["auto_pad"] = s.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        attributes["pads"] = [int(s.random.integers(taps)) for taps in kernel * 2]
    sizes = [
        taps * gap + extra for taps, gap, extra in zip(kernel, dilation, s.ints(0, 9, rank), strict=True)
    ]
    return attributes, sizes


def any_tensor(s, low_rank=1, dtype=np.float32):
    shape = [s.pick(1, 2, 3, 5, 8, 19) for _ in range(s.pick(*range(low_rank, 5)))]
    if np.dtype(dtype).kind == "f":
        return s.normal(*shape, dtype=dtype)
    return s.random.integers(-100, 100, shape).astype(dtype)


def any_type(s):
    return s.pick(np.float32, np.float32, np.float64, np.int64, np.uint8, np.int32)


def convolution(s, operator):
    rank, groups, inputs, outputs = s.pick(1, 2, 2, 3), s.pick(1, 1, 2, 8), s.pick(1, 3, 16), s.pick(1, 5, 16)
    attributes, sizes = window(s, rank)
    x = s.shuffled_input(s.normal(s.pick(1, 2), groups * inputs, *sizes))
    channels = (groups * outputs, inputs)
    if operator == "ConvTranspose":
        channels = (groups * inputs, outputs)
        if "pads" in attributes:
            attributes["output_padding"] = [int(s.random.integers(step)) for step in attributes["strides"]]
            attributes["pads"] = [min(pad, 1) for pad in attributes["pads"]]
    weights = s.normal(*channels, *attributes["kernel_shape"])
    bias = s.pick([], [s.normal(groups * outputs)])
    return s.node(
        operator, x, s.input(weights) if s.pick(0, 0, 0, 1) else weights, *bias, group=groups, **attributes
    )


def conv(s):
    return convolution(s, "Conv")


def conv_transpose(s):
    return convolution(s, "ConvTranspose")


def conv_integer(s):
    """The weights have seven bits, with which ONNX Runtime's sums cannot saturate."""
    attributes, sizes = window(s, 2)
    x = np.uint8(s.ints(0, 255, (2, 6, *sizes)))
    weights = np.uint8(s.ints(0, 127, (8, 3, *attributes["kernel_shape"])))
    return s.node(
        "ConvInteger", s.shuffled_input(x), weights, s.input(np.uint8(9)), np.uint8(60), group=2, **attributes
    )


def wide_strided_conv(s):
    """So many channels that it is split into phases."""
    kernel = s.pick([3, 3], [3, 3], s.ints(3, 6, 2))
    x = s.normal(s.pick(1, 2), s.pick(64, 67), *s.ints(44, 55, 2))
    weights, pads = s.normal(s.pick(64, 70), x.shape[1], *kernel), s.pick([1] * 4, s.ints(0, 4, 4))
    y = s.node("Conv", s.shuffled_input(x), weights, s.normal(len(weights)), strides=[2, 2], pads=pads)
    return s.node(s.pick("Relu", "Neg", "LeakyRelu"), y)


def upsampling_conv(s):
    """A transposed convolution whose stride divides its kernel."""
    rank, inputs, outputs = s.pick(1, 2, 2, 3), s.pick(1, 5, 32), s.pick(1, 3, 16)
    strides = s.ints(1, 3, rank)
    weights = s.normal(inputs, outputs, *np.multiply(strides, s.ints(1, 3, rank)))
    extra = [int(s.random.integers(step)) for step in strides]
    x = s.shuffled_input(s.normal(s.pick(1, 2), inputs, *s.ints(9, [60, 30, 14][rank - 1], rank)))
    geometry = {"strides": strides, "pads": s.ints(0, 2, 2 * rank), "output_padding": extra}
    y = s.node("ConvTranspose", x, weights, *s.pick([], [s.normal(outputs)]), **geometry)
    return s.node(s.pick("Relu", "Neg", "LeakyRelu"), y)


def quantized_layers(s):
    """The weights have seven bits, with which ONNX Runtime's sums cannot saturate."""
    attributes, sizes = window(s, 2)
    x = s.shuffled_input(np.uint8(s.ints(0, 255, (2, 6, *sizes)))), 0.02, np.uint8(119)
    scales = np.abs(s.normal(*s.pick([], [8]))) / 50 + np.float32(0.001)
    rest = scales, np.zeros(scales.shape, np.int8), 0.07, np.uint8(100)
    kernel, matrix = (
        np.int8(s.ints(-63, 63, shape)) for shape in ((8, 3, *attributes["kernel_shape"]), (sizes[1], 8))
    )
    bias = s.pick([], [np.int32(s.ints(-999, 999, 8))])
    return [
        s.node("QLinearConv", *x, kernel, *rest, *bias, group=2, **attributes),
        s.node("QLinearMatMul", *x, matrix, *rest),
    ]


def matmul(s):
    m, n, k = (s.pick(1, 3, 16, 37) for _ in range(3))
    a = s.normal(*s.pick([k], [m, k], [2, m, k], [3, 1, m, k]))
    b = s.normal(*s.pick([k], [k, n], [2, k, n], [1, 2, k, n]))
    return s.node("MatMul", s.shuffled_input(a), s.shuffled_input(b) if s.pick(0, 1) else b)


def gemm(s):
    m, n, k = (s.pick(1, 3, 16, 37) for _ in range(3))
    flips = {"transA": s.pick(0, 1), "transB": s.pick(0, 1)}
    a, b = s.normal(*[m, k][:: 1 - 2 * flips["transA"]]), s.normal(*[k, n][:: 1 - 2 * flips["transB"]])
    c = s.normal(*s.pick([], [n], [m, 1], [m, n]))
    operands = [s.input(item) if s.pick(0, 1) else item for item in (b, c)]
    return s.node("Gemm", s.input(a), *operands, alpha=s.pick(1.0, 0.5), beta=s.pick(1.0, 2.0), **flips)


def pool(s):
    rank = s.pick(1, 2, 2, 3)
    attributes, sizes = window(s, rank)
    x = s.shuffled_input(s.normal(s.pick(1, 2), s.pick(1, 3, 16, 41), *sizes))
    if "SAME" not in attributes.get("auto_pad", ""):
        attributes["ceil_mode"] = s.pick(0, 1)
    if s.pick(0, 1):
        return s.node("MaxPool", x, **attributes)
    return s.node("AveragePool", x, count_include_pad=s.pick(0, 1), **attributes)


def reduction(s):
    x = any_tensor(s, 3)
    name = s.pick("Mean", "Sum", "Max", "Min", "L2", "Global")
    if name == "Global":
        return s.node(s.pick("GlobalAveragePool", "GlobalMaxPool"), s.shuffled_input(x))
    axes = s.random.permutation(x.ndim)[: s.pick(1, 2, 3)] - s.pick(0, x.ndim)
    return s.node(f"Reduce{name}", s.shuffled_input(x), axes, keepdims=s.pick(0, 1))


def position_of_extreme(s):
    x = np.round(any_tensor(s, dtype=s.pick(np.float32, np.float64)) * 2)  # with ties
    options = {
        "axis": s.pick(*range(-1, x.ndim)),
        "keepdims": s.pick(0, 1),
        "select_last_index": s.pick(0, 1),
    }
    return s.node(s.pick("ArgMax", "ArgMin"), s.shuffled_input(x), **options)


def broadcast(s):
    dtype = s.pick(np.float32, np.float32, np.float64, np.int64)
    a = any_tensor(s, dtype=dtype)
    b = a[tuple(s.pick(slice(None), slice(1)) for _ in a.shape)][(0,) * s.pick(0, 1)] * 2 + 1
    a, b = s.pick((a, b), (b, a))
    operands = s.shuffled_input(np.asarray(a)), s.shuffled_input(np.asarray(b))
    name = s.pick("Add", "Sub", "Mul", "Max", "Min", "Where", "Div" if dtype != np.int64 else "Add")
    if name == "Where":
        return s.node("Where", s.node(s.pick("Less", "GreaterOrEqual", "Equal"), *operands), *operands)
    return s.node(name, *operands)


def activations(s):
    s.opset = 20
    x = s.shuffled_input(any_tensor(s) * 4)
    names = (
        "Relu Sigmoid Tanh Erf Gelu HardSwish HardSigmoid LeakyRelu Elu Selu Softplus Mish Softsign Abs Neg"
    )
    y = s.node(s.pick(*names.split(), "Exp", "Floor", "Ceil", "Round"), x)
    return [y, s.node("Log", s.node("Sqrt", s.node("Abs", x))), s.node("Gelu", x, approximate="tanh")]


def cast(s):
    types = np.float32, np.float64, np.float16, np.int64, np.int32, np.uint8, np.int8, np.bool_
    source, target = s.pick(*types), s.pick(*types)
    target = np.float32 if (source, target) == (np.float64, np.float16) else target
    x = (np.abs(any_tensor(s)) * 20).astype(source)
    return s.node("Cast", s.shuffled_input(x), to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))


def softmax(s):
    s.opset = s.pick(11, 13)
    x = any_tensor(s, dtype=s.pick(np.float32, np.float64)) * 5
    return s.node(s.pick("Softmax", "LogSoftmax"), s.shuffled_input(x), axis=s.pick(*range(-1, x.ndim)))


def normalisation(s):
    x = s.normal(2, s.pick(3, 16), s.pick(1, 7), s.pick(5, 40)) + 3
    name, source = s.pick("Layer", "Layer", "Instance", "Batch", "LRN"), s.shuffled_input(x)
    if name == "LRN":
        return s.node("LRN", source, size=s.pick(3, 5), alpha=0.1)
    if name == "Layer":
        axis = s.pick(-1, -1, 2, 1)
        return s.node("LayerNormalization", source, *s.normal(2, *x.shape[axis:]), axis=axis)
    parameters = np.abs(s.normal(4 if name == "Batch" else 2, x.shape[1])) + 0.1
    return s.node(f"{name}Normalization", source, *parameters)


def resize(s):
    x = s.normal(s.pick(1, 2), s.pick(1, 3, 16), *s.ints(2, 12, 2))
    transformations = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    attributes = {
        "mode": s.pick("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": s.pick(*transformations),
        "nearest_mode": s.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    scales = [1.0, 1.0, s.pick(1, 2, 3, 0.5, 1.5), s.pick(1, 2, 0.75, 2.5)]
    target = s.pick([scales], ["", [*x.shape[:2], *s.ints(1, 30, 2)]])
    return s.node("Resize", s.shuffled_input(x), "", *target, **attributes)


def pad(s):
    x = any_tensor(s, dtype=any_type(s))
    mode = s.pick("constant", "edge", "reflect", "wrap")
    pads = [
        int(s.random.integers(-(length > 2 and mode == "constant"), min(length, 3))) for length in x.shape * 2
    ]
    return s.node("Pad", s.shuffled_input(x), pads, x.dtype.type(7), mode=mode)


def slices(s):
    x = any_tensor(s, dtype=any_type(s))
    axes = s.random.permutation(x.ndim)[:2]
    starts, ends = ([s.pick(0, 1, -1, -2, 4, 100, -100) for _ in axes] for _ in range(2))
    return s.node("Slice", s.shuffled_input(x), starts, ends, axes, [s.pick(1, 1, 2, -1, -3) for _ in axes])


def concat_and_split(s):
    x = any_tensor(s, dtype=any_type(s))
    axis = s.pick(*range(-1, x.ndim))
    joined = s.node("Concat", s.shuffled_input(x), x[::-1], s.shuffled_input(x + 1), axis=axis)
    return [joined, *s.node("Split", joined, [1, 3 * x.shape[axis] - 1], axis=axis, outputs=2)]


def gather(s):
    x = any_tensor(s, dtype=any_type(s))
    axis = s.pick(*range(x.ndim))
    indices = s.ints(-x.shape[axis], x.shape[axis] - 1, s.pick([], [1], [7], [2, 3]))
    indices = np.array(indices, s.pick(np.int32, np.int64))
    return s.node("Gather", s.shuffled_input(x), s.input(indices) if s.pick(0, 1) else indices, axis=axis)


def reshapes(s):
    x = s.shuffled_input(s.normal(2, 12, 4, 6))
    choices = [
        lambda x: s.node("DepthToSpace", x, blocksize=2, mode=s.pick("DCR", "CRD")),
        lambda x: s.node("SpaceToDepth", x, blocksize=2),
        lambda x: s.node("Tile", x, s.ints(1, 2, 4)),
        lambda x: s.node("Expand", s.node("Unsqueeze", x, [2]), [3, 1, 1]),
        lambda x: s.node("Flatten", x, axis=s.pick(0, 1, 2, 4)),
    ]
    y = s.node("Reshape", s.pick(*choices)(x), s.pick([0, -1], [4, -1, 3], [-1, 2, 1, 6]))
    return s.node("Neg", y) if s.pick(0, 1) else y


def quantization(s):
    x = any_tensor(s, 2)
    source = s.shuffled_input(x)
    scale = np.abs(s.normal(*s.pick([], x.shape[1:2]))) / 20 + np.float32(0.001)
    zero = np.full(scale.shape, 9, s.pick(np.uint8, np.int8))
    steps = s.node("QuantizeLinear", source, scale, zero)
    return [
        steps,
        s.node("DequantizeLinear", steps, scale, zero),
        *s.node("DynamicQuantizeLinear", source, outputs=3),
    ]


def network(s):
    """Layers with branches that are added, joined and read twice, so that passes and buffers interact."""
    values = [(s.input(s.normal(s.pick(1, 2), 8, 10, 12)), 8)]
    for _ in range(14):
        (x, channels), (other, other_channels) = s.pick(*values[-3:]), s.pick(*values)
        outputs, kernel = s.pick(8, 16), s.pick(1, 3)
        weights = s.normal(outputs, channels, kernel, kernel) / np.float32(kernel * channels**0.5)
        match s.pick(
            "conv", "conv", "padded", "norm", "scale", "join", "join", "act", "silu", "pool", "half"
        ):
            case "conv":
                values.append((s.node("Conv", x, weights, pads=[kernel // 2] * 4), outputs))
            case "padded":
                padded = s.node("Pad", x, [0, 0, kernel - 1, 0, 0, 0, 0, kernel - 1], s.pick(0.0, 0.0, 1.0))
                values.append((s.node("Conv", padded, weights, s.normal(outputs)), outputs))
            case "norm":
                values.append(
                    (s.node("BatchNormalization", x, *np.abs(s.normal(4, channels)) + 0.5), channels)
                )
            case "scale":
                factor = np.abs(s.normal(*s.pick([], [channels, 1, 1], [12]))) + np.float32(0.5)
                values.append(
                    (s.node(s.pick("Mul", "Add", "Sub"), *s.pick((x, factor), (factor, x))), channels)
                )
            case "join" if channels == other_channels:
                values.append((s.node("Add", x, other), channels))
            case "join":
                values.append((s.node("Concat", x, other, axis=1), channels + other_channels))
            case "act":
                values.append((s.node(s.pick("Relu", "LeakyRelu", "HardSwish", "Tanh"), x), channels))
            case "silu":
                values.append((s.node("Mul", s.node("Sigmoid", x), x), channels))
            case "pool":
                values.append((s.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), channels))
            case "half":
                values.append(
                    (s.node("Slice", x, [channels // 2], [channels], [1]), channels - channels // 2)
                )
    return list(dict.fromkeys(name for name, _ in (values[-1], values[-2], s.pick(*values[1:]))))


def joins(s):
    """Every kind of layer reads some channels of a join, and writes some of the next."""
    size = s.pick([12, 16], [12, 16], [2, 2], [8, 2])
    x, channels = s.node("Conv", s.input(s.normal(s.pick(1, 2), 3, *size)), s.normal(32, 3, 1, 1)), 32

    def conv(x, inputs, outputs, kernel, dilation=1, **options):
        weights = s.normal(outputs, inputs, kernel, kernel) / np.float32(kernel * inputs**0.5)
        geometry = {"pads": [kernel // 2 * dilation] * 4, "dilations": [dilation] * 2}
        return s.node("Conv", x, weights, s.normal(outputs), **geometry, **options)

    def branch(x, inputs):
        outputs, kernel = s.pick(1, 8, 19, 32), s.pick(1, 3, 3, 5)
        match s.pick("conv", "conv", "silu", "depthwise", "sum", "pool", "resize", "up", "same"):
            case "conv":
                return conv(x, inputs, outputs, kernel), outputs
            case "silu":
                y = conv(x, inputs, outputs, kernel)
                return s.node("Mul", y, s.node("Sigmoid", y)), outputs
            case "depthwise":
                return conv(x, 1, inputs, kernel, s.pick(1, 2), group=inputs), inputs
            case "sum":
                return s.node("Add", x, s.pick(conv(x, inputs, inputs, kernel), s.node("Tanh", x))), inputs
            case "pool":
                return s.node("MaxPool", x, kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4), inputs
            case "resize":
                small = conv(x, inputs, outputs, kernel, strides=[2, 2])
                return s.node("Resize", small, "", [1.0, 1, 2, 2], mode=s.pick("nearest", "linear")), outputs
            case "up":
                small = s.node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
                return s.node(
                    "ConvTranspose", small, s.normal(inputs, outputs, 2, 2) / 4, strides=[2, 2]
                ), outputs
        return x, inputs

    results = []
    for _ in range(3):
        widths = [first := s.pick(1, 8, 11), channels - first]
        parts = list(zip(s.node("Split", x, widths, axis=1, outputs=2), widths, strict=True))[
            :: s.pick(1, 1, -1)
        ]
        parts += [branch(*s.pick(*parts))]
        parts += [branch(*s.pick(*parts))]
        parts = parts[s.pick(0, 0, 1) :] if parts[1][1] > 11 else parts
        x, channels = s.node("Concat", *(name for name, _ in parts), axis=1), sum(width for _, width in parts)
        results.append(s.pick(x, parts[-1][0]))
        if s.pick(0, 1):
            x, channels = conv(x, channels, 24, 1), 24
    return list(dict.fromkeys([x, s.pick(*results)]))


CASES = [
    *(wide_strided_conv, upsampling_conv, quantized_layers, position_of_extreme, joins),
    *(conv, conv_transpose, conv_integer, matmul, gemm, pool, reduction, broadcast, activations, cast),
    *(softmax, normalisation, resize, pad, slices, concat_and_split, gather, reshapes, quantization, network),
]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_onnx_runtime(case, seed):
    sketch = Sketch(seed)
    outputs = case(sketch)
    sketch.check(*([outputs] if isinstance(outputs, str) else outputs))


ROW_KERNEL_CASES = [
    pool,
    reduction,
    position_of_extreme,
    broadcast,
    activations,
    cast,
    softmax,
    normalisation,
    gather,
    quantization,
]


@pytest.mark.parametrize("width", ["any", "sse42", "avx", "512 bits"])
@pytest.mark.parametrize("case", ROW_KERNEL_CASES)
def test_agrees_with_other_vector_widths(case, width, monkeypatch):
    if width == "512 bits":
        # AVX-512's code, compiled for whatever this host has.
        wide = dataclasses.replace(usable_isas()[0], vector_bytes=64)
        monkeypatch.setattr("cpudispatch.graph.lowering.context.usable_isas", lambda _: [wide])
    elif width != "any" and width not in [isa.name for isa in usable_isas()]:
        pytest.skip(f"this CPU has no {width}")
    for seed in range(max(SEEDS // 5, 1)):
        sketch = Sketch(seed)
        outputs = case(sketch)
        max_isa = None if width == "512 bits" else width
        sketch.check(*([outputs] if isinstance(outputs, str) else outputs), max_isa=max_isa)


@pytest.mark.parametrize("priority", ["jit_uni", "jit_uni_winograd", "jit_uni_dw", "gemm_any", "ref_any"])
def test_every_family_reads_and_writes_parts_of_a_join(priority):
    for seed in range(max(SEEDS // 3, 1)):
        s = Sketch(seed)
        s.check(*joins(s), priority=[priority], native=priority != "ref_any")


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
def test_the_first_nan_is_the_extreme_as_in_numpy(operator):
    s = Sketch()
    x = s.normal(4, 21)
    x[0, [5, 17]], x[1], x[2] = np.nan, np.inf, -np.inf
    (y,) = cd.load(s.model(s.node(operator, s.input(x), axis=1, keepdims=0))).run(None, s.feed)
    np.testing.assert_array_equal(y, getattr(x, operator.lower())(axis=1))


def run_rows(operator, x, *operands):
    s = Sketch()
    return cd.load(s.model(s.node(operator, s.input(x), *operands))).run(None, s.feed)[0]


ROW_LENGTHS = pytest.mark.parametrize("length", [3, 13, 128, 389, 4096, 5000])
EPSILON = np.finfo(np.float32).eps


@ROW_LENGTHS
def test_softmax_keeps_the_digits_of_every_probability(length):
    x = Sketch().normal(50, length) * 8
    gap = x.max(axis=1, keepdims=True) - x.astype(np.float64)
    expected = np.exp(-gap) / np.exp(-gap).sum(axis=1, keepdims=True)
    assert (abs(run_rows("Softmax", x) - expected) <= (8 + gap) * EPSILON * expected + 1e-37).all()


@ROW_LENGTHS
def test_layer_norm_keeps_its_digits_far_from_zero(length):
    x = Sketch().normal(60, length) + np.float32([0, 1, 1e3, -1e5]).repeat(15)[:, None]
    x[-1] = 1234.567
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    expected = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5)
    error = abs(run_rows("LayerNormalization", x, np.ones(length, np.float32)) - expected)
    assert (error <= 4 * EPSILON * (1 + abs(expected))).all()


def test_long_rows_keep_their_digits():
    s = Sketch()
    x = (s.normal(2, 3_000_001) + 100).astype(np.float64)
    source = s.input(np.float32(x))
    outputs = s.node("Softmax", source), s.node("LayerNormalization", source, np.ones(x.shape[1], np.float32))
    powers, centred = np.exp(x - 100), x - x.mean(axis=1, keepdims=True)
    expected = powers / powers.sum(axis=1, keepdims=True), centred / np.sqrt(x.var(axis=1)[:, None] + 1e-5)
    for result, truth in zip(cd.load(s.model(*outputs)).run(None, s.feed), expected, strict=True):
        np.testing.assert_allclose(result, truth, rtol=0, atol=2e-6 * truth.max())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_integer_products_are_exact(seed):
    """NumPy is the judge here, since ONNX Runtime's sums saturate on AVX2."""
    s = Sketch(seed)
    m, n, k = (s.pick(1, 3, 16, 37) for _ in range(3))
    left, right = s.pick((np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8), (np.int8, np.uint8))
    a, p = (np.array(s.ints(0, 255, shape)).astype(left) for shape in ([2, m, k], []))
    b, q = (np.array(s.ints(0, 255, shape)).astype(right) for shape in ([k, n], s.pick([], [n])))
    y = s.node("MatMulInteger", s.input(a), s.input(b) if s.pick(0, 1) else b, s.input(p), q)
    assert_close(cd.load(s.model(y)).run(None, s.feed), [(a.astype(np.int32) - p) @ (b.astype(np.int32) - q)])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_operators_that_end_a_detector(seed):
    s = Sketch(seed, opset=[11, 16][seed % 2])
    boxes, scores = np.abs(s.normal(2, 60, 4)) * 5, s.normal(2, 3, 60)
    limits = [s.pick(5, 100)], [s.pick(0.1, 0.5)], [s.pick(-9.0, 0.0)]
    chosen = s.node(
        "NonMaxSuppression", s.input(boxes), s.input(scores), *limits, center_point_box=s.pick(0, 1)
    )
    regions = np.sort(s.normal(5, 2, 2) * 8 + 9, axis=1).reshape(5, 4)
    sizes = {"output_height": 3, "output_width": 4, "sampling_ratio": s.pick(0, 2), "spatial_scale": 0.5}
    aligned = s.node("RoiAlign", s.input(s.normal(2, 3, 9, 11)), regions, s.ints(0, 1, 5), **sizes)
    picked = s.node("GatherND", s.input(scores), chosen)
    s.check(chosen, aligned, s.node("ScatterND", s.input(0 * scores), chosen, picked), native=False)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_the_nearest_neighbour_of_a_coordinate_between_two(rounding):
    s = Sketch()
    x = s.input(s.normal(1, 1, 7, 14))
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    s.check(*(s.node("Resize", x, "", "", [1, 1, size, size], **options) for size in range(15, 60)))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1_048_641), (2, 37, 101, 67), (1, 8209, 3, 5)])
def test_tensors_that_are_split_among_threads(shape):
    s = Sketch()
    x = s.node("Add", s.shuffled_input(s.normal(*shape)), s.shuffled_input(s.normal(*shape)))
    s.check(
        s.node("Transpose", x, perm=[0, 2, 3, 1]),
        s.node("MaxPool", x, kernel_shape=[1, 3]),
        s.node("ReduceMax", x, [1, 3]),
        s.node("Softmax", x, axis=1),
        s.node("Gather", x, s.input(np.array([0, -1, 0])), axis=2),
    )
