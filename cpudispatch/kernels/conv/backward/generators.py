"""What the weights' gradient adds to the tile and to Winograd's transforms, and its few kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....compile.compiler import Generator
from ....compile.value import Value
from ....compile.vector import Builder, Words
from ...tile.addressing import Tabled
from ...tile.dots import Dot
from ..winograd.toom_cook import Transforms
from ..winograd.transforms import Filter

# A channel's rim may have this many times the energy of its core. In an image of 3 by 3 it has 8 times.
MAX_RIM = 256


class AlongPixels(Tabled):
    """A row is one tap of one input channel, and a run is a line of pixels.

    `spare` has the steps from one pixel to the next, in A and in B.
    """

    def __init__(self, k: Builder) -> None:
        super().__init__(k)
        self.stride = Words(k, self.spare, "a_step b_step").index

    @contextmanager
    def runs(self, rows: list[Value], carry: list[Any]) -> Iterator[list[Value]]:
        for place in self.places(rows):  # what is there is added at the end, and has often left the cache
            self.k.prefetch(place)
        with super().runs(rows, carry) as sources:
            yield sources


@dataclass(frozen=True)
class Lanewise(Dot):
    """Each lane has an input of its own, as in a depthwise layer."""

    def broadcast(self, k: Builder, address: Value, dtype: np.dtype) -> Value:
        return k.load(address, dtype=dtype)


@dataclass(frozen=True)
class GradientFilter(Filter):
    """A tile of `dy` takes the place of the filter, and the filter's gradient that of the outputs."""

    @property
    def matrices(self) -> tuple[Transforms, Transforms]:
        down, across = (
            Transforms(
                axis.data, tuple(zip(*axis.output, strict=True)), tuple(zip(*axis.weight, strict=True))
            )
            for axis in super().matrices
        )
        return down, across


@Generator
def add_energy(k: Builder, is_rim: bool) -> None:
    """Add the squares of some pixels to `size` bytes of sums. On the rim, no square underflows to nothing."""
    source, sums, pixels, pitch, size = k.arguments(2, 3)
    floor = 2.0 ** (np.finfo(k.dtype).minexp * 2 // 3)
    with k.loop(pixels) as pixel, k.loop(size, step=k.vector_bytes) as offset:
        x = k.load(source + (pixel * pitch + offset))
        total = k.fma(x, x, k.load(sums + offset))
        k.store(total + k.at_most(k.unary("fabs", x), floor) if is_rim else total, sums + offset)


@Generator
def is_in_doubt(k: Builder) -> None:
    """Whether one channel's rim outweighs its core, or either is not finite."""
    core, rim = map(k.broadcast, k.arguments(2, returns=True))
    k.give(k.any(~((rim * (1 / MAX_RIM) <= core) & (core + rim < np.inf) & ((core > 0) | rim.equals(0)))))


@Generator
def add_splits(k: Builder) -> None:
    """Add `count` arrays, `pitch` bytes apart, to one of so many elements, in their order."""
    splits, target, count, pitch, elements = k.arguments(2, 3)

    def add(at: Value, lanes: int) -> None:
        total = [k.load(target + at * k.itemsize, lanes)]
        with k.loop(count, carry=total) as split:
            total[0] += k.load(splits + (split * pitch + at * k.itemsize), lanes)
        k.store(total[0], target + at * k.itemsize, lanes)

    with k.loop(elements & -k.lanes, step=k.lanes) as at:
        add(at, k.lanes)
    with k.loop(elements, start=elements & -k.lanes) as at:
        add(at, 1)
