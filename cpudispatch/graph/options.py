"""What the user asked of selection, for every layer of a model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..base.precision import HIGHEST, as_precision
from ..dispatch.impl import Impl
from ..dispatch.ranking import Ranking
from ..dispatch.selection import ranking_for, select_impl
from ..errors import ArgumentError
from ..problem import GemmNode, Node
from .problems import example_of


@dataclass(frozen=True)
class Options:
    priority: Any = None
    max_isa: str | None = None
    strict: bool = False
    precision: str = HIGHEST
    weight_bits: int | None = None

    @classmethod
    def checked(
        cls,
        priority: Any,
        max_isa: str | None,
        strict: bool,
        precision: str | None = None,
        weight_bits: Any = None,
    ) -> Options:
        """A model may have no layer at all, and a mistake should still be an error."""
        select_impl(GemmNode(1, 1, 1), priority=priority, max_isa=max_isa)
        priority = tuple(priority) if isinstance(priority, list) else priority
        if weight_bits not in (4, 8, None):
            raise ArgumentError(f"weight_bits must be 4, 8 or None, got {weight_bits!r}")
        return cls(
            priority,
            max_isa,
            strict,
            as_precision(precision, strict=strict),
            weight_bits and int(weight_bits),
        )

    def select(self, node: Node) -> Impl:
        """A symbolic node gets the best implementation for its example that also takes all of its sizes."""
        node = node if node.precision == self.precision else node.with_options(precision=self.precision)
        example = example_of(node)
        impls = ranking_for(example, self.max_isa).in_order(self.priority)
        if example is node:
            return next(impls)
        refusal = Ranking(node, self.max_isa).refusal
        return next(
            replace(impl, node=node)
            for impl in impls
            if not (refusal(impl.family, impl.target) or impl.family.misfit(node, impl.plan, impl.target))
        )
