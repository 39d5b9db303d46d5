"""Who can be timed. A contender turns a problem into the ways in which its library can run it.

A contender's module is imported only in its own process, so no two libraries share a thread pool.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.problems import Node, Operands


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    channels_last: bool = True
    cold: bool = False
    tuned: bool = False


@dataclass(frozen=True)
class Variant:
    """One way to run a problem, ready to be called. A contender is credited with its fastest."""

    name: str
    call: Callable[[], object]
    # Runs the problem, and gives the result with channels first.
    output: Callable[[], np.ndarray]
    # Brings the input back into the cache, when the weights are to be cold.
    touch_input: Callable[[], object]
    # Seconds spent in the kernel by all of the first n calls, where `call` includes reorders too.
    kernel_seconds: Callable[[int], float] | None = None


Builder = Callable[[Node, Operands, Settings], Iterator[Variant]]


@dataclass(frozen=True)
class Contender:
    module: str
    function: str
    takes_halves: bool = False  # if not, it is given half-precision problems in float32


# A name is that of the library, then after a dash which of its interfaces is meant.
CONTENDERS = {
    "cpudispatch": Contender("ours", "prepared", takes_halves=True),
    "cpudispatch-last": Contender("ours", "prepared_channels_last", takes_halves=True),
    "cpudispatch-run": Contender("ours", "prepared_allocating", takes_halves=True),
    "cpudispatch-conv": Contender("ours", "one_call", takes_halves=True),
    "pytorch": Contender("pytorch", "packed"),
    "pytorch-conv2d": Contender("pytorch", "functional"),
    "openvino": Contender("openvino", "compiled"),
    "onnxruntime": Contender("onnxruntime", "session"),
    "numpy": Contender("numpy_blas", "matmul"),
    "opencv": Contender("opencv", "filter_2d"),
    "scipy": Contender("scipy_filters", "correlate"),
}
