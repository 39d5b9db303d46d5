"""Names and messages from users' files, in a form that cannot steer a terminal."""


def printable(text: object) -> str:
    """`text` with each control character, line breaks included, spelled out as Python would."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def one_line(error: BaseException) -> str:
    """A library's message, cut to a length that can be read, and with no control character."""
    return printable(" ".join(str(error).split())[:400] or type(error).__name__)
