"""Times the variants of one contender on one problem, in bursts, with hot or cold weights."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from time import perf_counter

import numpy as np

from benchmarks.contenders import Variant
from cpudispatch.machine.cpu import detect_cpu

BURST_SECONDS = 0.015
# A call this long dwarfs the waking of a pool and the filling of a cache, so it needs no warm-up.
LONG_CALL_SECONDS = 0.03
LEAST_SAMPLES = 3


@cache
def _sweep_buffer() -> np.ndarray:
    """Reading this pushes everything else out of the caches. It is large since eviction is not quite LRU."""
    return np.ones(3 * detect_cpu().l3_bytes // 8, np.int64)


@dataclass
class Stopwatch:
    """With a `twin` (the same variant prepared from another copy of the data), weights are cold."""

    variant: Variant
    twin: Variant | None = None
    calls: int = 0

    def output(self) -> np.ndarray:
        self.calls += 1
        return self.variant.output()

    def burst(self) -> float:
        """The median seconds a call, over a short burst."""
        first = self._time(self.variant.call)
        if first > LONG_CALL_SECONDS and not self.variant.kernel_seconds:
            return first

        kernel_before = self._kernel_seconds()
        samples: list[float] = []
        deadline = perf_counter() + BURST_SECONDS
        least = 1 if first > LONG_CALL_SECONDS / LEAST_SAMPLES else LEAST_SAMPLES
        while len(samples) < least or perf_counter() < deadline:
            samples.append(self._time(self.variant.call))
        share = (self._kernel_seconds() - kernel_before) / sum(samples) if self.variant.kernel_seconds else 1
        return statistics.median(samples) * share

    def _kernel_seconds(self) -> float:
        return self.variant.kernel_seconds(self.calls) if self.variant.kernel_seconds else 0.0

    def _time(self, call: Callable[[], object]) -> float:
        if self.twin:
            # As inside a network: the weights are far away, but the pool is awake and the input is near.
            _sweep_buffer().max()
            self.twin.call()
            self.variant.touch_input()
        self.calls += 1
        start = perf_counter()
        call()
        return perf_counter() - start
