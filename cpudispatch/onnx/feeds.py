"""Checks what a caller feeds to a model against the inputs that the model declares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.arguments import as_shape
from ..base.arrays import as_array, refuse_masked
from ..base.capacity import contiguous
from ..errors import ArgumentError, ArgumentTypeError
from ..planning.signature import Label
from .interface import ValueInfo, ValueType
from .rope import Rope

# What `explain` and `problems` assume for a symbolic size when they are given no shape.
IMAGE_SIDE = 224
SEQUENCE_LENGTH = 128


class TypedMap(dict[Any, Any]):
    """A map that was fed, with the declared type of its values, which Python's numbers do not tell."""

    dtype: np.dtype


class Input:
    """One declared input. One that has an initializer need not be fed."""

    def __init__(
        self, info: ValueInfo, declared: ValueType, *, has_rank: bool = False, has_default: bool = False
    ) -> None:
        self.name, self.info, self.dtype = info.name, info, declared.dtype
        self.has_rank, self.has_default = has_rank, has_default
        self.is_optional = declared.kind == "optional"
        self._type = declared.parts[0] if self.is_optional else declared

    @property
    def is_fixed(self) -> bool:
        is_numeric = self.dtype is not None and self.dtype.kind != "O"
        return is_numeric and self.has_rank and all(isinstance(size, int) for size in self.info.shape)

    @property
    def axes(self) -> list[Label] | None:
        return list(self.info.shape) if self.has_rank else None

    def checked(self, value: Any) -> Any:
        """The value as a dense array of the declared type. A sequence is a `Rope`, and a map a dict."""
        if self.dtype is None:
            return self._collection(value)
        if type(value) is not np.ndarray or value.dtype != self.dtype or self.dtype.kind == "O":
            value = self._converted(value)
        if self.info.shape or value.size != 1:  # as in ONNX Runtime, a scalar may come with axes
            self.check_shape(value.shape)
        return value if value.flags.c_contiguous else contiguous(value, value.dtype, f"input {self.name!r}")

    def check_shape(self, shape: Sequence[int]) -> None:
        declared = self.info.shape
        if self.has_rank and (
            len(shape) != len(declared)
            or any(
                isinstance(size, int) and size != given for size, given in zip(declared, shape, strict=True)
            )
        ):
            raise ArgumentError(f"input {self.name!r} must have shape {declared}, got {list(shape)}")

    def stand_in(self, shape: Sequence[int] | None) -> np.ndarray | None:
        """An array that has the shape and takes no memory. Without a shape, a usual one is assumed."""
        if self.dtype is None:
            return None
        if shape is None and not self.has_rank:
            raise ArgumentError(f"input {self.name!r} declares no shape, so it needs one in shapes")
        if shape is None:
            usual = IMAGE_SIDE if len(self.info.shape) == 4 else SEQUENCE_LENGTH
            sizes = enumerate(self.info.shape)
            shape = [size if isinstance(size, int) else usual if axis else 1 for axis, size in sizes]
        shape = as_shape(shape, f"the shape of input {self.name!r}")
        self.check_shape(shape)
        return np.broadcast_to(np.zeros((), self.dtype), shape)

    def _collection(self, value: Any) -> Any:
        kind = self._type.kind
        if kind is None or (value is None and self.is_optional):
            return value
        if kind == "tensor":
            return self._part(self._type, value)
        if kind == "sequence" and isinstance(value, list | tuple):
            return Rope.of(self._part(self._type.parts[0], item) for item in value)
        if kind == "map" and isinstance(value, list) and len(value) == 1:
            (value,) = value  # as ONNX Runtime takes it
        if kind != "map" or not isinstance(value, Mapping):
            raise ArgumentTypeError(
                f"input {self.name!r} must be of type {self.info.type}, got {type(value).__name__}"
            )
        keys = self._part(self._type.parts[0], list(value))
        values = self._part(self._type.parts[1], list(value.values()))
        typed = TypedMap(zip(keys.tolist(), values, strict=True))
        typed.dtype = values.dtype
        return typed

    def _part(self, declared: ValueType, value: Any) -> Any:
        """A part of a collection. Its declared shape binds nobody."""
        if declared.kind == "tensor" and declared.dtype is None:
            return value
        return Input(ValueInfo(self.name, declared.text, []), declared).checked(value)

    def _converted(self, value: Any) -> np.ndarray:
        assert self.dtype is not None
        is_text = self.dtype.kind == "O"
        try:
            array = np.asarray(value) if is_text else as_array(value, f"input {self.name!r}")
        except (ValueError, RuntimeError) as error:
            raise ArgumentError(f"input {self.name!r} is no array: {error}") from None
        if is_text:
            refuse_masked(value, f"input {self.name!r}")
            fits = array.dtype.kind in "OUST" or not array.size
            array = np.asarray(_TEXTS(array), object) if fits else array
        elif isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            # Python's numbers have no width, so they take the model's if they fit it.
            fits = array.dtype.kind in "biuf" and (
                self.dtype.kind not in "biu" or _is_exact(array, self.dtype)
            )
        else:
            fits = array.dtype.newbyteorder("=") == self.dtype
        if not fits:
            raise ArgumentTypeError(f"input {self.name!r} must be of type {self.dtype}, got {array.dtype}")
        return array.astype(self.dtype, copy=False)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


_TEXTS = np.frompyfunc(_text, 1, 1)


def _is_exact(array: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((array.astype(dtype) == array).all())


class Inputs:
    """All inputs of a model."""

    def __init__(self, declared: Iterable[Input]) -> None:
        self.all = {item.name: item for item in declared}
        self.required = [item for item in self.all.values() if not item.has_default]

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The values to run on, in the model's order. As in ONNX Runtime, None is as good as no entry."""
        self._check_names(feed, "input_feed")
        values = {}
        for name, declared in self.all.items():
            if name in feed and not (declared.has_default and feed[name] is None):
                values[name] = declared.checked(feed[name])
            elif declared.is_optional and not declared.has_default:
                values[name] = None
            elif not declared.has_default:
                raise ArgumentError(f"input {name!r} is missing; the model needs {self._names()}")
        return values

    def stand_ins(
        self, shapes: Mapping[str, Sequence[int]] | None, *, made_up: Collection[str] = ()
    ) -> dict[str, Any]:
        """They hold zeros, but for those named in `made_up`, which hold ones."""
        shapes = {} if shapes is None else shapes
        self._check_names(shapes, "shapes")
        # A symbolic size that was given for one input holds for the others.
        sizes = {
            symbol: size
            for name, shape in shapes.items()
            if name in self.all
            for symbol, size in zip(self.all[name].info.shape, as_shape(shape, "shapes"), strict=False)
            if isinstance(symbol, str)
        }
        values = {}
        for declared in self.required:
            value = declared.stand_in(shapes.get(declared.name))
            if value is not None and declared.name not in shapes:
                pairs = zip(declared.info.shape, value.shape, strict=True)
                value = declared.stand_in([sizes.get(str(symbol), size) for symbol, size in pairs])
            if value is not None and declared.name in made_up:
                value = np.broadcast_to(np.ones((), value.dtype), value.shape)
            values[declared.name] = value
        return values

    def ranges(
        self, shapes: Mapping[str, Sequence[int | range]] | None
    ) -> tuple[list[range], dict[str, list[int | None]], Callable[[Sequence[int]], dict[str, list[int]]]]:
        """The ranges in `shapes`, which of them each axis follows, and the shapes at one size of each."""
        shapes = {} if shapes is None else shapes
        self._check_names(shapes, "shapes")
        found: dict[Any, Any] = {}  # by symbol, or else by input and axis
        keys: dict[str, list[Any]] = {}
        for name, item in self.all.items():
            given, declared = shapes.get(name, ()), item.info.shape
            if isinstance(given, range) or not isinstance(given, Sequence | np.ndarray):
                raise ArgumentTypeError(
                    f"the shape of input {name!r} must be a tuple of sizes, got {given!r}"
                )
            labels = [*declared, *[None] * (len(given) - len(declared))]
            keys[name] = [label if isinstance(label, str) else (name, i) for i, label in enumerate(labels)]
            for key, sizes in zip(keys[name], given, strict=False):
                if isinstance(sizes, range) and not sizes:
                    raise ArgumentError(f"the shape of input {name!r} has the empty {sizes}")
                if (other := found.setdefault(key, sizes)) != sizes and range in (type(other), type(sizes)):
                    raise ArgumentError(f"the size {key!r} is given as both {other} and {sizes}")
        box = {key: x if x.step > 0 else x[::-1] for key, x in found.items() if isinstance(x, range)}
        numbers = {key: number for number, key in enumerate(box)}
        axes = {name: list(map(numbers.get, own)) for name, own in keys.items()}

        def shapes_at(point: Sequence[int]) -> dict[str, list[Any]]:
            return {
                name: [size if at is None else point[at] for size, at in zip(given, axes[name], strict=False)]
                for name, given in shapes.items()
                if name in axes
            }

        for end in (0, -1):
            self.stand_ins(shapes_at([sizes[end] for sizes in box.values()]))
        return list(box.values()), axes, shapes_at

    def made_up(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """Inputs of the assumed shapes: random floats, and ones for the rest, such as tokens and masks."""
        random = np.random.default_rng(0)
        feed = {}
        for name, like in self.stand_ins(shapes).items():
            if like is None or like.dtype.kind == "O":
                raise ArgumentError(f"input {name!r} is no array of numbers, so it cannot be made up")
            numbers = random.random(like.shape) if like.dtype.kind == "f" else np.ones(like.shape)
            feed[name] = np.asarray(numbers, like.dtype)
        return feed

    def _check_names(self, given: Any, argument: str) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentTypeError(f"{argument} must be a dict by input name, got {type(given).__name__}")
        for name in given:
            if name not in self.all and given[name] is not None:
                raise ArgumentError(f"the model has no input {name!r}; it needs {self._names()}")

    def _names(self) -> str:
        return ", ".join(repr(item.name) for item in self.required) or "none"
