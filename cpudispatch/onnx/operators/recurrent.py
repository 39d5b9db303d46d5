"""LSTM and GRU with their usual activations. Peepholes and clipping run in NumPy."""

from __future__ import annotations

import numpy as np

from ...graph.builder import GraphBuilder, Span
from ...graph.integers import dequantize
from ...graph.recurrence import UNIT_MULTIPLE, Recurrence
from ...graph.tensors import Tensor, literal
from .registry import FLOAT32, Call, Declined, check_shape, operator, same_type

INT32 = np.dtype(np.int32)
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _unusual(call: Call) -> str | None:
    usual = ["sigmoid", "tanh"] if call.node.operator == "GRU" else ["sigmoid", "tanh", "tanh"]
    named = [name.lower() for name in call.attribute("activations", usual)]
    is_plain = call.attribute("clip") is None and not (
        any(call.node.inputs[7:8]) or call.attribute("input_forget")
    )
    return (
        None if is_plain and named in (usual, 2 * usual) else "peepholes, clip, input_forget or activations"
    )


@operator("LSTM", "GRU")
def recurrent(g: GraphBuilder, call: Call) -> list[Tensor]:
    is_lstm, by_batch = call.node.operator == "LSTM", call.attribute("layout")
    backwards = _DIRECTIONS.get(call.attribute("direction", "forward"))
    if _unusual(call) or backwards is None or call.x.ndim != 3 or call[2].size == 0:
        raise Declined
    # The usual activations have no parameters, and `output_sequence` only said whether Y may be left out.
    call.dismiss("activation_alpha", "activation_beta", "output_sequence")

    def by_time(x: Tensor) -> Tensor:
        return g.transpose(x, (1, 0, 2)) if by_batch else x

    x, w, r, bias, lengths = by_time(call.x), call[1], call[2], call.optional(3), call.optional(4)
    states = [state and by_time(state) for state in map(call.optional, (5, 6))]
    same_type(x, w, r, bias, *states)
    (steps, batch, width), sides, gates = x.shape, len(backwards), 4 if is_lstm else 3
    hidden = int(call.attribute("hidden_size", r.shape[-1]))
    check_shape("W", w, sides, gates * hidden, width)
    check_shape("R", r, sides, gates * hidden, hidden)
    check_shape("B", bias, sides, 2 * gates * hidden)
    check_shape("sequence_lens", lengths, batch)
    for state in states:
        check_shape("an initial state", state, sides, batch, hidden)
    zero, units = literal(0, x.dtype), -(-hidden // UNIT_MULTIPLE) * UNIT_MULTIPLE

    def padded(tensor: Tensor, *shape: int, axis: int) -> Tensor:
        padding = [(0, units - hidden if other == axis else 0) for other in range(len(shape))]
        return g.pad(g.reshape(tensor, shape), padding, zero)

    bias = bias or g.table(np.zeros, (sides, 2 * gates * hidden), x.dtype, 2 * sides * gates * hidden)
    own, late = (g.slice(padded(bias, sides, 2, gates, hidden, axis=3), {1: Span(i, 1)}) for i in (0, 1))
    # A GRU adds the last of the state's biases inside its reset gate.
    early = late if is_lstm else g.pad(g.slice(late, {2: Span(0, 2)}), [(0, 0), (0, 0), (0, 1), (0, 0)], zero)
    columns = sides * gates * units
    shares = g.matmul(
        x, g.transpose(g.reshape(padded(w, sides, gates, hidden, width, axis=2), (columns, width)), (1, 0))
    )
    shares = g.apply("add", shares, g.reshape(g.apply("add", own, early), (columns,)))
    initial = [
        padded(state, 1, sides, batch, hidden, axis=3) if state else g.expand(zero, (1, sides, batch, units))
        for state in states
    ]
    found = g.add(
        Recurrence,
        (steps + 2, sides, batch, units),
        x.dtype,
        kind="lstm" if is_lstm else "gru" if call.attribute("linear_before_reset") else "gru reset first",
        backwards=backwards,
        shares=g.reshape(shares, (steps, batch, sides, gates, units)),
        weights=padded(r, sides, gates, hidden, hidden, axis=2),
        bias=g.reshape(g.slice(late, {2: Span(gates - 1, 1)}), (sides, units)),
        initial=g.concat(initial, 0),
        lengths=g.cast(lengths, INT32) if lengths else g.expand(g.sizes(steps, INT32), (batch,)),
    )
    found = g.slice(found, {3: Span(0, hidden)})
    y, last = g.slice(found, {0: Span(0, steps)}), (g.slice(found, {0: Span(steps + i, 1)}) for i in (0, 1))
    finals = [by_time(g.reshape(state, (sides, batch, hidden))) for state in last]
    return [g.transpose(y, (2, 0, 1, 3)) if by_batch else y, *finals[: 1 + is_lstm]]


@operator("com.microsoft.DynamicQuantizeLSTM", types=("float32",), lacks=_unusual)
def quantized_lstm(g: GraphBuilder, call: Call) -> list[Tensor]:
    """Its weights become floats, and its activations are not rounded."""

    def floats(weights: int, scale: int) -> Tensor:
        parts = (
            g.reshape(
                g.cast(call[i], FLOAT32),
                (call[weights].shape[0], 1, -(-call[i].size // call[weights].shape[0])),
            )
            for i in (scale, scale + 1)
        )
        return g.transpose(dequantize(g, call[weights], *parts), (0, 2, 1))

    return recurrent(g, call.like("LSTM", call.x, floats(1, 8), floats(2, 10), *call.optionals(3, 8)))
