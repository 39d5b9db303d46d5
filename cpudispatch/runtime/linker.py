"""The one place where the names in an image become addresses."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..program.image import Image
from . import shapes

_FILL = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)


class Linked:
    """An image in this process's memory, which keeps alive all that it points to. It pickles as the image."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self._words = words = image.words.copy()
        self.address: int = words.ctypes.data
        found = [item.ctypes.data if isinstance(item, np.ndarray) else item.address for item in image.targets]
        words[image.places] += np.array([self.address, *found], np.int64)[image.numbers]
        self.call_words = 0  # the size of a call's copy of the shape program
        if image.header is not None:
            self.call_words, self._symbols = words[image.header + 1 : image.header + 3].tolist()
            self._code = shapes.fill.code
            self._header, self._fill = self.address + 8 * image.header, _FILL(self._code.address)

    def __reduce__(self) -> tuple[Any, ...]:
        return Linked, (self.image,)

    @property
    def nbytes(self) -> int:
        """With its tables of offsets, but without weights, which are never int64."""
        image = self.image
        tables = [item for item in image.targets if isinstance(item, np.ndarray) and item.dtype == np.int64]
        return 2 * (image.words.nbytes + image.places.nbytes) + sum(table.nbytes for table in tables)

    def fill(self, address: int, values: Sequence[int]) -> None:
        """Run the shape program for these values of the symbols, on a copy at `address`."""
        self._fill(self._header, address, (ctypes.c_int64 * self._symbols)(*values))

    def filled(self, values: Sequence[int]) -> Any:
        """A filled-in copy, which gives ints and lists of them when it is indexed."""
        words = (ctypes.c_int64 * self.call_words)()
        self.fill(ctypes.addressof(words), values)
        return words
