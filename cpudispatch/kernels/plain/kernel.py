"""`kernel`: the decorator that enters a Python function in the ranking."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...base import registered, remembered
from ...errors import ArgumentError
from ...impl_type import ImplDescType
from ...problem import ConvNode, GemmNode
from .convolutions import PlainConvolution
from .definition import Callback, Definition
from .family import PlainFamily
from .products import PlainProduct

_FAMILIES: dict[Any, type[PlainFamily]] = {GemmNode: PlainProduct, ConvNode: PlainConvolution}

# The families of all kernels, ours too, by the name that tuning files know them by.
REGISTERED: dict[str, PlainFamily] = {}


class Kernel:
    """What `kernel` makes of a function. Calling it calls that function, and `impl=` takes it too."""

    def __init__(self, family: PlainFamily) -> None:
        self.family, self.function = family, family.definition.function
        self.name = family.definition.name
        self.__doc__ = self.function.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """As an argument of a call that is pickled, it stands for its name."""
        return str, (self.name,)

    def unregister(self) -> None:
        """Take it out of the ranking. Primitives that have been prepared keep working."""
        if REGISTERED.get(self.family.name) is self.family:
            del REGISTERED[self.family.name]
            registered.fingerprints.pop(self.family.name, None)
            remembered.invalidate()


def kernel(
    node_type: type,
    *,
    dtypes: Iterable[Any] = ("float32",),
    when: Callback | None = None,
    name: str | None = None,
    estimate: Callback | None = None,
    default: Callback | None = None,
    variants: Iterable[Mapping[str, int]] | None = None,
    pack: Callable[..., Any] | None = None,
    packed: Callback | None = None,
    scratch: Callback | None = None,
    unit: int = 1,
    min_columns: int = 1,
    rank: int | None = None,
    each_group: bool = False,
    flags: ImplDescType | str = "jit",
    isas: Iterable[str] | None = None,
    named_by_flags: bool = False,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Register a plain or an `@njit` function as an implementation. docs/adding-a-kernel.md has the keywords.

    For a `GemmNode` it takes `(a, b, y)`: dense `(m, k)` and `(k, n)`, and it writes `y`, `(m, n)`. For a
    `ConvNode` it takes `(x, w, y)`: one padded image `(*spatial, c)`, weights `(*kernel, c, out)`, and it
    writes `(*spatial, out)`. Each call is for a block of rows of `y`. The library does the rest.

    >>> import numpy as np
    >>> import cpudispatch as cd
    >>> @cd.kernel(cd.GemmNode, dtypes=["float32"])
    ... def naive(a, b, y):
    ...     for i, j in np.ndindex(y.shape):
    ...         y[i, j] = (a[i] * b[:, j]).sum()
    >>> cd.linear(np.float32([1, 2]), np.float32([[3, 4]]), [1], impl="naive")
    array([12.], dtype=float32)
    >>> naive.unregister()
    """
    arguments = dict(locals())
    if not isinstance(node_type, type) or node_type not in _FAMILIES:
        raise ArgumentError(
            f"kernel takes cd.GemmNode or cd.ConvNode as its first argument, got {node_type!r}"
        )

    def register(function: Callable[..., Any]) -> Kernel:
        family = _FAMILIES[node_type](Definition(function, **arguments))
        REGISTERED[family.name] = family
        if not family.is_trusted:
            registered.fingerprints[family.name] = None  # its code is never stored, so no plan with it is
        remembered.invalidate()
        return Kernel(family)

    return register
