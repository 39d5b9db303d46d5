"""When remembered selections go stale: after tuning, when a kernel comes or goes, or with a setting."""

from collections.abc import Callable

# Part of the key of every cache of selections.
generation = 0
# For tables that native code searches, and whose keys cannot hold the settings: each empties its own.
listeners: list[Callable[[], object]] = []


def invalidate() -> None:
    """Have every later call select again."""
    global generation
    generation += 1
    announce_change()


def announce_change() -> None:
    for listener in listeners:
        listener()
