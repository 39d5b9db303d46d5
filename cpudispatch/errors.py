"""The errors that cpudispatch raises. Each is also the built-in error that Python code expects."""


class Error(Exception):
    """Base of every error raised by cpudispatch."""


class UnsupportedError(Error, ValueError):
    """The request is valid, but what was demanded cannot run it."""


class ArgumentError(Error, ValueError):
    """An argument, a setting or a file has a value that makes no sense."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of the wrong type."""


class ModelError(Error, ValueError):
    """The model is damaged or invalid, or cannot run on the inputs that it was given."""
