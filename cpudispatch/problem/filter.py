"""`FilterNode`: a linear filter whose result has the shape of its input, as in `scipy.ndimage`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..base.arguments import Shape, as_bool, as_shape, check_elements
from ..base.dtypes import as_dtype, sum_dtype
from ..base.precision import HIGHEST
from ..errors import ArgumentError
from . import notation
from .borders import MODES, extended
from .node import Node, OperandSpec

FORMS = DENSE, SEPARABLE, BOX = "dense", "separable", "box"
_SHAPE = r"([0-9]+(?:x[0-9]+)*)"
_DESCRIPTOR = re.compile(rf"filter:{_SHAPE}:{_SHAPE}(?::{_SHAPE}:([a-z/]+):(\w+):(\w+)(:rounds)?(:skips)?)?")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class FilterNode(Node):
    """A correlation along any axes, whose window starts `before` elements ahead of each output.

    A dense filter is one *pass*, with a tap for each place in the window. A separable one or a box is a pass
    along each of at most two axes, with the taps of one after those of the other, or with ones. Each pass
    multiplies its sums by one of `scales`, and finds one of `fills` beyond a "constant" border.

    Sums are in `weight_dtype`. An integer result is truncated, and wraps around. With `rounds` so is the
    first pass's. With `skips`, an input that meets a tap of 0 is left out, even if it is a NaN.

    >>> FilterNode((480, 640, 3), (5, 7, 1), form="separable", dtype="uint8").operands["taps"].shape
    (12,)
    """

    kind = log_kind = "filter"

    input_shape: Shape
    kernel_size: Shape
    before: Shape
    mode: tuple[str, ...]
    form: str
    dtype: np.dtype
    weight_dtype: np.dtype
    output_dtype: np.dtype
    rounds: bool
    skips: bool

    def __init__(
        self,
        input_shape: Sequence[int],
        kernel_size: Sequence[int],
        *,
        before: Sequence[int] | None = None,
        mode: str | Sequence[str] = "reflect",
        form: str = DENSE,
        dtype: Any = "float32",
        weight_dtype: Any = None,
        output_dtype: Any = None,
        rounds: bool = False,
        skips: bool = False,
    ) -> None:
        shape = check_elements(as_shape(input_shape, "input_shape"), "the input")
        taps = check_elements(as_shape(kernel_size, "kernel_size"), "the window")
        before = tuple(n // 2 for n in taps) if before is None else as_shape(before, "before")
        modes = (mode,) * len(shape) if isinstance(mode, str) else tuple(mode)
        if not 0 < len(shape) == len(taps) == len(before) == len(modes):
            raise ArgumentError(f"kernel_size, before and mode need an entry for each axis of {shape}")
        if any(ahead >= n for ahead, n in zip(before, taps, strict=True)):
            raise ArgumentError(f"each output must lie in its window, but before={before} for {taps} taps")
        if not set(modes) <= set(MODES) or form not in FORMS:
            raise ArgumentError(f"mode is one of {MODES} and form one of {FORMS}, got {mode!r} and {form!r}")
        if form != DENSE and not 1 <= sum(n > 1 for n in taps) <= 2:
            raise ArgumentError(f"a {form} filter runs along one or two axes, got kernel_size {taps}")
        dtype = as_dtype(dtype, "dtype")
        result = dtype if output_dtype is None else as_dtype(output_dtype, "output_dtype")
        work = sum_dtype(dtype, as_dtype(weight_dtype or "float32", "weight_dtype"))
        work = sum_dtype(work, result) if result.kind == "f" else work
        if work.kind != "f" or result.kind in "bc":
            raise ArgumentError(f"a filter sums real numbers as floats, got {dtype}, {work} and {result}")
        own: dict[str, Any] = {"input_shape": shape, "kernel_size": taps, "before": before, "mode": modes}
        own |= {"form": form, "dtype": dtype, "weight_dtype": work, "output_dtype": result}
        own |= {"rounds": as_bool(rounds, "rounds"), "skips": as_bool(skips, "skips")}
        count = math.prod(taps) if form == DENSE else sum(n for n in taps if n > 1) * (form == SEPARABLE)
        vars(self).update(own, _identity=tuple(own.values()), output_shape=shape, weight_shape=(count,))
        vars(self).update(activation=None, residual=False, strict=False, constant_weights=False)
        vars(self).update(out_channels=1, precision=HIGHEST)

    @property
    def axes(self) -> list[int]:
        """Those along which it filters."""
        return [axis for axis, n in enumerate(self.kernel_size) if n > 1]

    @property
    def operands(self) -> dict[str, OperandSpec]:
        passes = OperandSpec((1 if self.form == DENSE else len(self.axes),), self.weight_dtype)
        return {
            "x": OperandSpec(self.input_shape, self.dtype),
            "taps": OperandSpec(self.weight_shape, self.weight_dtype),
            "scales": passes,
            "fills": passes,
            "y": OperandSpec(self.output_shape, self.output_dtype, "write"),
        }

    @property
    def depth(self) -> int:
        return self.weight_shape[0] or 8

    def reference(  # type: ignore[override]
        self, x: np.ndarray, taps: np.ndarray, scales: np.ndarray, fills: np.ndarray
    ) -> np.ndarray:
        if not x.size:
            return x.astype(self.output_dtype)
        windows = [taps.reshape(self.kernel_size)] if self.form == DENSE else []
        for axis in self.axes * (self.form != DENSE):
            own, taps = np.split(taps, [n := self.kernel_size[axis]])
            windows.append((np.ones(n) if self.form == BOX else own).reshape(n, *[1] * (x.ndim - axis - 1)))
        with np.errstate(all="ignore"):
            for number, (window, scale, fill) in enumerate(zip(windows, scales, fills, strict=True)):
                x = (self._stored(x) if number and self.rounds else x).astype(np.float64)
                window = window.reshape(*[1] * (x.ndim - window.ndim), *window.shape)
                for axis, (n, ahead) in enumerate(zip(window.shape, self.before, strict=True)):
                    x = extended(x, axis, ahead, n - 1 - ahead, self.mode[axis], fill) if n > 1 else x
                views, x = np.lib.stride_tricks.sliding_window_view(x, self.input_shape), np.zeros(())
                for tap in np.ndindex(window.shape):
                    x = x + views[tap] * np.float64(window[tap]) if window[tap] or not self.skips else x
                x = np.broadcast_to(x * scale, self.input_shape)
            return self._stored(x)

    def _stored(self, x: np.ndarray) -> np.ndarray:
        if self.output_dtype.kind == "u":  # a negative float has no unsigned value, but an integer has
            x = np.where(x < 0, x.astype(np.int64).astype(np.uint64), x.astype(np.uint64))
        return (x.astype(np.int64) if self.output_dtype.kind == "i" else x).astype(self.output_dtype)

    @property
    def descriptor(self) -> str:
        sizes = map(notation.join, (self.input_shape, self.kernel_size, self.before))
        words = ["filter", *sizes, "/".join(self.mode), self.form, self.output_dtype.name]
        return ":".join([*words, *["rounds"] * self.rounds, *["skips"] * self.skips])

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        if not (match := _DESCRIPTOR.fullmatch(text)):
            return None
        own = cls._own(options)
        if match[3]:
            own |= {"before": notation.read_shape(match[3]), "mode": match[4].split("/"), "form": match[5]}
            own |= {"output_dtype": match[6], "rounds": bool(match[7]), "skips": bool(match[8])}
        return cls(notation.read_shape(match[1]), notation.read_shape(match[2]), **own)

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        return (plain := notation.layout(len(self.input_shape))), "a", plain
