"""RNN, GRU and LSTM. They differ only in the cell, which takes the states one step on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...base.stopping import stop_if_asked
from ..operators.registry import Call, check_shape
from .registry import replaces

Activation = Callable[[np.ndarray], np.ndarray]

_ROWS_AT_ONCE = 256  # enough for BLAS to reach its speed

# Each function, with the defaults of the parameters that it takes: alpha, and then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: np.where(x >= 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda alpha, x: np.where(x >= 0, x, alpha * np.expm1(x)), (1.0,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step takes the input's share of the gates, as (gates, batch, hidden)."""

    call: Call
    weights: np.ndarray  # of the state, as (gates, hidden, hidden)
    bias: np.ndarray  # of the state, as (gates, 1, hidden)
    peepholes: np.ndarray | None
    activations: Sequence[Activation]

    def rnn(self, gates: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self._gate(0, gates + self._share(h))[0],)

    def gru(self, gates: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, ...]:
        update, reset = self._gate(0, gates[:2] + self._share(h, slice(2)))
        if self.call.attribute("linear_before_reset"):
            share = reset * self._share(h, 2)
        else:
            share = self._share(reset * h, 2)
        return ((1 - update) * self._gate(1, gates[2] + share) + update * h,)

    def lstm(self, gates: np.ndarray, h: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, ...]:
        enter, leave, keep, new = gates + self._share(h)
        if self.peepholes is not None:
            enter, keep = enter + self.peepholes[0] * c, keep + self.peepholes[2] * c
        enter = self._gate(0, enter)
        keep = 1 - enter if self.call.attribute("input_forget") else self._gate(0, keep)
        c = keep * c + enter * self._gate(1, new)
        if self.peepholes is not None:
            leave = leave + self.peepholes[1] * c
        return self._gate(0, leave) * self.activations[2](c), c

    def _share(self, h: np.ndarray, gates: slice | int = slice(None)) -> np.ndarray:
        return h @ self.weights[gates] + self.bias[gates]

    def _gate(self, activation: int, x: np.ndarray) -> np.ndarray:
        limit = self.call.attribute("clip")
        return self.activations[activation](x if limit is None else np.clip(x, -limit, limit))


# The step, the numbers of gates and of states, and the default activations.
_KINDS: dict[str, tuple[Callable[..., tuple[np.ndarray, ...]], int, int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


@replaces(*_KINDS)
def recurrent(
    call: Call,
    x: np.ndarray,
    w: np.ndarray,
    r: np.ndarray,
    bias: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    initial_h: np.ndarray | None = None,
    initial_c: np.ndarray | None = None,
    peepholes: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    step, gates, state_count, defaults = _KINDS[call.node.operator]
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = _activations(call, defaults, len(backwards))
    batch_axis = 0 if call.attribute("layout") else 1  # of the input and the states
    if x.ndim != 3:
        raise ValueError(f"X must have 3 axes, got shape {x.shape}")
    x = np.moveaxis(x, batch_axis, 1)
    (steps, batch, width), sides, hidden = x.shape, len(backwards), call.attribute("hidden_size", r.shape[-1])
    check_shape("W", w, sides, gates * hidden, width)
    check_shape("R", r, sides, gates * hidden, hidden)
    check_shape("B", bias, sides, 2 * gates * hidden)
    check_shape("P", peepholes, sides, 3 * hidden)
    check_shape("sequence_lens", lengths, batch)
    lengths = np.full(batch, steps) if lengths is None else lengths
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must be from 0 to {steps}, got {lengths}")

    states = np.zeros((state_count, sides, batch, hidden), x.dtype)
    for state, given in zip(np.moveaxis(states, 2, 1 + batch_axis), (initial_h, initial_c), strict=False):
        check_shape("an initial state", given, *state.shape)
        state[...] = 0 if given is None else given
    bias = np.zeros((sides, 2 * gates * hidden), x.dtype) if bias is None else bias
    y = np.empty((steps, sides, batch, hidden), x.dtype)
    is_padding = np.arange(steps)[:, None] >= lengths
    for side, is_backwards in enumerate(backwards):
        input_bias, state_bias = bias[side].reshape(2, gates, 1, hidden)
        weights = r[side].reshape(gates, hidden, hidden).swapaxes(1, 2)
        own_peepholes = None if peepholes is None else peepholes[side].reshape(3, hidden)
        cell = _Cell(call, weights, state_bias, own_peepholes, activations[side])
        for time, share in _input_shares(x, w[side], is_backwards):
            stop_if_asked()
            share = share.reshape(batch, gates, hidden).swapaxes(0, 1) + input_bias
            after = step(cell, share, *states[:, side])
            np.copyto(states[:, side], after, where=~is_padding[time, :, None])
            y[time, side] = after[0]
    y.swapaxes(1, 2)[is_padding] = 0
    states[:, :, lengths == 0] = 0  # as in ONNX Runtime, whatever the initial state
    return (y if batch_axis else np.moveaxis(y, 2, 0), *np.moveaxis(states, 2, 1 + batch_axis))


def _input_shares(x: np.ndarray, w: np.ndarray, is_backwards: bool) -> Iterator[tuple[int, np.ndarray]]:
    """Each time with `x[time] @ w.T`. A product for all times at once could not be interrupted."""
    steps, batch, width = x.shape
    count, way = max(_ROWS_AT_ONCE // max(batch, 1), 1), -1 if is_backwards else 1
    for start in range(0, steps, count)[::way]:
        part = x[start : start + count]
        shares = (part.reshape(len(part) * batch, width) @ w.T).reshape(len(part), batch, len(w))
        yield from list(enumerate(shares, start))[::way]


def _activations(call: Call, defaults: list[str], sides: int) -> list[list[Activation]]:
    """Those of each direction. Each takes the next alpha and beta, if it has a use for them."""
    names, count = call.attribute("activations") or defaults * sides, len(defaults)
    if len(names) < count * sides:
        raise ValueError(f"activations must be {count * sides} names, got {len(names)}")
    given = [iter(call.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, parameters = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, *map(next, given, parameters)))
    return [functions[side * count : (side + 1) * count] for side in range(sides)]
