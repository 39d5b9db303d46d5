"""Names and messages from users' files, in a form that cannot steer a terminal."""


def printable(text: object) -> str:
    """`text` with each control character, line breaks included, spelled out as Python would."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
