"""What ranking asks of tuning: the stored choices for a node, as CPUDISPATCH_TUNING allows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..base import settings
from ..errors import ArgumentError
from ..kernels.conv.direct.family import WHOLE_REDUCTION
from ..kernels.family import Target
from ..machine.cpu import detect_cpu
from ..problem import Node
from ..problem.descriptor import node_key
from . import shipped
from .files import Entry, EntryKey
from .store import open_store

_forced_mode: ContextVar[str | None] = ContextVar("tuning_mode", default=None)


@dataclass(frozen=True)
class Choice:
    """A stored result. Nothing in it is trusted until ranking has checked it."""

    source: str  # "tuned" or "table"
    impl_name: str
    family: str
    plan: Mapping[str, Any]


@contextmanager
def forced_mode(mode: str) -> Iterator[None]:
    """Select in this thread as if CPUDISPATCH_TUNING were `mode`."""
    token = _forced_mode.set(mode)
    try:
        yield
    finally:
        _forced_mode.reset(token)


def current_mode() -> str:
    return _forced_mode.get() or settings.tuning_mode()


def key_for(node: Node, target: Target) -> EntryKey:
    """Where a result for this node is filed. `target` is that of the best usable instruction set."""
    return EntryKey(detect_cpu().hw_id, target.isa.name, target.threads, node_key(node.typical))


def needs_tuning(node: Node, target: Target) -> bool:
    """Tell whether the mode is "tune" and the user has no result for this node."""
    return current_mode() == "tune" and open_store(settings.tuning_file()).get(key_for(node, target)) is None


def stored_choices(node: Node, target: Target) -> list[Choice]:
    """The user's result, then the shipped one."""
    if current_mode() == "off":
        return []
    key, store = key_for(node, target), open_store(settings.tuning_file())
    found = {"tuned": store.get(key), "table": _shipped_entry(node, key)}
    return [_choice(source, entry) for source, entry in found.items() if entry]


def _shipped_entry(node: Node, key: EntryKey) -> Entry | None:
    table = shipped.table_for(key.hw_id)
    if table is None:
        return None
    try:
        filed_under = shipped.representative(node)
    except ArgumentError:  # the bucket's batch size takes it past the size limit
        return None
    return table.entries.get(key._replace(hw_id=table.hw_id, node=node_key(filed_under)))


def _choice(source: str, entry: Entry) -> Choice:
    plan = entry["plan"] if isinstance(entry["plan"], dict) else {}
    return Choice(source, entry["impl"], *_migrated(str(entry.get("family")), plan))


def _migrated(family: str, plan: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Today's family and plan for those of any release. 8-bit layers had families of their own in 0.1."""
    if family == "quantized depthwise":
        block = {name: plan.get(name) for name in ("images", "depth", "height", "width")}
        return "depthwise", block | {"pixels": plan.get("rows"), "vectors": 1}
    if family in ("quantized", "quantized pointwise"):
        return "direct" if family == "quantized" else "pointwise", plan | {"reduction": WHOLE_REDUCTION}
    return family, plan
