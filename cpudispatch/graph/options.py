"""What the user asked of selection, for every layer of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..base.precision import HIGHEST, as_precision
from ..dispatch.impl import Impl
from ..dispatch.names import parse_priority, portable
from ..dispatch.selection import select_for_bucket, select_impl
from ..errors import ArgumentError
from ..problem import GemmNode, Node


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
        node = node if node.precision == self.precision else node.with_options(precision=self.precision)
        return select_for_bucket(node, self.priority, self.max_isa)
