"""Lays out records and tables as one block of words, and notes which of them await an address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.symbols import Size
from .shapes import ShapeProgram
from .steps import ConstantRef, OpenRef, Step

# The record through which native code finds an image's shape program.
HEADER_FIELDS = "template words symbols code instructions"


class Image(NamedTuple):
    """To link it is to add to each word at `places` the address of the target with that entry of `numbers`.

    Target 0 is the image itself. The others are `targets`: constant arrays, and objects with an `address`,
    such as code, which pickles as its key in the cache.
    """

    words: np.ndarray
    places: np.ndarray
    numbers: np.ndarray
    targets: list[Any]
    header: int | None  # the number of its first word, if there is a shape program


class Fixed(int):
    """The number of a word of the image, which stands for its address."""


class PerCall(int):
    """The number of a word of the shape program, which stands for its address in a call's copy."""


class Draft(NamedTuple):
    """A record or a table, ready to be added any number of times. `others` are its words that are no ints."""

    words: list[Any]
    others: list[tuple[int, Any]]
    is_per_call: bool
    is_open: bool  # whether it leads to an `OpenRef`


class Assembler:
    """A record or table that holds a size, or points to one that does, goes into the shape program."""

    def __init__(self, symbols: Sequence[Size] = ()) -> None:
        self.shapes = ShapeProgram(symbols)
        self._words: list[Any] = []
        self._targets: dict[int, tuple[int, Any]] = {}  # by id, each with its number
        # Pairs of a word's number and a target's.
        self._relocations: list[int] = []
        self._shape_relocations: list[int] = []

    def record(self, layout: np.dtype, values: dict[str, Any]) -> Fixed | PerCall:
        return self.add(self.draft(layout, values))

    def table(self, words: list[Any]) -> Fixed | PerCall:
        return self.add(_draft(words))

    def draft(self, layout: np.dtype, values: dict[str, Any]) -> Draft:
        """`values` are as in `Step.args`. Tables without an open ref are added now, and so only once."""
        open_words: list[tuple[int, Any]] = []
        content = np.array(self._fields(layout, values, 0, open_words), layout).tobytes()
        words: list[Any] = memoryview(content + bytes(-len(content) % 8)).cast("q").tolist()
        for offset, value in open_words:
            words[offset // 8] = value
        return _draft(words)

    def add(self, draft: Draft, memory: Sequence[Any] = ()) -> Fixed | PerCall:
        """`memory` is as in `PlacedStep`."""
        shapes, is_per_call = self.shapes, draft.is_per_call or (draft.is_open and Size in map(type, memory))
        words = shapes.words if is_per_call else self._words
        relocations = self._shape_relocations if is_per_call else self._relocations
        start = len(words)
        words += draft.words
        for place, word in draft.others:
            place += start
            if type(word) is OpenRef:
                word = memory[word.number] + word.offset
            elif type(word) is Draft:
                word = self.add(word, memory)
            if type(word) is int:
                words[place] = word
            elif type(word) is Size:
                shapes.put(place, word)
            elif type(word) is PerCall:
                words[place] = 0
                shapes.point(place, word)
            elif type(offset := self._relocated(word, place, relocations)) is Size:
                words[place] = 0
                shapes.increase(place, offset)
            else:
                words[place] = offset
        return PerCall(start) if is_per_call else Fixed(start)

    def finish(self, *, has_shapes: bool) -> Image:
        header, shapes, words = None, self.shapes, self._words
        relocations = self._relocations
        if has_shapes:
            template, code = Fixed(len(words)), Fixed(len(words) + len(shapes.words))
            words += shapes.words + shapes.code
            moved = self._shape_relocations
            moved[::2] = [template + place for place in moved[::2]]
            relocations += moved
            header = int(
                self.table([template, len(shapes.words), len(shapes.symbols), code, len(shapes.code) // 4])
            )
        places, numbers = np.array(relocations[::2], np.int32), np.array(relocations[1::2], np.int32)
        targets = [target for _, target in self._targets.values()]
        return Image(np.array(words, np.int64), places, numbers, targets, header)

    def _relocated(self, word: Any, place: int, relocations: list[int]) -> Any:
        """What the word holds before it is linked."""
        if type(word) is Fixed:
            relocations += place, 0
            return 8 * word
        if type(word) is ConstantRef:
            target, offset = word.array, word.offset
        elif isinstance(word, _INTEGERS):
            return int(word)
        else:
            target, offset = word, 0
        if (known := self._targets.get(id(target))) is None:
            known = self._targets[id(target)] = len(self._targets) + 1, target
        relocations += place, known[0]
        return offset

    def _fields(self, layout: np.dtype, values: dict[str, Any], at: int, open_words: list[Any]) -> Any:
        fields: Any = layout.fields
        if unknown := values.keys() - fields.keys():
            raise TypeError(f"the task's record has no field {unknown.pop()!r}")
        record = []
        for name, (kind, offset) in fields.items():
            value = values.get(name, 0)
            if type(value) is not int:
                value = self._field(kind, value, at + offset, open_words)
            record.append(value)
        return tuple(record)

    def _field(self, kind: np.dtype, value: Any, at: int, open_words: list[Any]) -> Any:
        if isinstance(value, dict):
            return self._fields(kind, value, at, open_words)
        if kind.subdtype and isinstance(value, tuple | list):
            inner = np.dtype((kind.base, kind.shape[1:]))
            return [self._field(inner, v, at + i * inner.itemsize, open_words) for i, v in enumerate(value)]
        if type(value) is Step:
            value = self.draft(np.dtype(value.task.parameters[0]), value.args)
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = table if (table := _draft(value.ravel().tolist())).is_open else self.add(table)
        if (isinstance(value, _NO_NUMBERS) or hasattr(value, "address")) and kind == np.int64:
            open_words.append((at, value))
            return 0
        return value


_INTEGERS = (int, np.integer, np.bool_)
_NO_NUMBERS = (Size, OpenRef, ConstantRef, Fixed, PerCall, Draft, np.ndarray)


def _draft(words: list[Any]) -> Draft:
    others = [(place, word) for place, word in enumerate(words) if type(word) is not int]
    is_per_call = is_open = False
    for _, word in others:
        kind = type(word)
        if kind is Size or kind is PerCall:
            is_per_call = True
        elif kind is OpenRef or kind is ConstantRef:
            is_per_call, is_open = is_per_call or type(word.offset) is Size, is_open or kind is OpenRef
        elif kind is Draft:
            is_per_call, is_open = is_per_call or word.is_per_call, True
    return Draft(words, others, is_per_call, is_open)
