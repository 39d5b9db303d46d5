"""SciPy's direct filter and its FFT, on one single-channel image with a border of zeros."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy

from benchmarks.contenders import Settings, Variant
from benchmarks.problems import Node, Operands, aligned_empty

VERSION = scipy.__version__


def correlate(node: Node, operands: Operands, settings: Settings) -> Iterator[Variant]:
    image, kernel = operands.x[0, 0], operands.w[0, 0]
    out = aligned_empty(image.shape, image.dtype)
    direct = partial(scipy.ndimage.correlate, image, kernel, output=out, mode="constant")
    yield Variant("ndimage.correlate", direct, lambda: direct()[None, None], image.max)

    def by_fft() -> np.ndarray:
        with scipy.fft.set_workers(settings.threads):
            return scipy.signal.fftconvolve(image, kernel[::-1, ::-1], mode="same")

    yield Variant("signal.fftconvolve", by_fft, lambda: by_fft()[None, None], image.max)
