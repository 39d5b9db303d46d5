"""What the user asked of selection, for every layer of a model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ..base.precision import HIGHEST, as_precision
from ..dispatch.impl import Impl
from ..dispatch.names import parse_priority, portable
from ..dispatch.ranking import Ranking
from ..dispatch.selection import ranking_for, select_impl
from ..errors import ArgumentError
from ..problem import Convolution, GemmNode, Node
from .problems import example_of, pinned_if_needed

USUAL_LENGTH = 448
MAX_COST_OF_SHARING = 1.6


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
        priority = tuple(portable(parse_priority(priority))) or None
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
        node = pinned_if_needed(node)
        example = example_of(node)
        impls = ranking_for(example, self.max_isa).in_order(self.priority)
        if example is node:
            return next(impls)
        if isinstance(example, Convolution) and example.rank == 1 and example.constant_weights:
            impls = chain([self._for_any_length(example, best := next(impls)), best], impls)
        refusal = Ranking(node, self.max_isa).refusal
        return next(
            replace(impl, node=node)
            for impl in impls
            if not (refusal(impl.family, impl.target) or impl.family.misfit(node, impl.plan, impl.target))
        )

    def _for_any_length(self, node: Convolution, best: Impl) -> Impl:
        """Lengths of sequences span many buckets, which should share one copy of the packed weights.

        So a layer takes the format that is best at a usual length, unless that is much slower at this one.
        """
        channels = node.in_channels
        shape = (1, USUAL_LENGTH, channels) if node.channels_last else (1, channels, USUAL_LENGTH)
        needed = node.dilation[0] * node.kernel_size[0] + node.is_transposed * sum(node.padding[0])
        if best.source != "estimate" or needed >= USUAL_LENGTH:
            return best
        usual = next(ranking_for(node.with_options(input_shape=shape), self.max_isa).in_order(None))
        family, target, wanted = usual.family, usual.target, usual.weight_format
        if wanted in (None, best.weight_format) or Ranking(node, self.max_isa).refusal(family, target):
            return best
        plans = [
            plan for plan in family.plans(node, target) if family.weight_format(node, plan, target) == wanted
        ]
        impls = [Impl(node, family, plan, target, family.estimate(node, plan, target)) for plan in plans]
        found = min(impls, key=lambda impl: impl.estimate, default=best)
        return found if found.estimate <= MAX_COST_OF_SHARING * best.estimate else best
