"""The inputs of a decoder that follow from the tokens so far: the mask, the positions and the like."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...base.arrays import as_array
from ...errors import ArgumentError
from ..feeds import Input, Inputs
from .layout import CACHE_BRANCH, Lead

_LEADS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_POSITIONS = ("position_ids", "decoder_position_ids")
_TOTALS = ("total_sequence_length", "total_seq_len")
_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_FOLLOWING = {*_POSITIONS, *_TOTALS, "attention_mask", "cache_position", "seqlens_k", CACHE_BRANCH}


class History(NamedTuple):
    """How many tokens each row has had, padding included. `mask` says which were real, unless all were."""

    length: int = 0
    mask: np.ndarray | None = None

    def truncated(self, length: int) -> History:
        return _history(length, None if self.mask is None else self.mask[:, :length])


class Turn(NamedTuple):
    """One call's tokens. If they were moved ahead of their padding, `order` has the places they came from."""

    batch: int
    tokens: int
    history: History  # after it
    last: np.ndarray | int  # the place of each row's last real token
    order: np.ndarray | None = None
    ends_in_padding: bool = False  # which the model cannot tell from real tokens

    def in_given_order(self, y: Any) -> Any:
        return y if self.order is None else _reordered(y, self.order.argsort(axis=1))


class TokenInputs:
    """`inputs` are those that are not carried."""

    def __init__(self, inputs: Inputs, carried_labels: set[Any], counts_mask: bool) -> None:
        self._inputs, self._counts_mask = inputs, counts_mask
        self._needed = needed = {item.name: item for item in inputs.required if item.dtype is not None}
        self.lead = _lead(needed, carried_labels)
        prefix = "decoder_" if self.lead and self.lead.name == _LEADS[0] else ""
        mask = needed.get(f"{prefix}attention_mask")
        self._mask = mask if mask and (len(mask.info.shape) == 2 or not mask.has_rank) else None

    def completed(self, feed: dict[str, Any], before: History, cached: int, is_first: bool) -> Turn:
        """Add what `feed` leaves out. The model's caches hold the last `cached` tokens."""
        batch, tokens = self._sizes(feed)
        if before.mask is not None and len(before.mask) != batch:
            raise ArgumentError(f"the state has a batch of {len(before.mask)}, got {batch}; reset() it first")
        if CACHE_BRANCH in feed and bool(np.any(feed[CACHE_BRANCH])) == is_first:
            raise ArgumentError(f"{CACHE_BRANCH!r} must be False in the first call only; leave it out")
        # A mask of a fixed width has a place for every token that a cache of a fixed size can hold.
        fixed = self._mask.info.shape[1] if self._mask and self._mask.has_rank else None
        fixed = fixed if isinstance(fixed, int) and fixed > tokens else None
        total = before.length + tokens
        width = total if fixed else min(cached, before.length) + tokens
        if fixed and total > fixed:
            raise ArgumentError(f"the model's mask has room for {fixed} tokens, and this call makes {total}")
        history = self._history(feed, before, batch, tokens, width, fixed)

        turn, mask = Turn(batch, tokens, history, tokens - 1), history.mask
        if mask is not None and tokens:
            new = mask[:, before.length :]
            if self._counts_mask:
                turn, mask = _compacted(turn, feed, before.length)
            else:
                turn = turn._replace(last=tokens - 1 - new[:, ::-1].argmax(axis=1))
        if self._mask:
            seen = np.zeros((batch, fixed or width), self._mask.dtype)
            seen[:, :width] = 1 if mask is None else mask[:, total - width :]
            feed[self._mask.name] = seen
        for name in self._needed.keys() - feed.keys():
            if (value := self._following(name, feed, mask, turn, is_first)) is not None:
                feed[name] = np.asarray(value, self._needed[name].dtype)
        return turn

    def _sizes(self, feed: dict[str, Any]) -> tuple[int, int]:
        if self.lead is None:
            return 1, 1
        name, *axes = self.lead
        if name not in feed:
            raise ArgumentError(f"input {name!r} is missing")
        feed[name] = value = self._needed[name].checked(feed[name])
        batch, tokens = (1 if axis is None or axis >= value.ndim else value.shape[axis] for axis in axes)
        if name in _LEADS and not tokens:
            raise ArgumentError(f"input {name!r} must have at least one token, got shape {list(value.shape)}")
        return batch, tokens

    def _history(
        self, feed: Mapping[str, Any], before: History, batch: int, tokens: int, width: int, fixed: int | None
    ) -> History:
        """A mask that is given covers all tokens, or the new ones."""
        total, given = before.length + tokens, self._mask and feed.get(self._mask.name)
        if self._mask is None or (given is None and before.mask is None):
            return History(total)
        mask = np.ones((batch, total), bool)
        if before.mask is not None:
            mask[:, : before.length] = before.mask
        if given is None:
            return History(total, mask)
        name = self._mask.name
        given = as_array(given, f"input {name!r}")
        if given.ndim != 2 or len(given) != batch or given.shape[1] not in (tokens, width, total, fixed):
            raise ArgumentError(
                f"input {name!r} must have shape [{batch}, {total}], or [{batch}, {tokens}] for the new "
                f"tokens alone, got {list(given.shape)}"
            )
        if given.dtype.kind not in "biuf" or ((given != 0) & (given != 1)).any():
            raise ArgumentError(f"input {name!r} must hold only zeros and ones")
        counts, given = mask[:, : before.length].sum(axis=1), given[:, :total]
        mask[:, total - given.shape[1] :] = given
        if self._counts_mask and (mask[:, : before.length].sum(axis=1) != counts).any():
            raise ArgumentError(
                f"this model only counts the ones in {name!r}, so those of earlier calls must stay"
            )
        return _history(total, mask)

    def _following(self, name: str, feed: Mapping[str, Any], mask: Any, turn: Turn, is_first: bool) -> Any:
        batch, tokens, total, rank = (
            turn.batch,
            turn.tokens,
            turn.history.length,
            len(self._needed[name].info.shape),
        )
        if name in _POSITIONS:
            own = (
                np.arange(total - tokens, total)
                if mask is None
                else mask.cumsum(axis=1)[:, total - tokens :] - 1
            )
            # Rotary embeddings of several axes take a position for each.
            copies = [size if isinstance(size, int) else 3 for size in self._needed[name].info.shape[:-2]]
            return np.broadcast_to(np.maximum(own, 0), (tokens,) if rank == 1 else (*copies, batch, tokens))
        if name == "cache_position":
            return np.arange(total - tokens, total)
        if name == "seqlens_k":
            counts = np.full(batch, total) if mask is None else mask.sum(axis=1)
            return (counts - 1).reshape(batch, *[1] * (rank - 1))
        if name in _TOTALS or name == CACHE_BRANCH:
            return np.full([1] * rank, total if name in _TOTALS else not is_first)
        if name == _ENCODER_MASK and _ENCODED in feed:
            return np.ones(np.shape(feed[_ENCODED])[:2])
        return None


def _history(length: int, mask: np.ndarray | None) -> History:
    return History(length, None if mask is None or mask.all() else mask)


def _compacted(turn: Turn, feed: dict[str, Any], before: int) -> tuple[Turn, np.ndarray]:
    """Move each row's new tokens ahead of its padding, and give the mask for a model that counts its ones.

    Such a model puts the new tokens at the end of that count. So later padding must count too. It comes after
    the real tokens, which do not see it, and the next call writes over it.
    """
    mask = turn.history.mask
    assert mask is not None
    new = mask[:, before:]
    order, real = (~new).argsort(axis=1, kind="stable"), new.sum(axis=1)
    if (order != np.arange(turn.tokens)).any():
        feed |= {name: _reordered(np.asarray(value), order) for name, value in feed.items()}
        turn = turn._replace(order=order)
    counts = mask[:, :before].sum(axis=1) + turn.tokens if before else real
    turn = turn._replace(last=np.maximum(real - 1, 0), ends_in_padding=not new.all())
    return turn, np.arange(mask.shape[1]) < counts[:, None]


def _reordered(x: Any, order: np.ndarray) -> Any:
    return x[np.arange(len(order))[:, None], order] if np.shape(x)[:2] == order.shape else x


def _lead(inputs: Mapping[str, Input], carried_labels: set[Any]) -> Lead | None:
    for name in _LEADS:
        if name in inputs:
            return Lead(name, None, 0) if len(inputs[name].info.shape) == 1 else Lead(name, 0, 1)
    own = [
        item
        for name, item in inputs.items()
        if name not in _FOLLOWING and (item.info.shape or not item.has_rank)
    ]
    if not own:
        return None
    item = max(own, key=lambda item: len(item.info.shape))
    labels = item.info.shape
    is_batch = [isinstance(x, str) and ("batch" in x.lower() or x in carried_labels) for x in labels]
    batch = is_batch.index(True) if any(is_batch) else 0
    open_axes = [axis for axis, label in enumerate(labels) if axis != batch and not isinstance(label, int)]
    return Lead(item.name, batch, next(iter(open_axes), 1 - batch if len(labels) > 2 or not labels else None))
