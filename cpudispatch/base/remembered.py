"""When remembered selections go stale: after tuning, or when a kernel comes or goes."""

# Part of the key of every cache of selections.
generation = 0


def invalidate() -> None:
    """Have every later call select again."""
    global generation
    generation += 1
