"""GridSample, DeformConv, RoiAlign and GatherElements, against ONNX Runtime and on hostile coordinates."""

import numpy as np
import pytest
from onnx_support import Sketch, assert_close, parse, peer

import cpudispatch as cd

WILD = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**63])


def ours(s, *outputs):
    return cd.load(s.model(*outputs)).run(None, s.feed)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("opset", "mode", "sizes"),
    [
        (16, "bilinear", (5, 7)),
        (16, "bicubic", (5, 7)),
        (16, "nearest", (5, 7)),
        (20, "cubic", (2, 6)),
        (20, "linear", (4, 3, 5)),
        (20, "nearest", (4, 3, 5)),
    ],
)
def test_grid_sample(opset, mode, sizes, padding, align_corners):
    s = Sketch(len(mode + padding) + align_corners, opset)
    x = s.shuffled_input(s.normal(2, s.pick(1, 3, 75), *sizes))
    grid = s.input(2 * s.normal(2, *[6] * len(sizes), len(sizes)))
    y = s.node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)
    s.check(y)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_halfway_between_pixels(padding, align_corners):
    s = Sketch(opset=20)
    grid = s.input(np.float32(s.ints(-16, 16, (1, 20, 20, 2))) / 4)
    options = {"mode": "nearest", "padding_mode": padding, "align_corners": align_corners}
    s.check(s.node("GridSample", s.input(s.normal(1, 2, 4, 5)), grid, **options))


def test_grid_sample_along_one_axis_reads_nothing_from_outside():
    s = Sketch(opset=20)
    grid = np.float32([-9, 0.25, 1, 1.5, 1e30]).reshape(1, 5, 1)
    y = s.node("GridSample", s.input(np.float32([[[np.nan, 2, 6]]])), grid, align_corners=1)
    assert ours(s, y)[0].tolist() == [[[0, 3, 6, 3, 0]]]


@pytest.mark.parametrize("seed", range(8))
def test_deform_conv(seed):
    s = Sketch(seed)
    groups, offset_groups, stride, gap = s.pick(1, 2), s.pick(1, 2, 4), s.pick(1, 2), s.pick(1, 2)
    outputs = (9 - 2 * gap) // stride + 1, (8 - gap) // stride + 1
    offsets, mask = (s.input(2 * s.normal(2, offset_groups * taps, *outputs)) for taps in (12, 6))
    inputs = [s.input(s.normal(2, 8, 7, 8)), s.normal(6, 8 // groups, 3, 2), offsets, s.normal(6), mask]
    options = {
        "group": groups,
        "offset_group": offset_groups,
        "strides": [stride] * 2,
        "dilations": [gap] * 2,
    }
    s.check(s.node("DeformConv", *inputs[: 3 + seed % 3], pads=[1, 0, 2, 1], **options))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_at_wild_coordinates(mode):
    s = Sketch(opset=20)
    x, grid = s.input(np.float32([[[1, 2, 3]]])), s.input(WILD.reshape(1, -1, 1))
    paddings = ("zeros", "border", "reflection")
    results = ours(s, *(s.node("GridSample", x, grid, mode=mode, padding_mode=name) for name in paddings))
    zeros, border, reflection = (y.ravel().tolist() for y in results)
    assert (zeros, border) == ([0] * 8, [0, 3, 1, 3, 1, 3, 1, 3])
    assert set(reflection) <= {0, 1, 2, 3}


@pytest.mark.parametrize(("dtype", "grid_dtype"), [("u1", "f4"), ("i8", "f4"), ("f4", "f8"), ("f8", "f2")])
def test_grid_sample_of_other_types(dtype, grid_dtype):
    s = Sketch(opset=20)
    x, grid = np.array([[[10, 20, 40]]], dtype), np.array([[[-1], [-0.5], [0.5]]], grid_dtype)
    (y,) = ours(s, s.node("GridSample", s.input(x), s.input(grid), align_corners=1))
    assert (y.dtype, y.tolist()) == (x.dtype, [[[10, 15, 30]]])


def test_an_image_without_pixels_reads_as_zeros():
    s = Sketch(opset=20)
    x = s.input(s.normal(1, 2, 0, 3))
    sampled = s.node("GridSample", x, s.input(s.normal(1, 1, 1, 2)), padding_mode="border")
    pooled = s.node("RoiAlign", x, s.input(np.float32([[0, 0, 1, 1]])), [0])
    assert [y.ravel().tolist() for y in ours(s, sampled, pooled)] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("rank", [1, 3, 4])
def test_deform_conv_with_whole_offsets_is_a_convolution_of_a_shifted_image(rank):
    s = Sketch(rank)
    x, weights = s.normal(1, 4, *[4] * rank), s.normal(3, 4, *[2] * rank)
    offsets = np.zeros((1, 2**rank, rank, *[3] * rank), np.float32)
    offsets[:, :, -1] = 1
    (y,) = ours(s, s.node("DeformConv", s.input(x), weights, s.input(offsets.reshape(1, -1, *[3] * rank))))
    shifted = np.concatenate([x[..., 1:], 0 * x[..., :1]], -1)
    windows = np.lib.stride_tricks.sliding_window_view(shifted[0], weights.shape[1:])
    assert_close([y], [np.moveaxis(np.tensordot(windows, np.moveaxis(weights, 0, -1), rank + 1), -1, 1)])


def test_deform_conv_at_wild_offsets():
    s = Sketch()
    x, offsets = s.input(s.normal(1, 1, 8)), s.input(WILD.reshape(1, 1, 8))
    assert ours(s, s.node("DeformConv", x, s.normal(1, 1, 1), offsets, [7.0]))[0].tolist() == [[[7] * 8]]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 1, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(opset, samples, mode):
    s = Sketch(samples, opset)
    regions = np.sort(s.normal(19, 2, 2) * 8 + 9, axis=1).reshape(19, 4)
    regions[0] = -300, -200, 100, 400  # most of its samples are never visited
    options = {"output_height": 3, "output_width": 4, "sampling_ratio": samples, "spatial_scale": 0.5}
    x = s.shuffled_input(s.normal(2, 75 if samples else 3, 9, 11) - 1)
    s.check(s.node("RoiAlign", x, regions, s.ints(0, 1, 19), mode=mode, **options))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_of_wild_regions(samples, mode):
    s = Sketch(opset=16)
    regions = np.float32([[low, low, high, high] for low in (*WILD, 0) for high in WILD if low != high])
    x = s.input(np.ones((1, 3, 4, 4), np.float32))
    (y,) = ours(
        s, s.node("RoiAlign", x, s.input(regions), [0] * len(regions), mode=mode, sampling_ratio=samples)
    )
    assert ((y >= 0) & (y <= 1)).all()
    assert not y[np.isnan(regions).any(1)].any()


def test_sizes_that_change_and_regions_that_data_chooses():
    s = Sketch()
    proto = parse(
        """(float[n, 12, h, w] x, float[n, p, q, 2] grid, float[n, 18, h, w] shifts, float[r, 4] boxes,
            bool[r] kept, int64[r] images) => (float[] a, float[] b, float[] c) {
            a = GridSample(x, grid)
            b = DeformConv<pads = [1, 1, 1, 1]>(x, weights, shifts)
            regions = Compress<axis = 0>(boxes, kept)
            numbers = Compress<axis = 0>(images, kept)
            c = RoiAlign<output_height = 2, output_width = 3>(x, regions, numbers)
        }""",
        opset=19,
        weights=s.normal(5, 12, 3, 3),
    )
    model, theirs = cd.load(proto), peer(proto)
    for n, h, w, r in [(1, 5, 7, 6), (1, 6, 5, 8), (2, 1, 8, 1)]:
        feed = {"x": s.normal(n, 12, h, w), "grid": s.normal(n, w, h, 2), "shifts": s.normal(n, 18, h, w)}
        feed |= {
            "boxes": np.sort(s.normal(r, 4) * 3 + 3),
            "kept": np.arange(r) % 3 > 0,
            "images": np.arange(r) % n,
        }
        assert_close(model.run(None, feed), theirs.run(None, feed))


@pytest.mark.parametrize("seed", range(12))
def test_gather_elements_of_views(seed):
    s = Sketch(seed)
    x, axis = (s.normal(4, 5, 19) * 50).astype(s.pick("f4", "i1", "i8")), seed % 3
    shape = [s.pick(1, length - 1, length) for length in x.shape]
    shape[axis] = s.pick(1, 23)
    stored = [s.pick(1, length, length) for length in shape]
    indices = np.array(s.ints(-x.shape[axis], x.shape[axis] - 1, stored), s.pick("i4", "i8"))
    s.check(
        s.node(
            "GatherElements",
            s.shuffled_input(x),
            s.node("Expand", s.shuffled_input(indices), shape),
            axis=axis,
        )
    )


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "words"),
    [
        ("GridSample", [zeros(1, 1, 2, 2), zeros(2, 2, 2, 2)], {}, "grid of shape .* does not fit"),
        ("GridSample", [zeros(1, 1, 2, 2), zeros(1, 2, 2, 2)], {"mode": "area"}, "mode must be one of"),
        ("RoiAlign", [zeros(1, 1, 2, 2), zeros(1, 4), [-1]], {}, "batch index outside a batch of 1"),
        ("RoiAlign", [zeros(1, 1, 2, 2), zeros(1, 4), [1]], {}, "batch index outside a batch of 1"),
        ("RoiAlign", [zeros(1, 1, 2, 2), zeros(2, 4), [0]], {}, "rois must have shape"),
        ("RoiAlign", [zeros(1, 1, 2, 2), zeros(1, 4), [0]], {"output_width": 0}, "must be positive"),
        ("DeformConv", [zeros(1, 2, 3), zeros(1, 2, 1), zeros(1, 1, 2)], {}, "offset must have shape"),
        ("DeformConv", [zeros(1, 2, 3), zeros(1, 2, 1), zeros(1, 0, 3)], {"offset_group": 0}, "do not fit"),
        ("GatherElements", [zeros(2, 3), [[0, 3]]], {"axis": 1}, "outside an axis of length 3"),
        ("GatherElements", [zeros(2, 3), [[-3, 0]]], {}, "outside an axis of length 2"),
        ("GatherElements", [zeros(2, 3), [[-(2**63), 0]]], {}, "outside an axis of length 2"),
        ("GatherElements", [zeros(2, 0), [[0, 0]]], {"axis": 1}, "outside an axis of length 0"),
    ],
)
def test_a_node_that_cannot_run_is_named_with_the_cause(operator, inputs, options, words):
    s = Sketch(opset=20)
    y = s.node(operator, s.input(inputs[0]), *inputs[1:], **options)
    with pytest.raises(cd.Error, match=f"node '{operator}.*{words}"):
        ours(s, y)
