"""A user's kernel is checked against the reference, on made-up operands, before it answers for a node."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..errors import UnsupportedError
from ..kernels.extents import sample
from .workload import ON_TRIAL, Workload

if TYPE_CHECKING:
    from .impl import Impl

_ODD_BLOCK = 7


def admit(impl: Impl) -> None:
    if impl.source != ON_TRIAL and (fault := _fault(replace(impl, node=sample(impl.node)))):
        raise UnsupportedError(
            f"kernel {impl.name!r} is refused, because it is wrong for {impl.node.label}: {fault}"
        )


@lru_cache(maxsize=1024)
def _fault(impl: Impl) -> str | None:
    """The plan may serve other sizes too, so a second run has blocks that no tile divides."""
    plan: Any = impl.plan
    workload = Workload(impl.node, has_bias=True)
    workload.expect_reference()
    for each in (plan, replace(plan, block=min(_ODD_BLOCK, plan.block))):
        if fault := workload.fault(workload.prepare(replace(impl, plan=each))):
            return fault
    return None
