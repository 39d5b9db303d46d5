"""The error of a model that is at fault."""

from ..errors import Error


class ModelError(Error, ValueError):
    """The model is damaged or invalid, or cannot run on the inputs that it was given."""
