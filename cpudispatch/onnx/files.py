"""A model's file and those with its external data. Large weights stay in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper

from ..base.snapshots import release_pages, snapshot
from .paths import beside

_OWN_FILE = "\0"  # as a location, which no file can have
_LARGE_BYTES = 16 << 10
# The fields of protobuf that lead to weights: for each kind of message, their numbers and what they hold.
_PATHS = {"model": {7: "graph"}, "graph": {1: "node", 5: "tensor"}, "node": {5: "attribute"}}
_PATHS |= {"attribute": {5: "tensor"}, "tensor": {9: "data"}}
_VARINT, _BYTES, _FIXED = 0, 2, {1: 8, 5: 4}

Supplier = Callable[[Sequence[onnx.TensorProto]], dict[str, np.ndarray]]
"""From the tensors with external data to the arrays of those that it has, by name."""


class Files:
    """`path` is None for a model that came from memory."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._contents: dict[Path | str, Any] = {}
        self._files: dict[str, Path | str] = {_OWN_FILE: _OWN_FILE}  # by location
        self.supplied: dict[str, np.ndarray] = {}

    def supply(self, supplier: Supplier, tensors: Sequence[onnx.TensorProto]) -> None:
        external = filter(external_data_helper.uses_external_data, tensors)
        if wanted := [t for t in external if all(entry.value != _OWN_FILE for entry in t.external_data)]:
            self.supplied = supplier(wanted)

    def locations(self) -> list[str]:
        """Of the external data that was read."""
        return list(self._files)[1:]

    def contents(self) -> list[Any]:
        """Of the model's own file, and then of those at the `locations`."""
        return [self._contents[file] for file in self._files.values()]

    def without_large_weights(self) -> bytes:
        """The model, with those as external data in its own file. Protobuf's parser would copy them all."""
        assert self.path is not None
        content = self._contents[_OWN_FILE] = snapshot(self.path)
        if isinstance(content, bytes):
            return content
        try:
            return _slimmed(memoryview(content), 0, len(content), "model")
        except (IndexError, KeyError):  # the parser will say what is wrong
            return content[:]
        finally:
            release_pages(content)

    def data_of(self, tensor: onnx.TensorProto) -> memoryview:
        if self.path is None:
            raise ValueError(
                "it has external data, which can only be found if the model is loaded by its path"
            )
        info = external_data_helper.ExternalDataInfo(tensor)
        location, offset = info.location, info.offset or 0
        if location not in self._files:
            self._files[location] = beside(self.path, location)
        file = self._files[location]
        if file not in self._contents:
            self._contents[file] = snapshot(Path(file))
        content = memoryview(self._contents[file])
        if offset + (info.length or 0) > len(content):
            raise ValueError(
                f"its external data {location!r} is truncated: it ends after {len(content)} bytes"
            )
        return content[offset:][: info.length]


def _slimmed(content: memoryview, start: int, end: int, kind: str) -> bytes:
    parts: list[Any] = []
    for key, first, payload, last in _fields(content, start, end):
        inner = _PATHS[kind].get(key >> 3)
        if inner is None or key & 7 != _BYTES or last - payload < _LARGE_BYTES:
            parts.append(content[first:last])
        elif inner == "data":
            place = {"location": _OWN_FILE, "offset": payload, "length": last - payload}
            entries = [onnx.StringStringEntryProto(key=name, value=str(n)) for name, n in place.items()]
            parts += [onnx.TensorProto(external_data=entries).SerializeToString()]
            # It comes last, since the file may spell out the default.
            external = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL).SerializeToString()
            release_pages(content)
            return b"".join([*parts, content[last:end], external])
        else:
            message = _slimmed(content, payload, last, inner)
            parts += _encoded(key), _encoded(len(message)), message
    return b"".join(parts)


def _fields(content: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's key, and where it starts, where its value does, and where it ends."""
    while at < end:
        key, payload = _decoded(content, at)
        if key & 7 == _BYTES:
            length, payload = _decoded(content, payload)
            last = payload + length
        else:
            last = _decoded(content, payload)[1] if key & 7 == _VARINT else payload + _FIXED[key & 7]
        if last > end:
            raise IndexError
        yield key, at, payload, last
        at = last


def _decoded(content: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (content[at + count] & 127) << 7 * count
        if content[at + count] < 128:
            return number, at + count + 1
    raise IndexError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
