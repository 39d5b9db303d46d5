"""An LSTM or a GRU as an operation of a graph. What the input adds to the gates is a product of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .ops import Op
from .tensors import Tensor

# Units are padded with zeros to a multiple of this, which every vector divides.
UNIT_MULTIPLE = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(Op):
    """The result is (steps + 2, directions, batch, units): each step's state, the last state, the last cell.

    Past a row's length the states are zeros, and so is all of a row without any step.
    """

    kind: str  # a key of `kernels.ops.recurrent.GATES`
    backwards: tuple[bool, ...]  # for each direction
    shares: Tensor  # (steps, batch, directions, gates, units)
    weights: Tensor  # (directions, gates, units, units without padding)
    bias: Tensor  # (directions, units)
    initial: Tensor  # (2, directions, batch, units): the state and the cell
    lengths: Tensor  # (batch,), int32

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.shares, self.weights, self.bias, self.initial, self.lengths)
