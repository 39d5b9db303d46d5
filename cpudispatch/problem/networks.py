"""The convolutions of well-known image networks, generated from their architectures, on 224x224 images."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..errors import ArgumentError
from .conv import ConvNode


class _Layer(NamedTuple):
    """A square convolution, padded by half its kernel."""

    size: int
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1


def _resnet(blocks: tuple[int, ...], bottleneck: bool) -> Iterator[_Layer]:
    yield _Layer(224, 3, 64, 7, 2)
    size, channels = 56, 64  # after the max pool
    for stage, count in enumerate(blocks):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for block in range(count):
            stride = 2 if stage and not block else 1
            if bottleneck:  # version 1.5, in which the 3x3 layer has the stride
                yield _Layer(size, channels, width, 1)
                yield _Layer(size, width, width, 3, stride)
                yield _Layer(size // stride, width, outputs, 1)
            else:
                yield _Layer(size, channels, width, 3, stride)
                yield _Layer(size // stride, width, width, 3)
            if channels != outputs:
                yield _Layer(size, channels, outputs, 1, stride)  # the shortcut
            size, channels = size // stride, outputs


def _vgg16() -> Iterator[_Layer]:
    size, channels = 224, 3
    for outputs, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            yield _Layer(size, channels, outputs, 3)
            channels = outputs
        size //= 2


def _mobilenet_v2() -> Iterator[_Layer]:
    yield _Layer(224, 3, 32, 3, 2)
    size, channels = 112, 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2))
    for expansion, outputs, count, first_stride in (*stages, (6, 320, 1, 1)):
        for block in range(count):
            stride, hidden = 1 if block else first_stride, expansion * channels
            if expansion > 1:
                yield _Layer(size, channels, hidden, 1)
            yield _Layer(size, hidden, hidden, 3, stride, groups=hidden)
            yield _Layer(size // stride, hidden, outputs, 1)
            size, channels = size // stride, outputs
    yield _Layer(size, channels, 1280, 1)


_ARCHITECTURES: dict[str, Callable[[], Iterator[_Layer]]] = {
    "resnet18": lambda: _resnet((2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: _resnet((3, 4, 6, 3), bottleneck=True),
    "vgg16": _vgg16,
    "mobilenet_v2": _mobilenet_v2,
}
NAMES = tuple(_ARCHITECTURES)


def layers(
    name: str, batch: int = 1, *, channels_last: bool = False, **options: Any
) -> list[tuple[ConvNode, int]]:
    """Each distinct convolution of a network, in order, with how often it occurs.

    `options` are further keywords of `ConvNode`.
    """
    if name not in _ARCHITECTURES:
        raise ArgumentError(f"the network must be one of {', '.join(NAMES)}, got {name!r}")
    result = []
    for (size, inputs, outputs, kernel, stride, groups), count in Counter(_ARCHITECTURES[name]()).items():
        shape = (batch, size, size, inputs) if channels_last else (batch, inputs, size, size)
        weight_shape = (outputs, inputs // groups, kernel, kernel)
        node = ConvNode(
            shape, weight_shape, stride, kernel // 2, 1, groups, channels_last=channels_last, **options
        )
        result.append((node, count))
    return result
