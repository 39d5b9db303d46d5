"""Runs the problems of a log on our kernels. This is the only part of `logs` that needs the compiler."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from .. import select_impl
from ..dtypes import is_8bit
from ..errors import Error
from ..nodes import GemmNode, Node
from .events import Call
from .rebuild import fusion_of, has_shapes, rebuild, tensor_of
from .summary import Executions, Summary, group

# A problem is timed until either is reached, and at least once.
_SECONDS = 0.05
_MOST_CALLS = 50
# Room for packed weights and scratch memory, as a multiple of the operands' size.
_HEADROOM = 4
_CHANNELS_FIRST = ("abc", "abcd", "abcde", "ncw", "nchw", "ncdhw", "")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Replay:
    """One problem: the logged calls, and either our time for one of them or why there is none."""

    logged: Executions
    node: Node | None = None
    impl_name: str = ""
    call_ms: float | None = None
    skipped: str = ""


def replay(summary: Summary) -> Iterator[Replay]:
    """Each distinct forward convolution and product, the costliest first."""
    forward = [item for item in summary.executions() if has_shapes(item[0]) and not item[0].is_backward]
    for (node, reason, _), logged in group(forward, _problem_of).items():
        yield _run(node, logged) if node else Replay(logged, skipped=reason)


def _problem_of(call: Call) -> tuple[Node | None, str, object]:
    """The node to run or the reason for none, and whatever else sets this call apart from others."""
    try:
        # Blocked layouts are oneDNN's inner form, with the reorders logged apart. Channels last is ours.
        layout = tensor_of(call, "src").layout
        node = rebuild(call)
        if not isinstance(node, GemmNode):
            node = rebuild(call, channels_last=layout not in _CHANNELS_FIRST)
    except Error as error:
        return None, str(error), (call.kind, call.problem)
    return node, "", (call.impl_name, fusion_of(call).left_out)


def _run(node: Node, logged: Executions) -> Replay:
    needed, available = _HEADROOM * _operand_bytes(node), _memory_bytes()
    if needed > available:
        reason = f"too large for memory: needs about {needed / 2**30:,.1f} GiB of {available / 2**30:,.1f}"
        return Replay(logged, node, skipped=reason)
    try:
        impl_name, call = _prepare(node)
        return Replay(logged, node, impl_name, _median_seconds(call) * 1000)
    except MemoryError:
        return Replay(logged, node, skipped="too large for memory")
    except Error as error:
        return Replay(logged, node, skipped=str(error))


def _operand_bytes(node: Node) -> int:
    results = prod(node.output_shape) * (1 + node.residual)
    return (
        prod(node.input_shape) * node.dtype.itemsize
        + prod(node.weight_shape) * node.weight_dtype.itemsize
        + results * node.output_dtype.itemsize
    )


def _memory_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def _prepare(node: Node) -> tuple[str, Callable[[], object]]:
    """The name of our choice, and a function that does what one logged call did."""
    impl = select_impl(node)
    x, weights = _operand(node.input_shape, node.dtype), _operand(node.weight_shape, node.weight_dtype)
    # Only a scaled result is a float, which an activation needs.
    scaled = is_8bit(node.dtype) and is_8bit(node.weight_dtype) and node.activation is not None
    options = {"scale": 1.0} if scaled else {}
    out = np.zeros(node.output_shape, np.float32 if scaled else node.output_dtype)
    residual = np.ones_like(out) if node.residual else None

    if isinstance(node, GemmNode) and not node.is_rhs_constant:
        product = impl.prepare(**options)
        return impl.name, lambda: product(x, weights, out=out, residual=residual)
    if not node.constant_weights:
        return impl.name, lambda: impl.prepare(weights, **options)(x, out=out, residual=residual)
    run = impl.prepare(weights, **options)
    return impl.name, lambda: run(x, out=out, residual=residual)


def _operand(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Small integers, which every type holds and no sum overflows on."""
    return np.random.default_rng(0).integers(0, 3, shape, dtype=np.uint8).astype(dtype)


def _median_seconds(call: Callable[[], object]) -> float:
    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    timed()  # The first call may compile, and touches the output's pages.
    times = [timed()]
    while sum(times) < _SECONDS and len(times) < _MOST_CALLS:
        times.append(timed())
    return statistics.median(times)
