"""The kernel that adds up a chunk of pixels for each channel: the statistics and the gradients of a norm."""

from __future__ import annotations

from collections.abc import Callable

from ...compile.compiler import Generator
from ...compile.value import Value
from ...compile.vector import Builder
from ...machine.isa import CACHE_LINE
from .frame import Rows

_VECTORS = 4  # side by side, which hides the latency of a sum


@Generator
def channel_sums_rows(k: Builder, width: int, kind: str) -> None:
    """A row is the channels of a chunk's first pixel. The parameters are the pixels and their step.

    | `kind` | Operands | Results |
    |---|---|---|
    | "sum" | x | Σ x |
    | "products" | x, other, centre | Σ x, and Σ x · (other - centre) |
    | "moments" | x | The mean of x, and that of its squared deviations |
    """
    results = 1 if kind == "sum" else 2
    rows = Rows(k, results + (3 if kind == "products" else 1), width)
    pixels, step = rows.parameter(0), rows.parameter(1)
    share = 1 / k.spread(pixels.cast("sitofp", k.vector.element))
    with rows.each_row() as addresses:
        targets, images, centre = addresses[:results], addresses[results : results + 2], addresses[-1]

        def compute(at: Value, vectors: int) -> None:
            offsets = [at * k.itemsize + i * k.vector_bytes for i in range(vectors)]

            def add_up(
                count: int, terms: Callable[..., list[Value]], *, prefetches: bool
            ) -> list[list[Value]]:
                sums = [[k.splat(0)] * count for _ in offsets]
                with k.loop(pixels, carry=sums) as pixel:
                    # The walk is across lines, so the next chunk is fetched in its own order.
                    ahead = pixels * (step + offsets[0]) + pixel * (vectors * k.vector_bytes)
                    for image in images if prefetches else ():
                        for line in range(0, vectors * k.vector_bytes, CACHE_LINE):
                            k.prefetch(image + (ahead + line))
                    for i, offset in enumerate(offsets):
                        values = (rows.load(k, image + (pixel * step + offset)) for image in images)
                        sums[i] = [a + b for a, b in zip(sums[i], terms(i, *values), strict=True)]
                return sums

            if kind == "products":
                centres = [rows.load(k, centre + offset) for offset in offsets]
                found = add_up(2, lambda i, x, other: [x, x * (other - centres[i])], prefetches=True)
            else:
                found = add_up(1, lambda i, x: [x], prefetches=True)
            if kind == "moments":
                means = [total * share for (total,) in found]
                rest = add_up(
                    2, lambda i, x: [x - means[i], (x - means[i]) * (x - means[i])], prefetches=False
                )
                found = [
                    [m + drift * share, squares * share]
                    for m, (drift, squares) in zip(means, rest, strict=True)
                ]
            for offset, values in zip(offsets, found, strict=True):
                for target, value in zip(targets, values, strict=True):
                    rows.store(value, target + offset)

        rows.in_groups(_VECTORS, compute)
