"""A model's folder in the cache, which is named after the contents of its files, and the records in it.

Beside the plans it holds the model's interface, and a copy of its graph and weights. So a model that starts
from there can still plan, explain and pickle after its file has been deleted or replaced.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..base import settings
from ..base.precision import get_precision
from ..impl_type import ImplDescType
from ..planning.digests import name_of
from ..planning.records import Folder
from ..planning.stored import environment

if TYPE_CHECKING:
    from .source import Source

Fixed = Sequence[tuple[str, int, int]]
"""Sizes that were open in the file: an input's name, an axis, and its size."""


class Changes(Protocol):
    """What a session's options change in a model."""

    def external_data(self, tensors: Sequence[Any]) -> dict[str, np.ndarray]: ...

    def apply(self, source: Source, folder: Folder | None, has_external_data: bool) -> Fixed | None:
        """None if they bring weights. In `folder` it leaves what `foresee` needs."""

    def foresee(self, folder: Folder) -> Fixed | None:
        """What `apply` would return, or None if that cannot be told."""


EXTERNAL_DATA = "external-data"  # in the folder of the main file alone: the locations of the others


def source_name(fixed: Fixed) -> str:
    return name_of("source", fixed)


def interface_name(keywords: Mapping[str, Any], fixed: Fixed) -> str | None:
    """That there is such a record also shows that the model and the keywords have passed their checks.

    None if a keyword is an object whose text may not tell it from another.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    if not all(map(_is_literal, given.values())):
        return None
    if given.setdefault("strict", False) is False:
        given.setdefault("precision", get_precision())
    return name_of("interface", sorted(given.items()), environment(), fixed)


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    return type(value) in (str, int, bool, ImplDescType)


def is_worth_storing(nbytes: int) -> bool:
    """For a model whose files are this large. Its copy is of no use without room for packed weights too."""
    return 2 * nbytes < settings.plan_cache_bytes() and environment() is not None


def folder_for(digests: Sequence[bytes]) -> Folder | None:
    return Folder.open(_onnx_version(), *digests)


@cache
def _onnx_version() -> list[str]:
    """It folds some constants. Importing it, or `importlib.metadata`, would take longer than the rest."""
    spec: Any = find_spec("onnx")
    package = Path(spec.origin).parent
    return sorted(item.name for item in package.parent.glob("onnx[-_]*-info")) or [
        str(package.stat().st_mtime)
    ]
