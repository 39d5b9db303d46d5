"""How a model's state is kept, as plain data: what is carried, what lies in banks, and how each starts."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...errors import ArgumentError
from ...planning.signature import Port
from ..feeds import Input
from ..interface import Interface
from .pairs import Pairs

# Merged decoders take this input, which is False in the first call.
CACHE_BRANCH = "use_cache_branch"
LAST_PLACES = "\0last"
# What an open axis of a carried input stands for, unless it is the name and the axis of another input.
BATCH, GROWS = "batch", "grows"
Axis = int | str | tuple[str, int]

_GROWING_LABEL = re.compile(r"past|cache", re.IGNORECASE)
_LENGTH_LABEL = re.compile(r"seq|len|time|token|frame|total|step", re.IGNORECASE)


class Usage(NamedTuple):
    """What a model's nodes do with a carried pair."""

    axis: int | None = None  # along which it is joined with something new
    is_appended: bool = False  # the output is the input followed by new tokens
    is_kept: bool = False  # the first call gives its value, as for the keys of cross-attention
    sizes: tuple[tuple[int, int], ...] = ()  # axes with their sizes, which the file may have left open


class Survey(NamedTuple):
    usages: tuple[Usage, ...]  # by pair
    counts_mask: bool  # only how many ones a row of the mask has matters, so they must come first


class Carried(NamedTuple):
    output: str
    input: str
    axes: tuple[Axis, ...]
    is_kept: bool


class BankLayout(NamedTuple):
    """Caches of one shape, which are appended to in place. See `graph.caches`."""

    name: str
    pairs: Pairs
    axes: tuple[Axis, ...]
    dtype: np.dtype  # the model's
    stored: np.dtype

    @property
    def axis(self) -> int:
        return self.axes.index(GROWS)

    @property
    def is_quantized(self) -> bool:
        return self.stored == np.int8 != self.dtype

    @property
    def length_name(self) -> str:
        return f"{self.name} length"


class Lead(NamedTuple):
    """The input that tells the batch and the number of new tokens, with those axes if it has them."""

    name: str
    batch_axis: int | None
    token_axis: int | None


class Variant(NamedTuple):
    """How the graph of a call with state differs from the file's.

    It gives the `wanted` outputs, and then the shape of each bank's caches. `last` has those of them that are
    cut down to their last token.
    """

    banks: tuple[BankLayout, ...]
    wanted: tuple[str, ...]
    last: tuple[str, ...] = ()
    lead: Lead | None = None

    @property
    def ports(self) -> dict[str, Port]:
        """For the inputs that the file does not have. A bank's room is no symbol, so plans can rely on it."""
        ports = {LAST_PLACES: Port([BATCH, 1])}
        for bank in self.banks:
            labels = [0 if axis == GROWS or isinstance(axis, int) else axis for axis in bank.axes]
            ports[bank.name] = Port([0, *labels, 0])
            ports[bank.length_name] = Port(None, True, ["\0past"])
        return ports


def lay_out(
    interface: Interface, pairs: Pairs, survey: Survey, stored: np.dtype | None, initial: Mapping[str, Any]
) -> tuple[tuple[Carried, ...], tuple[BankLayout, ...]]:
    """What is carried as whole arrays, and the banks."""
    inputs, outputs = interface.inputs.all, {value.name: value for value in interface.outputs}
    taken = {x for _, x in pairs}
    others = [item for item in interface.inputs.required if item.name not in taken]
    carried: list[Carried] = []
    groups: dict[Any, list[tuple[str, str]]] = {}
    for (y, x), usage in zip(pairs, survey.usages, strict=True):
        item = inputs[x]
        axes = _axes(item, outputs[y].shape, usage, others)
        is_unknown = not item.has_rank or None in axes
        if is_unknown and x not in initial and not item.has_default and not usage.sizes:
            raise ArgumentError(f"input {x!r} of shape {item.info.shape} needs a first value in initial")
        if is_unknown or not usage.is_appended or x in initial or item.has_default:
            carried.append(Carried(y, x, tuple(axis or 0 for axis in axes), usage.is_kept))
            continue
        label = item.info.shape[axes.index(GROWS)]
        groups.setdefault((axes, item.dtype, label if isinstance(label, str) else x), []).append((y, x))
    banks = tuple(
        BankLayout(f"\0bank {number}", tuple(own), axes, dtype, _stored_type(axes, dtype, stored))
        for number, ((axes, dtype, _), own) in enumerate(groups.items())
    )
    if stored is not None and not any(bank.stored == stored for bank in banks):
        if any(inputs[x].dtype != stored for x in taken):
            raise ArgumentError(f"cache_dtype is {stored}, but the model has no key-value cache to keep so")
    return tuple(carried), banks


def _stored_type(axes: tuple[Axis, ...], dtype: np.dtype, wanted: np.dtype | None) -> np.dtype:
    is_float = dtype.name in ("float32", "float16", "bfloat16")
    has_heads = len(axes) > 2 and isinstance(axes[-1], int)
    return wanted if wanted is not None and is_float and has_heads else dtype


def _axes(item: Input, output: list[Any], usage: Usage, others: Collection[Input]) -> tuple[Any, ...]:
    """None for a size that cannot be told."""
    declared, known = item.info.shape, dict(usage.sizes)
    places = {
        label: (other.name, axis) for other in others for axis, label in enumerate(other.info.shape) if label
    }
    growing = None if usage.axis is None or not declared else usage.axis % len(declared)
    axes: list[Any] = []
    for axis, label in enumerate(declared):
        if axis == growing and usage.is_appended:
            axes.append(GROWS)
        elif isinstance(label, int) or axis in known:
            axes.append(label if isinstance(label, int) else known[axis])
        elif axis == growing or _GROWING_LABEL.search(label or "") and GROWS not in axes and not known:
            axes.append(GROWS)
        elif label in places:
            axes.append(GROWS if usage.is_kept and places[label][1] else places[label])
        elif _LENGTH_LABEL.search(label or "") and "batch" not in (label or "").lower() and GROWS not in axes:
            axes.append(GROWS)
        elif len(output) == len(declared) and isinstance(output[axis], int) and output[axis] > 1:
            axes.append(output[axis])
        elif not any(other == BATCH or isinstance(other, tuple) for other in axes):
            axes.append(BATCH)
        else:
            axes.append(GROWS if growing is None and GROWS not in axes else None)
    return tuple(axes)


def first_shape(axes: tuple[Axis, ...], values: Mapping[str, Any], batch: int) -> tuple[int, ...]:
    """Of a carried input in the first call, whose other inputs are `values`."""
    sizes: dict[Any, int] = {BATCH: batch, GROWS: 0}
    return tuple(
        values[axis[0]].shape[axis[1]] if isinstance(axis, tuple) else sizes.get(axis, axis)  # type: ignore[arg-type]
        for axis in axes
    )
