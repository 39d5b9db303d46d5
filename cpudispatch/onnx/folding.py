"""Turns weights into constant tensors, and computes the nodes whose inputs are all constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..base.dtypes import is_half
from ..graph.builder import GraphBuilder
from ..graph.limits import check_fits_memory
from ..graph.signature import is_plain
from ..graph.tensors import SMALL_BYTES, Constant, Tensor, constant, derived, key_of
from .operators import Translator
from .reference import Reference
from .source import SourceNode


class Folder:
    """A large result is only a recipe, which is followed when a plan needs it. So it takes no memory."""

    def __init__(self, weights: Mapping[str, np.ndarray], reference: Reference) -> None:
        self.reference = reference
        self.weights = {name: _named(name, array) for name, array in weights.items() if is_plain(array)}
        # What follows from the weights alone is folded once.
        self._lasting = set(map(key_of, self.weights.values()))
        self._results: dict[tuple[object, ...], list[Tensor]] = {}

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
        # The builder folds the usual arithmetic, and the reference takes a second to import.
        is_blocked = node.operator == "DequantizeLinear" and node.attributes.get("block_size")
        if is_blocked or not any(is_half(operand.dtype) for operand in operands):
            results = Translator(GraphBuilder()).translate(node, dict(zip(node.reads, operands, strict=True)))
            if results and all(result.constant for result in results):
                return results
        like = self.reference.infer(node, operands)
        if like and len(like) == 1 and like[0].nbytes > SMALL_BYTES:
            check_fits_memory(like[0].shape, like[0].dtype)
            return [derived(_on_the_reference, like[0].shape, like[0].dtype, self.reference, node, *operands)]
        arrays = self.reference.run(node, [item.array() for item in operands])
        return list(map(constant, arrays)) if all(map(is_plain, arrays)) else None


def _on_the_reference(reference: Reference, node: SourceNode, *operands: np.ndarray) -> np.ndarray:
    return reference.run(node, operands)[0]


def _named(name: str, array: np.ndarray) -> Tensor:
    # Read-only, so that nobody can change the model through an array that the reference passed on.
    array = array.view()
    array.flags.writeable = False
    return Tensor(array.shape, array.dtype, Constant(name, array))
