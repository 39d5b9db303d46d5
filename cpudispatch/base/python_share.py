"""Counts the time that a run spends in Python: in nodes without native code, and between a loop's turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_account: ContextVar[list[float] | None] = ContextVar("account", default=None)


@contextmanager
def python_seconds() -> Iterator[list[float]]:
    """A list whose one item adds up what this thread charges meanwhile."""
    token = _account.set(account := [0.0])
    try:
        yield account
    finally:
        _account.reset(token)


def charge_python(seconds: float) -> None:
    if account := _account.get():
        account[0] += seconds
