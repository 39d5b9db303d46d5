"""Runs the problems of a log on our kernels. This is the only part of `logs` that needs the compiler."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ..dispatch.selection import select_impl
from ..dispatch.workload import Workload, fits_in_memory
from ..errors import Error
from ..problem import Node
from .events import Execution
from .rebuild import fusion_of, has_shapes, rebuild, tensor_of
from .summary import Executions, Summary, group

# A problem is timed until either is reached, and at least once.
_SECONDS = 0.05
_MOST_CALLS = 50
_CHANNELS_FIRST = ("abc", "abcd", "abcde", "ncw", "nchw", "ncdhw", "")
_TOO_LARGE = "too large for memory"


@dataclass(frozen=True)
class Replay:
    """One problem: the logged calls, and either our time for one of them or why there is none."""

    logged: Executions
    node: Node | None = None
    post_ops_left_out: tuple[str, ...] = ()
    impl_name: str = ""
    call_ms: float | None = None
    skipped: str = ""


def replay(summary: Summary) -> Iterator[Replay]:
    """Each distinct convolution and product, forward or backward, the costliest first."""
    known = [item for item in summary.executions() if has_shapes(item[0])]
    for logged in group(known, _identity).values():
        try:
            node, left_out = _node_to_run(logged[0][0])
            if not fits_in_memory(node):
                raise MemoryError
            result = Replay(logged, node, left_out, *_time(node))
        except MemoryError:
            result = Replay(logged, skipped=_TOO_LARGE)
        except Error as error:
            result = Replay(logged, skipped=str(error))
        yield result


def _identity(call: Execution) -> tuple[object, ...]:
    """A problem that the log ran on two implementations gets a row for each."""
    try:
        return *_node_to_run(call), call.impl_name
    except Error as error:
        return call.kind, call.problem, call.propagation, str(error)


def _node_to_run(call: Execution) -> tuple[Node, tuple[str, ...]]:
    """The node, and the post-ops that it lacks."""
    # Blocked layouts are oneDNN's inner form, with the reorders logged apart. Channels last is ours.
    channels_last = tensor_of(call, "src").layout not in _CHANNELS_FIRST
    node = rebuild(call, channels_last=channels_last)
    if node.is_quantized:
        # Post-ops act on the scaled sum, and the log does not hold the scale.
        return rebuild(call, channels_last=channels_last, activation=None, residual=False), call.post_ops
    return node, fusion_of(call).left_out


def _time(node: Node) -> tuple[str, float]:
    """The name of our choice, and its median milliseconds a call."""
    impl, workload = select_impl(node), Workload(node)
    runner = workload.prepare(impl)
    workload.time(runner, cold=False)  # The first call touches the output's pages.
    times: list[float] = []
    while sum(times) < _SECONDS and len(times) < _MOST_CALLS:
        times.append(workload.time(runner, cold=False))
    return impl.name, statistics.median(times) * 1000
