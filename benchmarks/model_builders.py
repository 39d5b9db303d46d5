"""Well-known networks as ONNX models, spelt as PyTorch's exporter spells them.

The weights are random unless a checkpoint is given. Time depends on them only through the zeros after a
ReLU, of which random weights leave about half.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17


def _torchvision_name(name: str) -> str:
    """The name that torchvision gives to a parameter of transformers' ResNet."""
    name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.(\w+)", lambda found: f"{found[2]}{int(found[1]) + 1}", name)
    name = re.sub(r"resnet.embedder.embedder.(\w+)", r"\g<1>1", name)
    name = name.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )
    return name.replace("convolution", "conv").replace("normalization", "bn").replace("classifier.1", "fc")


class Net:
    """Collects the nodes of a model with one image as its input, "x"."""

    def __init__(
        self, shape: Sequence[int | str], checkpoint: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.shape = shape
        self.checkpoint = checkpoint and {_torchvision_name(key): array for key, array in checkpoint.items()}
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.channels: dict[str, Any] = {"x": shape[1]}
        self.random = np.random.default_rng(0)

    def node(self, operator: str, *inputs: Any, channels: int | None = None, **attributes: Any) -> str:
        """Add a node. An input that is no name becomes an initializer."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], name=name, **attributes))
        self.channels[name] = channels or self.channels.get(names[0])
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"constant{len(self.weights)}"))
        return self.weights[-1].name

    def parameter(self, name: str, shape: Sequence[int], spread: float, centre: float = 0) -> np.ndarray:
        if self.checkpoint is not None:
            return self.checkpoint[name].reshape(shape)
        return (self.random.random(shape, np.float32) * 2 - 1) * spread + centre

    def conv(
        self,
        x: str,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        name: str = "",
    ) -> str:
        shape = (outputs, self.channels[x] // groups, kernel, kernel)
        operands = [self.parameter(f"{name}.weight", shape, math.sqrt(4 / math.prod(shape[1:])))]
        operands += [self.parameter(f"{name}.bias", [outputs], 0.1)] if bias else []
        return self.node(
            "Conv",
            x,
            *operands,
            channels=outputs,
            kernel_shape=[kernel] * 2,
            strides=[stride] * 2,
            dilations=[dilation] * 2,
            pads=[kernel // 2 * dilation] * 4,
            group=groups,
        )

    def conv_norm(self, x: str, *geometry: int, name: str = "", norm: str = "", **options: Any) -> str:
        x = self.conv(x, *geometry, bias=False, name=name, **options)
        centres = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        statistics = [
            self.parameter(f"{norm}.{key}", [self.channels[x]], 0.1, centres[key]) for key in centres
        ]
        return self.node("BatchNormalization", x, *statistics)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def max_pool(self, x: str, kernel: int, stride: int, padding: int = 0) -> str:
        return self.node("MaxPool", x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[padding] * 4)

    def concat(self, *parts: str) -> str:
        return self.node("Concat", *parts, axis=1, channels=sum(self.channels[part] for part in parts))

    def halves(self, x: str, first: int | None = None) -> list[str]:
        first = first or self.channels[x] // 2
        sizes = [first, self.channels[x] - first]
        names = [f"{x}.{index}" for index in range(2)]
        self.nodes.append(helper.make_node("Split", [x, self.constant(sizes)], names, axis=1))
        self.channels.update(zip(names, sizes, strict=True))
        return names

    def resize(self, x: str, side: int) -> str:
        return self.node("Resize", x, "", "", [1, self.channels[x], side, side], mode="linear")

    def linear(self, x: str, features: int, outputs: int, name: str = "") -> str:
        weights = self.parameter(f"{name}.weight", (outputs, features), math.sqrt(4 / features))
        return self.node("Gemm", x, weights, self.parameter(f"{name}.bias", [outputs], 0.1), transB=1)

    def classify(self, x: str, name: str = "") -> onnx.ModelProto:
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        return self.model(self.linear(pooled, self.channels[x], 1000, name))

    def model(self, *outputs: str) -> onnx.ModelProto:
        describe = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
        results = [describe(name, shape=None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", [describe("x", shape=self.shape)], results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)


IMAGE = (1, 3, 224, 224)


def vgg16() -> onnx.ModelProto:
    net, x = Net(IMAGE), "x"
    for channels, layers in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(layers):
            x = net.relu(net.conv(x, channels, 3))
        x = net.max_pool(x, 2, 2)
    x = net.relu(net.linear(net.node("Flatten", x), 512 * 7 * 7, 4096))
    return net.model(net.linear(net.relu(net.linear(x, 4096, 4096)), 4096, 1000))


def _resnet_trunk(net: Net, blocks: Sequence[int], *, bottleneck: bool, dilate_last: bool = False) -> str:
    """Parameters have torchvision's names."""
    x = net.max_pool(net.relu(net.conv_norm("x", 64, 7, 2, name="conv1", norm="bn1")), 3, 2, 1)
    for stage, count in enumerate(blocks):
        width = 64 << stage
        dilation = 2 if dilate_last and stage == 3 else 1
        for block in range(count):
            prefix = f"layer{stage + 1}.{block}"
            stride = 2 if stage and not block and dilation == 1 else 1
            layers = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for number, geometry in enumerate(layers, 1):
                y = net.relu(y) if number > 1 else y
                names = {"name": f"{prefix}.conv{number}", "norm": f"{prefix}.bn{number}"}
                y = net.conv_norm(y, *geometry, dilation=dilation if block else 1, **names)
            if net.channels[x] != net.channels[y]:
                names = {"name": f"{prefix}.downsample.0", "norm": f"{prefix}.downsample.1"}
                x = net.conv_norm(x, net.channels[y], 1, stride, **names)
            x = net.relu(net.node("Add", y, x))
    return x


def resnet18(shape: Sequence[int | str] = IMAGE, checkpoint: Any = None) -> onnx.ModelProto:
    net = Net(shape, checkpoint)
    return net.classify(_resnet_trunk(net, (2, 2, 2, 2), bottleneck=False), "fc")


def resnet50(shape: Sequence[int | str] = IMAGE, checkpoint: Any = None) -> onnx.ModelProto:
    net = Net(shape, checkpoint)
    return net.classify(_resnet_trunk(net, (3, 4, 6, 3), bottleneck=True), "fc")


def mobilenet_v2(shape: Sequence[int | str] = IMAGE) -> onnx.ModelProto:
    net = Net(shape)

    def clipped(x: str, *geometry: int, **options: Any) -> str:
        return net.node("Clip", net.conv_norm(x, *geometry, **options), 0.0, 6.0)

    x = clipped("x", 32, 3, 2)
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (channels, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            y = clipped(x, 6 * net.channels[x]) if stage else x
            y = clipped(y, net.channels[y], 3, 1 if block else stride, groups=net.channels[y])
            y = net.conv_norm(y, channels)
            x = net.node("Add", x, y) if block else y
    return net.classify(clipped(x, 1280))


def unet(side: int = 256, width: int = 32) -> onnx.ModelProto:
    """Four levels, with transposed convolutions on the way up."""
    net, x = Net((1, 3, side, side)), "x"

    def double(x: str, channels: int) -> str:
        return net.relu(net.conv_norm(net.relu(net.conv_norm(x, channels, 3)), channels, 3))

    skips = []
    for level in range(4):
        skips.append(double(x, width << level))
        x = net.max_pool(skips[-1], 2, 2)
    x = double(x, width << 4)
    for skip in reversed(skips):
        channels = net.channels[skip]
        weights = net.parameter("", (2 * channels, channels, 2, 2), math.sqrt(2 / channels))
        bias = net.parameter("", [channels], 0.1)
        up = net.node("ConvTranspose", x, weights, bias, strides=[2, 2], channels=channels)
        x = double(net.concat(up, skip), channels)
    return net.model(net.node("Sigmoid", net.conv(x, 1)))


def deeplab(side: int = 320) -> onnx.ModelProto:
    """DeepLabV3 on ResNet-50, with an output stride of 16 and 21 classes."""
    net = Net((1, 3, side, side))
    x = _resnet_trunk(net, (3, 4, 6, 3), bottleneck=True, dilate_last=True)
    branches = [net.relu(net.conv_norm(x, 256))]
    branches += [net.relu(net.conv_norm(x, 256, 3, dilation=rate)) for rate in (6, 12, 18)]
    pooled = net.relu(net.conv_norm(net.node("GlobalAveragePool", x), 256))
    x = net.relu(net.conv_norm(net.concat(*branches, net.resize(pooled, side // 16)), 256))
    return net.model(net.resize(net.conv(net.relu(net.conv_norm(x, 256, 3)), 21), side))


def yolo(side: int = 640) -> onnx.ModelProto:
    """The layers of YOLOv8n, as far as the box distances and the class scores."""
    net = Net((1, 3, side, side))

    def conv(x: str, *geometry: int) -> str:
        x = net.conv(x, *geometry)
        return net.node("Mul", x, net.node("Sigmoid", x))

    def cross_stage(x: str, channels: int, blocks: int, shortcut: bool = False) -> str:
        parts = net.halves(conv(x, channels))
        for _ in range(blocks):
            y = conv(conv(parts[-1], channels // 2, 3), channels // 2, 3)
            parts.append(net.node("Add", parts[-1], y) if shortcut else y)
        return conv(net.concat(*parts), channels)

    def doubled(x: str) -> str:
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return net.node("Resize", x, "", [1.0, 1, 2, 2], **options)

    levels = [conv("x", 16, 3, 2)]
    for channels, blocks in ((32, 1), (64, 2), (128, 2), (256, 1)):
        levels.append(cross_stage(conv(levels[-1], channels, 3, 2), channels, blocks, shortcut=True))
    pyramid = [conv(levels[-1], 128)]
    for _ in range(3):
        pyramid.append(net.max_pool(pyramid[-1], 5, 1, 2))
    top = conv(net.concat(*pyramid), 256)
    middle = cross_stage(net.concat(doubled(top), levels[3]), 128, 1)
    small = cross_stage(net.concat(doubled(middle), levels[2]), 64, 1)
    medium = cross_stage(net.concat(conv(small, 64, 3, 2), middle), 128, 1)
    large = cross_stage(net.concat(conv(medium, 128, 3, 2), top), 256, 1)

    heads = []
    for x in (small, medium, large):
        boxes, classes = (net.conv(conv(conv(x, width, 3), width, 3), width) for width in (64, 80))
        heads.append(net.node("Reshape", net.concat(boxes, classes), [1, 144, -1]))
    boxes, classes = net.halves(net.node("Concat", *heads, axis=2), 64)
    bins = net.node("Transpose", net.node("Reshape", boxes, [1, 4, 16, -1]), perm=[0, 2, 1, 3])
    expectation = net.node("Conv", net.node("Softmax", bins, axis=1), np.arange(16.0).reshape(1, 16, 1, 1))
    distances = net.node("Reshape", expectation, [1, 4, -1], channels=4)
    return net.model(net.concat(distances, net.node("Sigmoid", classes)))


BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    build.__name__: build for build in (vgg16, resnet18, resnet50, mobilenet_v2, unet, deeplab, yolo)
} | {
    f"{build.__name__}_any_size": partial(build, ("n", 3, "h", "w"))
    for build in (resnet18, resnet50, mobilenet_v2)
}
