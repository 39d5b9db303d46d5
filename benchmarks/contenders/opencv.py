"""OpenCV's `filter2D`, on one single-channel image with a border of zeros."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import cv2

from benchmarks.contenders import Settings, Variant
from benchmarks.problems import Node, Operands, aligned_empty

VERSION = cv2.__version__

SAME_DEPTH = -1


def filter_2d(node: Node, operands: Operands, settings: Settings) -> Iterator[Variant]:
    cv2.setNumThreads(settings.threads)
    image, kernel = operands.x[0, 0], operands.w[0, 0]
    out = aligned_empty(image.shape, image.dtype)
    call = partial(cv2.filter2D, image, SAME_DEPTH, kernel, dst=out, borderType=cv2.BORDER_CONSTANT)
    yield Variant("filter2D", call, lambda: call()[None, None], image.max)
