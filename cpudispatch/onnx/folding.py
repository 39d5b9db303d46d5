"""Turns weights into constant tensors, and computes the nodes whose inputs are all constant."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.symbols import Scope, is_symbolic
from ..graph.builder import GraphBuilder
from ..graph.limits import check_fits_memory
from ..graph.options import Options
from ..graph.session import Session
from ..graph.tensors import SMALL_BYTES, Constant, Tensor, constant, derived, key_of
from ..planning.resources import Resources
from ..planning.signature import is_plain
from .operators import translate
from .reference import Reference
from .source import SourceNode


class ConstantFolder:
    """A large result is only a recipe, which is followed when a plan needs it. So it takes no memory."""

    def __init__(self, weights: Mapping[str, np.ndarray], reference: Reference, options: Options) -> None:
        self.reference = reference
        self._options = Options(max_isa=options.max_isa, strict=options.strict)
        self.weights = {name: _named(name, array) for name, array in weights.items() if is_plain(array)}
        # What follows from the weights alone is folded once.
        self._lasting = set(map(key_of, self.weights.values()))
        self._results: dict[tuple[object, ...], list[Tensor]] = {}

    def cast(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        converted = GraphBuilder().cast(tensor, dtype)
        if key_of(tensor) in self._lasting:
            self._lasting.add(key_of(converted))
        return converted

    def fold(self, node: SourceNode, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """None if a result is no array of numbers."""
        keys = list(map(key_of, operands))
        if not self._lasting.issuperset(keys):
            return self._folded(node, operands)
        known = self._results.get((node, *keys))
        if known is None and (known := self._folded(node, operands)) is not None:
            self._results[node, *keys] = known
            self._lasting.update(map(key_of, known))
        return known

    def _folded(self, node: SourceNode, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """By the code that would run the node anywhere else, unless the builder has a recipe for it."""
        with Scope():
            native = translate(GraphBuilder(), node, operands)
        if native and all(result.constant for result in native):
            return native
        run, like = (_natively, native) if native else (Reference.run, None)
        means: Any = self._options if native else self.reference  # a recipe must not hold its folder
        like = like or self.reference.infer(node, operands)
        if like and len(like) == 1 and not is_symbolic(like[0].shape) and like[0].nbytes > SMALL_BYTES:
            check_fits_memory(like[0].shape, like[0].dtype)
            return [derived(_first, like[0].shape, like[0].dtype, run, means, node, *operands)]
        arrays = run(means, node, [item.array() for item in operands])
        return list(map(constant, arrays)) if all(map(is_plain, arrays)) else None


def _natively(options: Options, node: SourceNode, arrays: Sequence[np.ndarray]) -> list[Any]:
    def build(g: GraphBuilder, _: Any) -> Any:
        return translate(g, node, list(map(constant, arrays)))

    return Session(build, (), options, Resources()).run(())


def _first(run: Callable[..., list[Any]], means: Any, node: SourceNode, *arrays: np.ndarray) -> np.ndarray:
    return run(means, node, arrays)[0]


def _named(name: str, array: np.ndarray) -> Tensor:
    # Read-only, so that nobody can change the model through an array that the reference passed on.
    array = array.view()
    array.flags.writeable = False
    return Tensor(array.shape, array.dtype, Constant(name, array))
