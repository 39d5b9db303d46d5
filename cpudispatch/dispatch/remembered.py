"""When remembered selections go stale: after tuning, or when a family is added."""

# Part of the key of every cache of selections.
generation = 0


def invalidate() -> None:
    """Have every later call select again."""
    global generation
    generation += 1
