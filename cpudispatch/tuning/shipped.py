"""The tuning tables that come with the package: one file in `tables/` for each CPU that was measured.

One entry serves more than the node that was timed: every batch size in its bucket, and any fused
activation, residual or share of zeros, since those hardly change which plan is best.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from ..base.locking import LOCK
from ..base.precision import HIGHEST
from ..problem import Node
from . import files
from .files import Entry, EntryKey

FOLDER = Path(__file__).with_name("tables")

# The batch size that is measured for each bucket: 1, 2 to 8, 9 to 16, and more.
BATCHES = (1, 4, 12, 32)
_BUCKET_ENDS = (1, 8, 16)


@dataclass(frozen=True)
class ShippedTable:
    """The entries that apply to one CPU."""

    hw_id: str  # of the CPU that they were measured on
    measured: bool  # False when that is only a relative of the CPU asked for
    entries: dict[EntryKey, Entry]


_tables: dict[str, ShippedTable | None] = {}


def table_for(hw_id: str) -> ShippedTable | None:
    """The table of this CPU or else of its alias, loaded once. None for unknown hardware."""
    if hw_id not in _tables:
        with LOCK:
            if hw_id not in _tables:
                _tables[hw_id] = _load(hw_id)
    return _tables[hw_id]


def path_for(hw_id: str) -> Path:
    return FOLDER / f"{hw_id}.json"


def _load(hw_id: str) -> ShippedTable | None:
    source = hw_id
    if not path_for(hw_id).exists():
        source = json.loads((FOLDER / "aliases.json").read_bytes()).get(hw_id, {}).get("table", hw_id)
    entries = files.read(path_for(source)).entries
    return ShippedTable(source, source == hw_id, entries) if entries else None


def bucket(batch: int) -> int:
    """The batch size that stands for `batch` in a table."""
    return BATCHES[sum(batch > end for end in _BUCKET_ENDS)]


def representative(node: Node) -> Node:
    """The node under which a table files this one."""
    # Ranking still refuses an entry that `strict` rules out.
    precision = node.precision if node.may_round else HIGHEST
    plain = node.with_options(activation=None, residual=False, strict=False, precision=precision, zeros=None)
    return plain.with_batch_size(bucket(node.batch_size))
