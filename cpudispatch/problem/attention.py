"""`AttentionNode`: scaled dot-product attention."""

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from ..base.arguments import MAX_ELEMENTS, Shape, as_bool, as_int, as_shape
from ..base.dtypes import as_dtype, is_half, sum_dtype
from ..base.symbols import Range, bucket
from ..errors import ArgumentError, ArgumentTypeError
from . import notation
from .node import Node, OperandSpec

_BOOL, _INT8, _INT64, _FLOAT32 = map(np.dtype, (np.bool_, np.int8, np.int64, np.float32))
_MARK = "attention:"
_SHAPE = re.compile(r"[0-9]+(?:x[0-9]+)*")
# The arguments that a descriptor names where they are not as by default, and how to read each.
_SWITCHES = ("causal", "zero_hidden_rows", "sinks")
_SETTINGS: dict[str, Any] = {
    "mask_shape": lambda text: notation.read_shape(text) if text else (),
    "mask_dtype": str,
    "causal_offset": int,
    "window": int,
    "key_lengths": str,
    "scale": float,
    "softcap": float,
    "hidden_score": float,
} | dict.fromkeys(_SWITCHES, int)
_FEW_TOKENS = 16
_REFERENCE_SCORES = 1 << 21  # that the reference holds at a time


@dataclass(frozen=True, init=False, eq=False, repr=False)
class AttentionNode(Node):
    """`softmax(scale * q @ k.T + mask) @ v`, with the shapes `(..., heads, tokens, size)`.

    The axes before the heads broadcast. The heads of `k` and of `v` divide those of `q`, and each serves a
    run of neighbouring query heads. A mask of `mask_shape` broadcasts to `(..., heads, queries, keys)`. It is
    added to the scores, or if it is boolean, a score becomes `hidden_score` where it is False. With `causal`,
    query `i` sees the keys up to `i + causal_offset`. `scale` is `1 / sqrt(size)` unless it is given.
    `softcap` turns a scaled score `s` into `softcap * tanh(s / softcap)`, before the mask. A query that sees
    no key gives zeros, or without `zero_hidden_rows` NaN, as a plain softmax does.

    With a `window`, a causal query sees only the last so many of its keys. Some options bring operands, which
    come after `v` in this order. Keys and values of int8 have `k_scales` and `v_scales`, one for each token
    of a head. With `key_lengths`, `lengths` says how many keys each element of the batch has: the others are
    never read, and if they are "shifted" and not just "padded", `causal_offset` is less by their number.
    With `sinks`, each head has one further score, whose value is zero.

    >>> AttentionNode((1, 9, 40, 64), (1, 3, 100, 64), (1, 3, 100, 32), causal=True).output_shape
    (1, 9, 40, 32)
    """

    kind = log_kind = "attention"
    _ALIASES = {"weight_dtype": "kv_dtype"}
    LAST_PARAMETERS = {"mask": "a mask_shape", "out": ""}

    q_shape: Shape
    k_shape: Shape
    v_shape: Shape
    mask_shape: Shape | None
    mask_dtype: np.dtype
    causal: bool
    causal_offset: int
    window: int | None
    key_lengths: str | None
    sinks: bool
    scale: float
    softcap: float | None
    hidden_score: float
    zero_hidden_rows: bool
    dtype: np.dtype
    kv_dtype: np.dtype
    precision: str

    def __init__(
        self,
        q_shape: Shape,
        k_shape: Shape,
        v_shape: Shape,
        *,
        mask_shape: Shape | None = None,
        mask_dtype: Any = "bool",
        causal: bool = False,
        causal_offset: int = 0,
        window: int | None = None,
        key_lengths: str | None = None,
        sinks: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        hidden_score: float = -math.inf,
        zero_hidden_rows: bool = True,
        dtype: Any = "float32",
        kv_dtype: Any = None,
        precision: str | None = None,
    ) -> None:
        q, k, v = as_shape(q_shape, "q_shape"), as_shape(k_shape, "k_shape"), as_shape(v_shape, "v_shape")
        rows = _rows_of(q, k, v)
        mask = None if mask_shape is None else _checked_mask(mask_shape, (*rows, k[-2]))
        mask_dtype = as_dtype(mask_dtype, "the type of the mask") if mask is not None else _BOOL
        if mask_dtype != _BOOL and not _is_float(mask_dtype):
            raise ArgumentTypeError(f"the mask must be boolean or floating-point, got {mask_dtype}")
        causal = as_bool(causal, "causal")
        offset = as_int(causal_offset, "causal_offset", -MAX_ELEMENTS, MAX_ELEMENTS)
        if not causal and offset:
            raise ArgumentError(f"causal_offset={offset} needs causal=True")
        if window is not None and not causal:
            raise ArgumentError(f"window={window} needs causal=True")
        if not (
            key_lengths is None or (isinstance(key_lengths, str) and key_lengths in ("padded", "shifted"))
        ):
            raise ArgumentError(f"key_lengths must be None, 'padded' or 'shifted', got {key_lengths!r}")
        if softcap is not None and not _as_float(softcap, "softcap") > 0:
            raise ArgumentError(f"softcap must be positive, got {softcap}")
        if hidden_score != -math.inf and (mask is None or mask_dtype != _BOOL):
            raise ArgumentError("hidden_score needs a boolean mask")
        own = {
            "q_shape": q,
            "k_shape": k,
            "v_shape": v,
            "mask_shape": mask,
            "mask_dtype": mask_dtype,
            "causal": causal,
            "causal_offset": offset,
            "window": None if window is None else as_int(window, "window", 1, MAX_ELEMENTS),
            "key_lengths": key_lengths,
            "sinks": as_bool(sinks, "sinks"),
            "scale": _usual_scale(q[-1]) if scale is None else _as_float(scale, "scale"),
            "softcap": None if softcap is None else float(softcap),
            "hidden_score": -math.inf
            if hidden_score == -math.inf
            else _as_float(hidden_score, "hidden_score"),
            "zero_hidden_rows": as_bool(zero_hidden_rows, "zero_hidden_rows"),
        }
        vars(self).update(own, input_shape=q, weight_shape=k, out_channels=v[-1])
        for name, given in (("q", dtype), ("k and v", dtype if kv_dtype is None else kv_dtype)):
            found = as_dtype(given, f"the type of {name}")
            if not (_is_float(found) or (found == _INT8 and name != "q")):
                raise ArgumentTypeError(f"{name} must have a real floating-point type, got {found}")
        self._finish(
            tuple(own.values()),
            (*rows, v[-1]),
            dtype=dtype,
            weight_dtype=kv_dtype,
            activation=None,
            constant_weights=False,
            precision=precision,
        )
        vars(self)["kv_dtype"] = self.weight_dtype

    @property
    def queries(self) -> int:
        return self.q_shape[-2]

    @property
    def keys(self) -> int:
        return self.k_shape[-2]

    @property
    def heads(self) -> int:
        return heads_of(self.q_shape)

    @property
    def batch(self) -> Shape:
        """The output's axes before the heads."""
        return self.output_shape[:-3]

    @property
    def group(self) -> int:
        """How many neighbouring query heads have the same keys and values."""
        shares = (self.heads // max(heads_of(shape), 1) for shape in (self.k_shape, self.v_shape))
        return math.gcd(*shares) or 1

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch)

    def with_batch_size(self, size: int) -> Self:
        shapes = {name: getattr(self, name) for name in ("q_shape", "k_shape", "v_shape")}
        changed = {name: (size, heads_of(shape), *shape[-2:]) for name, shape in shapes.items()}
        return self.with_options(**changed, mask_shape=self.mask_shape and self.mask_shape[-3:])

    def with_tokens(self, queries: int, keys: int) -> Self:
        """A copy for other numbers of tokens. An axis of the mask that has one element keeps it."""
        shapes = {"q_shape": queries, "k_shape": keys, "v_shape": keys}
        changed = {name: (*vars(self)[name][:-2], n, vars(self)[name][-1]) for name, n in shapes.items()}
        if mask := self.mask_shape:
            ends = zip(mask[-2:], (queries, keys)[-len(mask) :], strict=True)
            changed["mask_shape"] = (*mask[:-2], *(1 if own == 1 else n for own, n in ends))
        return self.with_options(**changed)

    @property
    def typical(self) -> Self:
        """Numbers of tokens seldom come twice, so one node stands for all within a factor of two."""
        return self.with_tokens(token_range(self.queries).example, token_range(self.keys).example)

    @property
    def operands(self) -> dict[str, OperandSpec]:
        operands = {
            "q": OperandSpec(self.q_shape, self.dtype),
            "k": OperandSpec(self.k_shape, self.kv_dtype),
            "v": OperandSpec(self.v_shape, self.kv_dtype),
        }
        if self.kv_dtype == _INT8:
            operands["k_scales"] = OperandSpec((*self.k_shape[:-1], 1), _FLOAT32)
            operands["v_scales"] = OperandSpec((*self.v_shape[:-1], 1), _FLOAT32)
        if self.key_lengths:
            operands["lengths"] = OperandSpec(self.batch, _INT64)
        if self.sinks:
            operands["sinks"] = OperandSpec((self.heads,), sum_dtype(self.dtype, self.kv_dtype))
        if self.mask_shape is not None:
            operands["mask"] = OperandSpec(self.mask_shape, self.mask_dtype)
        return operands | {"y": OperandSpec(self.output_shape, self.output_dtype, "write")}

    @property
    def depth(self) -> int:
        return max(self.q_shape[-1], self.keys)

    @property
    def visible_scores(self) -> int:
        """How many scores of one head are not hidden by `causal` or the window."""
        if not self.causal:
            return self.queries * self.keys

        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        def up_to(first: int) -> int:
            last = first + self.queries
            return triangle(last) - triangle(first) - triangle(last - self.keys) + triangle(first - self.keys)

        return up_to(self.causal_offset) - (up_to(self.causal_offset - self.window) if self.window else 0)

    @property
    def flops(self) -> int:
        return 2 * self.batch_size * self.heads * self.visible_scores * (self.q_shape[-1] + self.v_shape[-1])

    def reference(  # type: ignore[override]
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        *others: np.ndarray | None,
        **named: np.ndarray | None,
    ) -> np.ndarray:
        """The result in plain NumPy, a few queries at a time. `others` are the further operands."""
        given: Any = dict(zip(list(self.inputs)[3:], others, strict=False)) | named
        work, heads, mask = sum_dtype(self.dtype, self.kv_dtype), self.heads, given.get("mask")
        result = np.empty((*self.batch, heads, *self.output_shape[-2:]), self.output_dtype)
        if self.kv_dtype == _INT8:
            k, v = (a.astype(work) * given[f"{name}_scales"] for name, a in (("k", k), ("v", v)))
        q, k, v = (
            np.broadcast_to(array, (*self.batch, heads_of(array.shape), *array.shape[-2:]))
            for array in (q, k, v)
        )
        masks = None if mask is None else np.broadcast_to(mask, (*result.shape[:-1], self.keys))
        step = max(1, _REFERENCE_SCORES // max(self.keys, 1))
        with np.errstate(all="ignore"):
            for *outer, head in np.ndindex(result.shape[:-2]) if result.size else ():
                keys = (
                    min(max(int(given["lengths"][*outer]), 0), self.keys) if self.key_lengths else self.keys
                )
                offset = self.causal_offset - (self.keys - keys) * (self.key_lengths == "shifted")
                sink = given["sinks"][head] if self.sinks else work.type(-np.inf)
                own_k, own_v = (a[*outer, head * a.shape[-3] // heads, :keys].astype(work) for a in (k, v))
                for first in range(0, self.queries, step):
                    rows = (*outer, head, slice(first, first + step))
                    scores = q[rows].astype(work) * work.type(self.scale) @ own_k.T
                    scores = self._adjusted(
                        scores, None if masks is None else masks[rows][:, :keys], first + offset
                    )
                    top = scores.max(axis=1, keepdims=True, initial=sink)
                    powers = np.exp(scores - top)
                    result[rows] = np.where(
                        top == -np.inf,
                        0 if self.zero_hidden_rows else np.nan,
                        powers @ own_v / (powers.sum(axis=1, keepdims=True) + np.exp(sink - top)),
                    )
        return result.reshape(self.output_shape)

    def _adjusted(self, scores: np.ndarray, mask: np.ndarray | None, position: int) -> np.ndarray:
        """Scores as the softmax gets them. `position` is that of their first query among the keys."""
        if self.softcap is not None:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if mask is not None and mask.dtype == _BOOL:
            scores = np.where(mask, scores, self.hidden_score)
        elif mask is not None:
            scores = scores + mask.astype(scores.dtype)
        if self.causal:
            distances = np.arange(position, position + len(scores))[:, None] - np.arange(scores.shape[1])
            scores = np.where((distances >= 0) & (distances < (self.window or math.inf)), scores, -np.inf)
        return scores

    @property
    def descriptor(self) -> str:
        """Such as `attention:1x9x40x64:1x3x40x64:1x3x40x64:causal`. oneDNN has no form for this."""
        words = [notation.join(shape) for shape in (self.q_shape, self.k_shape, self.v_shape)]
        plain = AttentionNode(self.q_shape, self.k_shape, self.v_shape).arguments
        for name, value in self.arguments.items():
            if name in _SETTINGS and value != plain[name]:
                text = (
                    notation.join(value)
                    if name == "mask_shape"
                    else int(value)
                    if name in _SWITCHES
                    else value
                )
                words.append(name if value is True else f"{name}={text}")
        return _MARK + ":".join(words)

    @classmethod
    def parse(cls, text: str, options: dict[str, Any]) -> Self | None:
        if not text.startswith(_MARK):
            return None
        words = text.removeprefix(_MARK).split(":")
        if len(words) < 3 or not all(map(_SHAPE.fullmatch, words[:3])):
            raise ArgumentError("expected three shapes, as in attention:8x128x64:8x128x64:8x128x64:causal")
        options = cls._own(options)
        for word in words[3:]:
            name, _, value = (f"{word}=1" if word in _SWITCHES else word).partition("=")
            if name not in _SETTINGS:
                raise ArgumentError(f"{name!r} is none of {', '.join(_SETTINGS)}")
            try:
                options[name] = _SETTINGS[name](value)
            except ValueError:
                raise ArgumentError(f"{name} cannot be {value!r}") from None
        return cls(*map(notation.read_shape, words[:3]), **options)

    @property
    def log_layouts(self) -> tuple[str, str, str]:
        q, k, y = (notation.layout(len(shape)) for shape in (self.q_shape, self.k_shape, self.output_shape))
        return q, k, y


def token_range(count: int) -> Range:
    """The numbers of tokens that share a plan with this one. Among a few, each makes a difference."""
    return bucket(count) if count > _FEW_TOKENS else Range(count, count, count, count)


def heads_of(shape: Shape) -> int:
    """A plain matrix is one head."""
    return shape[-3] if len(shape) > 2 else 1


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_half(dtype)


def _usual_scale(size: int) -> float:
    return 1 / math.sqrt(size or 1)


def _as_float(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ArgumentError(f"{name} must be finite, got {value}")
    return float(value)


def _rows_of(q: Shape, k: Shape, v: Shape) -> Shape:
    """The output's shape without its last axis."""

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError(f"{reason}, got q {q}, k {k} and v {v}")

    if min(len(q), len(k), len(v)) < 2:
        raise refusal("each operand must be (..., heads, tokens, size) or (tokens, size)")
    if q[-1] != k[-1]:
        raise refusal("q and k must have the same last axis")
    if k[-2] != v[-2]:
        raise refusal("k and v must have the same number of tokens")
    heads = heads_of(q)
    if any(heads % own if own else heads for own in (heads_of(k), heads_of(v))):
        raise refusal("the heads of k and of v must divide those of q")
    rank = max(len(q), len(k), len(v))
    batch = []
    for first, *others in zip(*((*[1] * (rank - len(s)), *s)[:-3] for s in (q, k, v)), strict=True):
        for other in others:
            if other != first and other != 1:
                if first != 1:
                    raise refusal("the axes before the heads must broadcast together")
                first = other
        batch.append(first)
    return (*batch, heads, q[-2])[-(rank - 1) :]


def _checked_mask(value: Any, scores: Shape) -> Shape:
    mask = as_shape(value, "mask_shape")
    pairs = zip(reversed(mask), reversed(scores), strict=False)
    if len(mask) > len(scores) or any(own != wanted and own != 1 for own, wanted in pairs):
        raise ArgumentError(f"the mask must broadcast to the scores' shape {scores}, got {mask}")
    return mask
