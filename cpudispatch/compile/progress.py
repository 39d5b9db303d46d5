"""Says on a terminal that code is being compiled, since a first call would otherwise seem to hang."""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_numbers = itertools.count(1)
seconds = 0.0  # that this process has spent compiling, for profiles


@contextmanager
def compiling() -> Iterator[None]:
    """Show a note behind the cursor, and rub it out again. What the program printed there stays."""
    global seconds
    note = f"cpudispatch: compiling for this CPU, only once ({next(_numbers)})"
    _show(note)
    before, start = seconds, time.perf_counter()
    try:
        yield
    finally:
        seconds = before + time.perf_counter() - start
        _show("\b \b" * len(note))


def _show(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # standard error may be missing or closed
        if sys.stderr.isatty():
            print(text, end="", file=sys.stderr, flush=True)
