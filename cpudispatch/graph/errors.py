"""The errors of a graph. `ModelError` is public, and stored pickles may name it here."""

from ..errors import ModelError as ModelError


class CacheFullError(ModelError):
    """A call would fill a cache past its room. The argument is the room that it needs."""
