"""What a log can say, whichever library wrote it.

The parsers turn each line into an event: a subject and a time in milliseconds. Subjects are hashable
and hold no time, so all the lines about one primitive fall under one key.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# A log repeats a few hundred calls with new times. Caches of this size are what makes reading fast.
REMEMBERED_CALLS = 1 << 14

# oneDNN's primitive kinds, then OpenVINO's layer types.
_CONVOLUTIONS = frozenset(
    {"convolution", "deconvolution"}
    | {"Convolution", "GroupConvolution", "Deconvolution"}
    | {"ConvolutionBackpropData", "GroupConvolutionBackpropData"}
)
_PRODUCTS = frozenset({"inner_product", "matmul", "gemm_api"} | {"FullyConnected", "MatMul", "Gemm", "GEMM"})


class Execution(NamedTuple):
    """An execution of a oneDNN primitive or of an OpenVINO layer. The fields are as printed."""

    engine: str
    kind: str
    impl_name: str
    problem: str = ""
    propagation: str = ""
    tensors: str = ""
    post_ops: tuple[str, ...] = ()
    auxiliary: str = ""
    layer: str = ""
    precision: str = "highest"  # our word for its `attr-fpmath`

    @property
    def on_cpu(self) -> bool:
        return self.engine == "cpu"

    @property
    def is_convolution(self) -> bool:
        return self.kind in _CONVOLUTIONS

    @property
    def multiplies(self) -> bool:
        """Whether this is a convolution or a product, where the choice of kernel matters most."""
        return self.kind in _CONVOLUTIONS or self.kind in _PRODUCTS

    @property
    def is_backward(self) -> bool:
        return self.propagation.startswith("backward")


@dataclass(frozen=True)
class Creation:
    """The making of a primitive, or its retrieval from oneDNN's cache."""

    call: Execution
    from_cache: bool


@dataclass(frozen=True)
class Refusal:
    """Why oneDNN passed a candidate over. The short form has no problem, and a source file for a name."""

    kind: str
    candidate: str
    reason: str
    problem: str = ""
    propagation: str = ""


@dataclass(frozen=True)
class Diagnostic:
    """An error, a warning, or the reason why a problem was rejected outright."""

    text: str


@dataclass(frozen=True)
class Header:
    """One fact about the run: its `library`, `isa`, `runtime` or `threads`."""

    name: str
    value: str


@dataclass(frozen=True)
class Aside:
    """Work that is no primitive execution, and would distort the totals if it were added to them."""

    name: str


@dataclass(frozen=True)
class Incomplete:
    """A record that is cut short or garbled."""

    line_number: int


GRAPH = Aside("graph")
MICRO_KERNEL = Aside("ukernel")
EXTERNAL = Aside("external")
NESTED_CREATION = Aside("nested_creation")
NOT_RUN = Aside("not_run")

Subject = Execution | Creation | Refusal | Diagnostic | Header | Aside | Incomplete
Event = tuple[Subject, float]


class MissingField(Exception):
    """Raised by a parser for a table or a report that lacks something in every record. It says what."""


class DamagedRecord(Exception):
    """Raised by a parser for a line that starts a record and does not finish it."""
