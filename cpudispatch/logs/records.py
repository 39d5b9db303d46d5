"""The public face of the reader: a record per executed primitive, and a log's distinct problems."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..errors import ArgumentError
from ..impl_type import ImplDescType
from ..problem import Node
from .events import REMEMBERED_CALLS, Execution, Incomplete
from .rebuild import impl_type_of, node_of
from .scan import Source, name_of, scan
from .summary import HOW_TO_LOG, Summary


@dataclass(slots=True)
class Record:
    """One execution of a oneDNN primitive or an OpenVINO layer."""

    time_ms: float
    kind: str  # as printed: "convolution", or OpenVINO's "Convolution"
    impl_name: str  # as printed
    impl_type: ImplDescType  # `unknown` on a GPU
    node: Node | None  # for a forward convolution or product on the CPU, where the log has its shapes
    problem: str  # oneDNN's descriptor, as printed
    propagation: str  # oneDNN's "forward_inference", "backward_data" and so on
    layer: str  # OpenVINO's name for the layer
    engine: str  # "cpu", or the device as printed


@lru_cache(maxsize=REMEMBERED_CALLS)
def _fields_of(call: Execution) -> tuple[str, str, ImplDescType, Node | None, str, str, str, str]:
    """All that the records of one primitive have in common."""
    ours = impl_type_of(call), node_of(call)
    return call.kind, call.impl_name, *ours, call.problem, call.propagation, call.layer, call.engine


class Records(Iterator[Record]):
    """The iterator that `read` returns. `incomplete` counts the damaged records that it has passed."""

    def __init__(self, source: Source, include_gpu: bool) -> None:
        self.incomplete = 0
        self._events = scan(source)
        self._include_gpu = include_gpu

    def __next__(self) -> Record:
        for call, time_ms in self._events:
            if isinstance(call, Execution):
                record = Record(time_ms, *_fields_of(call))
                if record.engine == "cpu" or self._include_gpu:
                    return record
            elif isinstance(call, Incomplete):
                self.incomplete += 1
        raise StopIteration


def read(path: Source, *, include_gpu: bool = False) -> Records:
    """Iterate lazily over the executions in a log, given as a path or an open file. It may be gzipped.

    >>> import io
    >>> log = io.StringIO("dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,,,,8x16:16x32,0.25")
    >>> [(record.impl_name, record.time_ms, record.node.n) for record in read(log)]
    [('gemm:jit', 0.25, 32)]
    """
    return Records(path, include_gpu)


def problems(path: Source, *, backward: bool = False) -> list[tuple[Node, int]]:
    """Each distinct node in a log and how often it ran, in the order of first appearance.

    With `backward`, the gradients of convolutions are among them.
    A file that is no log is an error. A log without shapes, such as OpenVINO's, gives an empty list.

    >>> import io
    >>> log = io.StringIO(3 * "dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,,,,8x16:16x32,0.25\\n")
    >>> [(node.output_shape, count) for node, count in problems(log)]
    [((8, 32), 3)]
    """
    summary = Summary()
    name = name_of(path)
    summary.add(path, name)
    if not summary.files[0].has_records:
        raise ArgumentError(f"{name} has no oneDNN or OpenVINO records. {HOW_TO_LOG}")

    counts: Counter[Node] = Counter()
    for call, tally in summary.executions():
        if node := node_of(call, backward=backward):
            counts[node] += tally.calls
    return list(counts.items())
