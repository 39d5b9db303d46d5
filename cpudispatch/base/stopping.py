"""Lets another thread end a long call. The call looks where Ctrl-C is seen too: between two launches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..errors import Error


class TerminatedError(Error, RuntimeError):
    """The caller asked for the run to end."""


_request: ContextVar[Callable[[], bool] | None] = ContextVar("request", default=None)


@contextmanager
def stopping_when(is_asked: Callable[[], bool]) -> Iterator[None]:
    token = _request.set(is_asked)
    try:
        stop_if_asked()
        yield
    finally:
        _request.reset(token)


def stop_if_asked() -> None:
    if (is_asked := _request.get()) and is_asked():
        raise TerminatedError("the run was ended, because its terminate flag is set")
