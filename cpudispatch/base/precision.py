"""How much error float32 products may have: the words, and the default."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from .remembered import announce_change
from .settings import variable

HIGHEST, HIGH, MEDIUM = PRECISIONS = ("highest", "high", "medium")

chosen: str | None = None  # by `set_precision`


def set_precision(precision: str) -> None:
    """Set the `precision` of the nodes, calls and models that name none from now on.

    With "highest", float32 products have float32's own error. "high" permits about the error of TF32, and
    "medium" about that of bfloat16. The ranking still picks the fastest kernel that is permitted.

    >>> set_precision("highest")
    """
    global chosen
    chosen = _checked(precision, "precision")
    announce_change()


def get_precision() -> str:
    """Return the default `precision`: what was set, or else CPUDISPATCH_PRECISION, or else "highest".

    >>> get_precision()
    'highest'
    """
    return chosen or _checked(variable("CPUDISPATCH_PRECISION").lower() or HIGHEST, "CPUDISPATCH_PRECISION")


def as_precision(precision: Any, *, strict: bool = False) -> str:
    """The precision that an argument means."""
    if precision is None:
        return HIGHEST if strict else get_precision()
    if _checked(precision, "precision") != HIGHEST and strict:
        raise ArgumentError(f"strict=True means precision='highest', but precision is {precision!r}")
    return str(precision)


@contextmanager
def using(precision: str) -> Iterator[None]:
    """Another default for a while."""
    global chosen
    before = chosen
    set_precision(precision)
    try:
        yield
    finally:
        chosen = before
        announce_change()


def _checked(precision: Any, name: str) -> str:
    if not (isinstance(precision, str) and precision in PRECISIONS):
        error = ArgumentError if isinstance(precision, str) else ArgumentTypeError
        raise error(f"{name} must be 'highest', 'high' or 'medium', got {precision!r}")
    return str(precision)
