"""A mixture of experts: tokens are sorted by expert, so that each expert's weights are read once at most."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..problem.block_format import BlockFormat
from .builder import INT64, GraphBuilder, Span, require_early
from .choosing import Best
from .ops import Op
from .tensors import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertProduct(Op):
    """Each row of `x` times the transposed matrix of its expert."""

    x: Tensor  # (rows, features)
    choices: Tensor  # each row's expert, in rising order
    weights: Tensor  # (experts * outputs, features), or with `blocks` the bytes of that
    experts: int
    per_token: int  # how many rows a token has, each for another expert
    blocks: BlockFormat | None = None

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.x, self.choices, self.weights)


class Routing:
    """Takes tokens to their experts and back. `choices` is `(tokens, experts of a token)`."""

    def __init__(self, g: GraphBuilder, choices: Tensor, experts: int) -> None:
        require_early(choices.shape)
        self._g, self._experts, self._shape = g, experts, choices.shape
        flat = g.reshape(choices, (choices.size,))
        self._order = self._rising(flat)
        self._choices = g.gather(flat, self._order, 0)

    def _rising(self, numbers: Tensor) -> Tensor:
        return self._g.add(Best, numbers.shape, INT64, x=self._g.apply("sub", 0, numbers))

    def rows(self, tokens: Tensor) -> Tensor:
        """A copy of each token for each of its experts."""
        return self._g.gather(tokens, self._g.apply("div", self._order, self._shape[1]), 0)

    def linear(self, rows: Tensor, weights: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
        """An expert's `weights` may have more rows than `outputs`, to fill whole panels."""
        g, experts = self._g, self._experts
        fields = {"choices": self._choices, "experts": experts, "per_token": self._shape[1]}
        shape = rows.shape[0], weights.shape[0] // experts
        y = g.add(ExpertProduct, shape, rows.dtype, x=rows, weights=weights, **fields)
        y = g.slice(y, {1: Span(0, outputs)})
        return g.apply("add", y, g.gather(bias, self._choices, 0)) if bias else y

    def mixed(self, rows: Tensor, shares: Tensor) -> Tensor:
        """For each token the sum of its rows, each times its share."""
        g = self._g
        by_token = g.gather(rows, g.reshape(self._rising(self._order), self._shape), 0)
        return g.reduce(g.apply("mul", by_token, g.reshape(shares, (*self._shape, 1))), "sum", [1])
