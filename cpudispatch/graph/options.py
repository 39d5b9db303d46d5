"""What the user asked of selection, for every layer of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..dispatch.impl import Impl
from ..dispatch.selection import select_impl
from ..problem import GemmNode, Node


@dataclass(frozen=True)
class Options:
    priority: Any = None
    max_isa: str | None = None
    strict: bool = False

    @classmethod
    def checked(cls, priority: Any, max_isa: str | None, strict: bool) -> Options:
        """A model may have no layer at all, and a mistake should still be an error."""
        select_impl(GemmNode(1, 1, 1), priority=priority, max_isa=max_isa)
        return cls(tuple(priority) if isinstance(priority, list) else priority, max_isa, strict)

    def select(self, node: Node) -> Impl:
        return select_impl(node, priority=self.priority, max_isa=self.max_isa)
