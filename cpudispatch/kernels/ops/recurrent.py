"""One step in time of an LSTM or a GRU, for a few rows of a batch.

The weights of the state lie as (vectors of units, depth, gates, lanes), so all gates of some units end up in
registers together. Every row of units is padded to whole vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...compile.compiler import Generator
from ...compile.functions import sigmoid, tanh
from ...compile.value import Value
from ...compile.vector import Builder

GATES = {"lstm": 4, "gru": 3, "gru reset first": 3}


class RowAddresses(NamedTuple):
    """The addresses that the table has for each row."""

    shares: Value  # of the input in each gate, with the biases
    old: Value
    new: Value
    cell: Value  # an LSTM's; room for the reset state otherwise


@Generator
def recurrent_step(k: Builder, kind: str, rows: int) -> None:
    """`bias` is that of a GRU's state in its last gate. `units` counts the bytes of a padded row."""
    table, weights, bias, depth, units = k.arguments(3, 2)
    words = len(RowAddresses._fields)
    batch = [
        RowAddresses(*(k.load_pointer(table + 8 * (row * words + i)) for i in range(words)))
        for row in range(rows)
    ]
    gates = GATES[kind]

    def products(at: Value, states: Sequence[Value], wanted: range) -> list[list[Value]]:
        panel, sums = weights + at * depth * gates, [[k.splat(0) for _ in wanted] for _ in batch]
        with k.loop(depth, carry=sums) as i:
            loaded = [k.load(panel + (i * gates + gate) * k.vector_bytes) for gate in wanted]
            for totals, state in zip(sums, states, strict=True):
                h = k.broadcast(state + i * k.itemsize)
                totals[:] = [k.fma(h, w, total) for w, total in zip(loaded, totals, strict=True)]
        return sums

    def share(row: RowAddresses, gate: int, at: Value) -> Value:
        return k.load(row.shares + (units * gate + at))

    def blend(row: RowAddresses, at: Value, update: Value, product: Value) -> None:
        candidate = tanh(k, share(row, 2, at) + product)
        k.store(k.fma(update, k.load(row.old + at) - candidate, candidate), row.new + at)

    with k.loop(units, step=k.vector_bytes) as at:
        first = products(at, [row.old for row in batch], range(2 if kind == "gru reset first" else gates))
        for row, sums in zip(batch, first, strict=True):
            opened = [sigmoid(k, share(row, gate, at) + sums[gate]) for gate in range(gates - 1)]
            if kind == "lstm":
                enter, leave, keep = opened
                cell = k.fma(keep, k.load(row.cell + at), enter * tanh(k, share(row, 3, at) + sums[3]))
                k.store(cell, row.cell + at)
                k.store(leave * tanh(k, cell), row.new + at)
            elif kind == "gru":
                blend(row, at, opened[0], opened[1] * (sums[2] + k.load(bias + at)))
            else:
                k.store(opened[0], row.new + at)
                k.store(opened[1] * k.load(row.old + at), row.cell + at)
    if kind == "gru reset first":
        with k.loop(units, step=k.vector_bytes) as at:
            for row, (total,) in zip(
                batch, products(at, [row.cell for row in batch], range(2, 3)), strict=True
            ):
                blend(row, at, k.load(row.new + at), total + k.load(bias + at))
