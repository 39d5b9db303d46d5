"""What a model declares, as plain data. A start from stored plans has only this, and not the onnx package."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from .feeds import Inputs


@dataclass(frozen=True)
class ValueInfo:
    """An input or output of a model, with the attributes of ONNX Runtime's `NodeArg`.

    `type` is a text such as "tensor(float)". In `shape`, a symbolic size is its name or None.
    """

    name: str
    type: str
    shape: list[int | str | None]


class ValueType(NamedTuple):
    """`kind` is "tensor", "sequence", "optional" or "map", or None if the file does not say."""

    kind: str | None
    text: str
    dtype: np.dtype | None = None  # of a tensor
    parts: tuple[ValueType, ...] = ()  # what it holds; for a map, its keys and its values as two tensors


class Interface(NamedTuple):
    inputs: Inputs
    outputs: list[ValueInfo]
    meta: dict[str, Any]
    settings: frozenset[str]  # the values that must be known before a graph is built
    texts: dict[str, np.ndarray]  # the weights that are no numbers, which are fed like inputs
    weight_bytes: int
    options: dict[str, Any]  # the checked keywords of `load`
