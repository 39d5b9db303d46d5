"""Overlap-save in NumPy: the work of `fft_any`.

The input is cut into blocks that overlap by the filter's span less one. A block's spectrum times the filter's
gives their circular correlation, whose first outputs have not wrapped around. Threads share items of a few
blocks, which the plan alone decides, so their number changes no bit.

Inputs are `(images, groups, inputs, *blocks, *sizes)`, and filters `(groups, outputs, inputs, *sizes)`.
"""

# NumPy's stubs know no starred index.
# mypy: disable-error-code="index, arg-type"

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....base.dtypes import sum_dtype
from ....machine.threads import get_num_threads
from ....problem import ConvNode
from ....problem.activation import activate
from ....problem.borders import padding_sources
from ....runtime import memory
from .outliers import Weights, Windows, correlate_with_care, in_one_pass, is_even

LANE_BYTES = 16  # of the vectors that NumPy's FFT is built for
_ITEM_ELEMENTS = 1 << 16  # so that an item's blocks, spectra and results stay in L2
_FOLDED_SIZES = range(12_288, (1 << 20) + 1, 16)  # the limit bounds what `_twiddles` keeps

Box = tuple[slice, ...]


class SegmentAxis(NamedTuple):
    """One axis, as if its stride were 1."""

    length: int  # of the dilated filter
    outputs: int
    before: int  # padding
    inputs: int
    border: str | None  # the mode of a padding that is not zeros

    @property
    def whole(self) -> int:
        """The least block that gives all outputs. It wraps around, so one run of zeros pads both ends."""
        if self.border:
            return self.outputs + self.length - 1
        after = self.outputs + self.length - 1 - self.before - self.inputs
        return max(self.inputs + max(self.before, after), self.outputs, self.length)


def spans_of(node: ConvNode) -> list[SegmentAxis]:
    axes = node.kernel_size, node.dilation, node.output_size, node.stride, node.padding, node.input_size
    border = node.padding_mode if node.has_borders else None
    return [
        SegmentAxis((taps - 1) * gap + 1, (outputs - 1) * stride + 1, before, inputs, border)
        for taps, gap, outputs, stride, (before, _), inputs in zip(*axes, strict=True)
    ]


def transformed_axes(node: ConvNode) -> list[int]:
    """An axis with a single tap needs no transform."""
    return [axis for axis, taps in enumerate(node.kernel_size) if taps > 1] or [node.rank - 1]


def is_folded(sizes: tuple[int, ...]) -> bool:
    """Whether a block is a line so long that it is transformed as a matrix: columns, twiddles, then rows.

    NumPy does many short transforms in vectors and in cache, twice as fast as one long one. The frequencies
    come out in another order, which a product does not mind.
    """
    return len(sizes) == 1 and sizes[0] in _FOLDED_SIZES


@lru_cache(maxsize=8)
def _twiddles(size: int, dtype: np.dtype) -> np.ndarray:
    rows = _rows(size)
    turns = np.outer(np.arange(rows // 2 + 1), np.arange(size // rows))
    # Whole quarters of a turn are exact, and what is left of an angle is small enough to round well.
    quarters = (4 * turns + size // 2) // size
    twiddles = np.exp((4 * turns - quarters * size) * (-0.5j * np.pi / size))
    twiddles *= np.array([1, -1j, -1, 1j])[quarters % 4]
    return twiddles.astype(np.promote_types(dtype, np.complex64))


def _rows(size: int) -> int:
    """Of a folded line."""
    return math.gcd(size, 1 << size.bit_length() // 2 - 1)


@lru_cache(maxsize=1024)
def _gain(lengths: tuple[int, ...], dtype: np.dtype) -> float:
    """Of a correlation by transforms of these lengths. It has the rounded factors that NumPy uses."""
    if dtype == np.float64:
        return math.prod(lengths)
    return math.prod(n * float(np.reciprocal(np.sqrt(n, dtype=dtype))) ** 3 for n in lengths)


class Segments:
    """How a node is cut into blocks of `sizes`, and those into items."""

    def __init__(self, node: ConvNode, sizes: tuple[int, ...]) -> None:
        self.sizes, self.spans = sizes, spans_of(node)
        # The outputs that a block gives along each axis.
        self.steps = [
            span.outputs if size >= span.whole else min(size - span.length + 1, span.outputs)
            for size, span in zip(sizes, self.spans, strict=True)
        ]
        along = [-(-span.outputs // step) for span, step in zip(self.spans, self.steps, strict=True)]
        self.counts = [node.batch, node.groups, *along]

        channels = max(node.in_channels, node.out_channels) // node.groups
        room = max(1, _ITEM_ELEMENTS // (channels * math.prod(sizes)))
        if node.rank == 1 and not is_folded(sizes):
            room += -room % (LANE_BYTES // sum_dtype(node.dtype, node.weight_dtype).itemsize)
        self.share: list[int] = []  # an item's part of each count
        for count in reversed(self.counts):
            self.share.insert(0, min(count, room))
            room //= self.share[0]
        self.items = math.prod(-(-count // part) for count, part in zip(self.counts, self.share, strict=True))

    def boxes(self) -> Iterator[Box]:
        """Each item's images, groups and blocks."""
        parts = [
            [slice(start, min(start + part, count)) for start in range(0, count, part)]
            for count, part in zip(self.counts, self.share, strict=True)
        ]
        return itertools.product(*parts)

    def read(self, x: np.ndarray, box: Box, dtype: np.dtype) -> np.ndarray:
        """An item's patch: a view of the input, or a copy with its padding."""
        starts, extents, sources, targets = [], [], [], []
        for part, span, step, size in zip(box[2:], self.spans, self.steps, self.sizes, strict=True):
            start, extent = part.start * step - span.before, (part.stop - part.start - 1) * step + size
            first, last = (min(max(place, 0), span.inputs) for place in (start, start + extent))
            starts.append(start)
            extents.append(extent)
            sources.append(slice(first, last))
            targets.append(slice(first - start, last - start))
        patch = inside = x[*box[:2], :, *sources]
        if list(inside.shape[3:]) != extents and (border := self.spans[0].border):
            places = (
                padding_sources(np.arange(start, start + extent), span.inputs, border)
                for start, extent, span in zip(starts, extents, self.spans, strict=True)
            )
            return np.ascontiguousarray(x[*box[:2], :, *np.ix_(*places)], dtype)
        if list(inside.shape[3:]) != extents or x.dtype != dtype or x.strides[-1] > x.itemsize:
            patch = np.zeros((*inside.shape[:3], *extents), dtype)
            patch[..., *targets] = inside
        return patch

    def cut(self, patch: np.ndarray, box: Box) -> np.ndarray:
        """Its blocks, as overlapping views."""
        counts = [part.stop - part.start for part in box[2:]]
        leaps = [step * stride for step, stride in zip(self.steps, patch.strides[3:], strict=True)]
        strides = (*patch.strides[:3], *leaps, *patch.strides[3:])
        return as_strided(patch, (*patch.shape[:3], *counts, *self.sizes), strides, writeable=False)

    def outputs(self, box: Box) -> tuple[int, ...]:
        """How many an item gives along each axis, at a stride of 1."""
        axes = zip(box[2:], self.spans, self.steps, strict=True)
        return tuple(min(part.stop * step, span.outputs) - part.start * step for part, span, step in axes)

    def _paired(self, sums: np.ndarray) -> np.ndarray:
        """With each axis of blocks beside the axis that runs along a block."""
        rank = len(self.steps)
        return sums.transpose(0, 1, 2, *(3 + axis + rank * i for axis in range(rank) for i in (0, 1)))

    def join(self, sums: np.ndarray, box: Box) -> np.ndarray:
        """An item's outputs, from those of its blocks."""
        extents = [(part.stop - part.start) * step for part, step in zip(box[2:], self.steps, strict=True)]
        return self._paired(sums).reshape(*sums.shape[:3], *extents)[..., *map(slice, self.outputs(box))]

    def write(self, sums: np.ndarray, y: np.ndarray, box: Box, strides: tuple[int, ...]) -> None:
        """Store the outputs that the strides keep. They may be joined, or still in blocks."""
        sources, targets = [], []
        for part, span, step, stride in zip(box[2:], self.spans, self.steps, strides, strict=True):
            start, stop = part.start * step, min(part.stop * step, span.outputs)
            sources.append(slice(-start % stride, None, stride))
            targets.append(slice(-(-start // stride), -(-stop // stride)))
        target = y[*box[:2], :, *targets]
        if sums.ndim == target.ndim:
            paired = sums[..., *sources]
        elif target.size == sums.size:  # which spares a copy
            paired = self._paired(sums)
            target = target.reshape(paired.shape)
        else:
            paired = self.join(sums, box)[..., *sources]
        # Where a few channels lie last, NumPy would make them its inner loop.
        for channel in np.ndindex(target.shape[1:3]) if math.prod(target.shape[1:3]) < 8 else [()]:
            target[:, *channel] = paired[:, *channel]


class Filters:
    """Filters with their spectra, which are scaled so as to undo the factors of all transforms."""

    def __init__(self, weights: np.ndarray, sizes: tuple[int, ...], dilation: Box, axes: list[int]) -> None:
        """`dilation` is where the taps lie in a block, and `axes` count from the end."""
        self.weights, self.sizes, self._dilation, self._axes = weights, sizes, dilation, axes
        padded = [size if axis in axes else 1 for axis, size in enumerate(sizes, -len(sizes))]
        # Lines of zeros need no transform, so the other axes are padded after the first pass.
        extents = [part.stop for part in dilation]
        extents[axes[-1]] = padded[axes[-1]]
        spread = np.zeros((*weights.shape[:3], *extents), weights.dtype)
        # A factor rounds, but NumPy would run a transform without one in float64.
        self._there: Any = "backward" if weights.dtype == np.float64 else "ortho"
        self._back: Any = "forward" if weights.dtype == np.float64 else "ortho"
        lengths = (_rows(*sizes), sizes[0] // _rows(*sizes)) if is_folded(sizes) else tuple(padded)
        with np.errstate(all="ignore"):
            spread[..., *dilation] = np.divide(weights, _gain(lengths, weights.dtype), dtype=np.float64)
            spectra = self._forward(spread)
        self._spectra = np.expand_dims(np.conjugate(spectra, out=spectra), tuple(range(3, 3 + len(sizes))))

    @staticmethod
    def of(node: ConvNode, sizes: tuple[int, ...], weights: np.ndarray) -> "Filters":
        grouped = weights.reshape(node.groups, -1, *node.weight_shape[1:])
        taps = tuple(slice(0, s.length, gap) for s, gap in zip(spans_of(node), node.dilation, strict=True))
        axes = [axis - node.rank for axis in transformed_axes(node)]
        return Filters(
            grouped.astype(sum_dtype(node.dtype, node.weight_dtype), copy=False), sizes, taps, axes
        )

    def _forward(self, blocks: np.ndarray) -> np.ndarray:
        if is_folded(self.sizes):
            twiddles = _twiddles(*self.sizes, blocks.dtype)
            matrices = blocks.reshape(*blocks.shape[:-1], -1, twiddles.shape[1])
            spectra = np.fft.rfft(matrices, axis=-2, norm=self._there)
            spectra *= twiddles
            return np.fft.fft(spectra, norm=self._there, out=spectra)
        spectra = np.fft.rfft(blocks, axis=self._axes[-1], norm=self._there)
        for axis in self._axes[:-1]:
            if lacking := self.sizes[axis] - spectra.shape[axis]:
                shape = list(spectra.shape)
                shape[axis] = lacking
                spectra = np.concatenate([spectra, np.zeros(shape, spectra.dtype)], axis)
            np.fft.fft(spectra, axis=axis, norm=self._there, out=spectra)
        return spectra

    def _backward(self, spectra: np.ndarray, steps: list[int]) -> np.ndarray:
        if is_folded(self.sizes):
            np.fft.ifft(spectra, norm=self._back, out=spectra)
            spectra *= _twiddles(*self.sizes, self.weights.dtype).conj()
            return np.fft.irfft(spectra, axis=-2, norm=self._back).reshape(*spectra.shape[:-2], -1)
        for axis in self._axes[:-1]:
            np.fft.ifft(spectra, axis=axis, norm=self._back, out=spectra)
            spectra = spectra[..., : steps[axis], *[slice(None)] * (-1 - axis)]
        return np.fft.irfft(spectra, self.sizes[self._axes[-1]], self._axes[-1], norm=self._back)

    def correlate(self, blocks: np.ndarray, groups: slice, steps: list[int]) -> np.ndarray:
        """The first `steps` outputs of each block. One input that is not finite spoils its whole block."""
        spectra, filters = self._forward(blocks), self._spectra[groups]
        is_single = filters.shape[1:3] == (1, 1)
        total = np.multiply(spectra[:, :, :1], filters[:, :, 0], out=spectra if is_single else None)
        for channel in range(1, filters.shape[2]):
            total += spectra[:, :, channel : channel + 1] * filters[:, :, channel]
        return self._backward(total, steps)[..., *map(slice, steps)]

    def like(self, weights: np.ndarray) -> "Filters":
        """Other filters for the same blocks."""
        return Filters(weights, self.sizes, self._dilation, self._axes)

    @cached_property
    def weighed(self) -> Weights:
        return Weights.of(self.weights)


def convolve(
    node: ConvNode,
    filters: Filters,
    y: np.ndarray,
    x: np.ndarray,
    bias: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    *,
    is_screened: bool = True,
) -> None:
    """Write the node's result to `y`. Unless it `is_screened`, an outlier spoils its whole block."""
    blocks, dtype = Segments(node, filters.sizes), filters.weights.dtype
    result = y if y.dtype == dtype else memory.empty(y.shape, dtype, "the sums")

    def grouped(array: np.ndarray) -> np.ndarray:
        planar = np.moveaxis(array, -1, 1) if node.channels_last else array
        return planar.reshape(node.batch, node.groups, -1, *planar.shape[2:])

    source, target = grouped(x), grouped(result)

    def sums_of(patch: np.ndarray, box: Box) -> np.ndarray:
        return filters.correlate(blocks.cut(patch, box), box[1], blocks.steps)

    def checked_sums_of(patch: np.ndarray, box: Box) -> np.ndarray:
        def fft(x: np.ndarray, w: np.ndarray) -> np.ndarray:
            return blocks.join(filters.like(w).correlate(blocks.cut(x, box), slice(None), blocks.steps), box)

        weights, windows = filters.weighed.of_groups(box[1]), whole._replace(outputs=blocks.outputs(box))
        sums = in_one_pass(patch, weights, windows, lambda: blocks.join(sums_of(patch, box), box))
        return correlate_with_care(patch, weights.values, windows, fft) if sums is None else sums

    def work(box: Box) -> None:
        with np.errstate(all="ignore"):
            blocks.write(method(blocks.read(source, box, dtype), box), target, box, node.stride)

    whole = Windows(tuple(span.outputs for span in blocks.spans), node.kernel_size, node.dilation)
    with np.errstate(all="ignore"):
        is_plain = not is_screened or is_even(source, filters.weighed, whole, node.padding)
    method = sums_of if is_plain else checked_sums_of
    _share(work, blocks.boxes(), min(blocks.items, get_num_threads()))
    with np.errstate(all="ignore"):
        if bias is not None:
            target += bias.reshape(node.groups, -1, *[1] * node.rank)
        if residual is not None:
            result += residual.astype(dtype, copy=False)
        y[...] = activate(result, node.activation)


def _share(work: Callable[[Box], None], boxes: Iterator[Box], threads: int) -> None:
    """NumPy releases the GIL. The threads last for one call, so a fork or an exit finds nothing to mend."""
    errors: list[BaseException] = []
    lock = threading.Lock()

    def serve() -> None:
        try:
            while not errors:
                with lock:
                    box = next(boxes, None)
                if box is None:
                    return
                work(box)
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # the system has no more threads, or Python is ending
        for _ in range(threads - 1):
            helper = threading.Thread(target=serve, daemon=True)
            helper.start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
