"""What is compared: each suite's problems, who runs them, and the targets that they count toward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.problems import Node, channels_first_shape
from cpudispatch.problem import ConvNode, GemmNode
from cpudispatch.problem.networks import layers


@dataclass(frozen=True)
class Target:
    """A row of the summary, and the least ratios (fastest peer's time over ours) that we aim for in it."""

    title: str
    mean: float | None = None  # geometric, each distinct problem counted once
    worst: float | None = None
    total: float | None = None  # of the summed times, each layer counted as often as its network has it


@dataclass(frozen=True)
class Case:
    name: str
    node: Node
    peers: tuple[str, ...]
    targets: tuple[Target, ...]
    subject: str = "cpudispatch"
    count: int = 1


CONV_PEERS = ("pytorch", "openvino", "onnxruntime")
GEMM_PEERS = ("numpy", "pytorch", "onnxruntime")

# Each network's (3×3 stride 1 layers with 32 or more input channels, other layers).
NETWORK_TARGETS = {
    "vgg16": (Target("VGG-16, 3×3 stride 1", 2.5, 1.0), Target("VGG-16, first layer")),
    "resnet50": (Target("ResNet-50, 3×3 stride 1", 2.2, 1.0), Target("ResNet-50, other layers", 1.0, 0.85)),
    "resnet18": (Target("ResNet-18, 3×3 stride 1"), Target("ResNet-18, other layers")),
    "mobilenet_v2": (Target("MobileNetV2", 1.0, 0.8),) * 2,
}

# Name: (input shape with channels first, weight shape, ConvNode's other arguments).
UNLIKE_LAYERS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "pruned 3×3": ((1, 37, 45, 45), (53, 37, 3, 3), {"padding": 1}),
    "pruned 1×1": ((1, 116, 28, 28), (58, 116, 1, 1), {}),
    "pruned, stride 2": ((1, 19, 75, 101), (43, 19, 3, 3), {"padding": 1, "stride": 2}),
    "optical flow head": ((1, 128, 48, 64), (2, 128, 3, 3), {"padding": 1}),
    "RGB head": ((1, 64, 192, 192), (3, 64, 3, 3), {"padding": 1}),
    "segmentation head": ((1, 64, 128, 128), (5, 64, 1, 1), {}),
    "binary mask head": ((1, 32, 256, 256), (2, 32, 1, 1), {}),
    "last box head": ((1, 256, 8, 8), (12, 256, 3, 3), {"padding": 1}),
    "box head": ((1, 256, 38, 38), (12, 256, 3, 3), {"padding": 1}),
    "Inception 1×7": ((1, 128, 17, 17), (192, 128, 1, 7), {"padding": (0, 3)}),
    "Inception 7×1": ((1, 160, 17, 17), (160, 160, 7, 1), {"padding": (3, 0)}),
    "Inception 5×5": ((1, 48, 35, 35), (64, 48, 5, 5), {"padding": 2}),
    "dilated by 2": ((1, 128, 33, 33), (128, 128, 3, 3), {"padding": 2, "dilation": 2}),
    "dilated by 12": ((1, 320, 33, 33), (256, 320, 3, 3), {"padding": 12, "dilation": 12}),
    "ResNeXt groups": ((1, 128, 56, 56), (128, 4, 3, 3), {"padding": 1, "groups": 32}),
    "RegNet groups": ((1, 240, 14, 14), (240, 24, 3, 3), {"padding": 1, "groups": 10}),
    "depthwise 7×7": ((1, 96, 56, 56), (96, 1, 7, 7), {"padding": 3, "groups": 96}),
    "audio front end": ((1, 1, 80000), (64, 1, 10), {"stride": 5}),
    "vocoder": ((1, 64, 16000), (64, 64, 7), {"padding": 9, "dilation": 3}),
    "volume 3×3×3": ((1, 32, 16, 32, 32), (32, 32, 3, 3, 3), {"padding": 1}),
    "depthwise 3×3×3": ((1, 54, 8, 28, 28), (54, 1, 3, 3, 3), {"padding": 1, "groups": 54}),
    "video stem": ((1, 3, 8, 112, 112), (45, 3, 1, 7, 7), {"padding": (0, 3, 3), "stride": (1, 2, 2)}),
    "3 megapixels, 1 output": ((1, 1, 1536, 2048), (1, 1, 5, 5), {"padding": 2}),
    "3 megapixels, 4 outputs": ((1, 1, 1536, 2048), (4, 1, 3, 3), {"padding": 1}),
    "batch 32, 3×3": ((32, 32, 16, 16), (64, 32, 3, 3), {"padding": 1}),
    "batch 32, 1×1": ((32, 256, 14, 14), (128, 256, 1, 1), {}),
}

TINY_LAYERS = (((1, 1, 8, 8), (1, 1, 3, 3)), ((1, 4, 8, 8), (4, 4, 3, 3)), ((1, 8, 4, 4), (8, 8, 1, 1)))

# (m, n, k): squares, odd sizes, a transformer's layers from one token to many, and skinny shapes.
GEMM_SHAPES = (
    (16, 16, 16),
    (64, 64, 64),
    (256, 256, 256),
    (2048, 2048, 2048),
    (67, 131, 259),
    (515, 509, 521),
    (1, 1000, 2048),
    (1, 4096, 4096),
    (1, 11008, 4096),
    (8, 3072, 768),
    (128, 3072, 768),
    (384, 768, 3072),
    (4096, 10, 512),
    (1024, 1024, 16),
)

# Half-precision weights of this many elements (32 MiB) fill the L3 cache that a core of most CPUs can use.
STREAMED_WEIGHTS = 16 * 2**20


def in_layout(node: ConvNode, channels_last: bool, constant_weights: bool = True) -> ConvNode:
    batch, channels, *extents = channels_first_shape(node)
    return ConvNode(
        (batch, *extents, channels) if channels_last else (batch, channels, *extents),
        node.weight_shape,
        node.stride,
        node.padding,
        node.dilation,
        node.groups,
        channels_last=channels_last,
        constant_weights=constant_weights,
    )


def _name(node: ConvNode) -> str:
    """A square layer of an image network, such as "3×3, 64 to 128 at 56, stride 2"."""
    _, inputs, size, _ = channels_first_shape(node)
    outputs, _, kernel, _ = node.weight_shape
    channels = f"depthwise {inputs}" if node.groups > 1 else f"{inputs} to {outputs}"
    stride = f", stride {node.stride[0]}" if node.stride[0] > 1 else ""
    return f"{kernel}×{kernel}, {channels} at {size}{stride}"


def _layers(network: str) -> Iterator[tuple[str, ConvNode, int]]:
    for node, count in layers(network):
        yield _name(node), node, count


def _network(network: str, channels_last: bool) -> Iterator[Case]:
    wide_3x3, other = NETWORK_TARGETS[network]
    for name, node, count in _layers(network):
        _, inputs, *kernel = node.weight_shape
        target = wide_3x3 if kernel == [3, 3] and node.stride == (1, 1) and inputs >= 32 else other
        yield Case(name, in_layout(node, channels_last), CONV_PEERS, (target,), count=count)


def _unlike(channels_last: bool) -> Iterator[Case]:
    target = Target("Unlike layers", 1.15, 0.75)
    for name, (input_shape, weight_shape, arguments) in UNLIKE_LAYERS.items():
        node = ConvNode(input_shape, weight_shape, **arguments)
        yield Case(name, in_layout(node, channels_last), CONV_PEERS, (target,))


def _filters(channels_last: bool) -> Iterator[Case]:
    target = Target("Single-channel filters", 1.0, 0.8)
    for height, width in ((480, 640), (1080, 1920)):
        for size in (3, 5, 7, 9, 11):
            node = ConvNode((1, 1, height, width), (1, 1, size, size), padding="same")
            name = f"{size}×{size} on {width}×{height}"
            yield Case(name, in_layout(node, channels_last), ("opencv", "scipy"), (target,))


def _layout(_channels_last: bool) -> Iterator[Case]:
    target = Target("ResNet-50, channels first against our channels last", total=1 / 1.15)
    for name, node, count in _layers("resnet50"):
        yield Case(name, in_layout(node, False), ("cpudispatch-last",), (target,), count=count)


def _calls(_channels_last: bool) -> Iterator[Case]:
    """Always in both layouts, since channels first is the default of `cd.conv` and of `conv2d`."""
    peers = ("pytorch-conv2d",)
    prepared = Target("Tiny problem, prepared primitive", worst=2.0)
    one_call = Target("Tiny problem, cd.conv", worst=1.0)
    for channels_last, layout in ((False, "channels first"), (True, "channels last")):
        for input_shape, weight_shape in TINY_LAYERS:
            node = in_layout(ConvNode(input_shape, weight_shape, padding="same"), channels_last)
            changing = in_layout(node, channels_last, constant_weights=False)
            name = f"tiny {_name(node)}, {layout}"
            yield Case(f"prepared, {name}", node, peers, (prepared,), "cpudispatch-run")
            yield Case(f"cd.conv, {name}", changing, peers, (one_call,), "cpudispatch-conv")
        network = Target(f"ResNet-50, cd.conv, {layout}", mean=1.0, total=1.0)
        for name, node, count in _layers("resnet50"):
            changing = in_layout(node, channels_last, constant_weights=False)
            yield Case(f"cd.conv, {name}, {layout}", changing, peers, (network,), "cpudispatch-conv", count)


def _gemm(
    target: Target,
    peers: tuple[str, ...],
    _channels_last: bool,
    *,
    streamed: Target | None = None,
    **arguments: Any,
) -> Iterator[Case]:
    for m, n, k in GEMM_SHAPES:
        is_streamed = m == 1 and n * k >= STREAMED_WEIGHTS
        targets = (target, streamed) if streamed and is_streamed else (target,)
        yield Case(f"{m}×{n}×{k}", GemmNode(m, n, k, **arguments), peers, targets)


def _changing_gemm(dtype: str) -> Callable[[bool], Iterator[Case]]:
    return partial(_gemm, Target(f"GEMM {dtype}, both operands changing", 1.0, 0.9), ("numpy",), dtype=dtype)


def _half_gemm(dtype: str) -> Callable[[bool], Iterator[Case]]:
    target = Target(f"GEMM {dtype}, against float32", 1.0, 0.75)
    streamed = Target(f"GEMM {dtype}, against float32, m = 1 with large weights", 1.6, 0.75)
    return partial(_gemm, target, GEMM_PEERS, streamed=streamed, dtype=dtype, is_rhs_constant=True)


# Each suite is a function of `channels_last`.
SUITES: dict[str, Callable[[bool], Iterator[Case]]] = {
    **{network: partial(_network, network) for network in NETWORK_TARGETS},
    "unlike": _unlike,
    "filters": _filters,
    "layout": _layout,
    "calls": _calls,
    "gemm_f32": partial(_gemm, Target("GEMM float32", 1.0, 0.85), GEMM_PEERS, is_rhs_constant=True),
    "gemm_f32_changing": _changing_gemm("float32"),
    "gemm_f64_changing": _changing_gemm("float64"),
    "gemm_f16": _half_gemm("float16"),
    "gemm_bf16": _half_gemm("bfloat16"),
    "gemm_int8": partial(
        _gemm,
        Target("GEMM uint8 × int8, exact", 1.0, 0.75),
        ("onnxruntime",),
        dtype="uint8",
        rhs_dtype="int8",
        is_rhs_constant=True,
    ),
}
