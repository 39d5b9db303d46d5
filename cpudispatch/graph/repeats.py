"""A network repeats its blocks, so most operations can take over the launches of an earlier one.

Two operations have one *form* if they differ only in which tensors they read and write. Where their operands
also lie alike, the later one is neither lowered nor bound. It gets the same steps, on other memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from .graph import Graph
from .ops import Op, Term
from .tensors import Tensor, derived
from .views import Buffer, View


def forms_of(graph: Graph) -> dict[Op, int]:
    """A number for each operation, which is the same for those of one form."""
    numbers: dict[Hashable, int] = {}
    forms = {}
    for op in graph.ops(Op):
        fields = [_outline(value) for name, value in vars(op).items() if name != "origins"]
        forms[op] = numbers.setdefault((type(op), *fields), len(numbers))
    return forms


def _outline(value: Any) -> Hashable:
    if type(value) is Tensor:
        return value.shape, value.dtype, value.constant and value.constant.is_column_major
    if value is None or type(value) is int or type(value) is Term:
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(_outline, value))
    if isinstance(value, dict):
        return _outline([*value.items()])
    return value if isinstance(value, Hashable) else id(value)


def layout_of(view: View) -> Hashable:
    """All that can be told from a view, but for which memory it is in."""
    buffer = view.buffer
    return view[1:], buffer.nbytes, buffer.argument is None, buffer.constant is None


class Renaming(dict[Any, Any]):
    """What a repeat has in place of each buffer and constant of the original.

    It starts with the operands. Memory that the original allocated is allocated again when it is asked for,
    and a constant that it derived is derived again.
    """

    __slots__ = ()

    @classmethod
    def of(cls, original: Sequence[Buffer], repeat: Sequence[Buffer]) -> Renaming:
        renaming = cls()
        for old, new in zip(original, repeat, strict=True):
            renaming[old], renaming[old.constant] = new, new.constant
        return renaming

    def view(self, view: View) -> View:
        return View(self[view.buffer], *view[1:])

    def __missing__(self, old: Any) -> Any:
        if type(old) is Buffer:
            # An argument that is no operand is a table, which they share.
            new: Any = (
                Buffer(old.nbytes, None, old.constant and self[old.constant]) if old.argument is None else old
            )
        elif old is None or old.constant.function is None:
            new = old
        else:
            recipe = old.constant
            given = [self[item] if type(item) is Tensor else item for item in recipe.arguments]
            new = derived(
                recipe.function, old.shape, old.dtype, *given, is_column_major=recipe.is_column_major
            )
        self[old] = new
        return new


class _Unchanged(Renaming):
    def __missing__(self, old: Any) -> Any:
        return old


UNCHANGED = _Unchanged()
"""The renaming of an original."""
