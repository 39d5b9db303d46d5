"""From a file or a stream to events: opens a log, and hands each line to the parser that knows it."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from ..errors import ArgumentError, ArgumentTypeError
from . import onednn, openvino
from .events import Event, Incomplete, MissingField

Source = str | os.PathLike[str] | IO[str] | IO[bytes]

_GZIP_MAGIC = b"\x1f\x8b"
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
# Far beyond any record. A file without line ends is read in pieces of this many characters.
_LONGEST_LINE = 1 << 20


def scan(source: Source) -> Iterator[Event]:
    """Every event of a log, lazily. A stream is left open."""
    counters = openvino.Counters()
    number = 0
    try:
        with _open_text(source) as stream:
            while line := stream.readline(_LONGEST_LINE):
                number += 1
                if "\x1b" in line:
                    line = _COLOUR.sub("", line)

                if event := onednn.parse_plain_line(line):
                    yield event
                elif (found := onednn.parse_line(line, number)) is not None:
                    yield from found
                elif start := openvino.JSON_START.search(line):
                    text = line[start.start() :] + _COLOUR.sub("", stream.read())
                    found, rest = openvino.parse_json(text, number)
                    yield from found
                    number += text.count("\n") - rest.count("\n") - 1
                    stream = io.StringIO(rest)
                else:
                    yield from counters.parse_line(line, number)
    except EOFError:  # a gzip file that is cut short
        yield Incomplete(number + 1), 0.0
    except (MissingField, UnicodeError) as error:
        raise ArgumentError(f"{name_of(source)} cannot be read: {error}") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise ArgumentError(f"the gzip data of {name_of(source)} is damaged: {error}") from None


def name_of(source: Source) -> str:
    """What an error message calls a log."""
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the stream"


@contextmanager
def _open_text(source: Source) -> Iterator[IO[str]]:
    with ExitStack() as stack:
        stream: Any = source
        if isinstance(source, str | os.PathLike):
            stream = stack.enter_context(open(source, "rb"))
        elif not hasattr(source, "readline"):
            raise ArgumentTypeError(f"a log is a path or an open file, got {type(source).__name__}")

        if isinstance(stream.read(0), bytes):
            stream = io.BufferedReader(stream)
            stack.callback(stream.detach)
            if stream.peek(2).startswith(_GZIP_MAGIC):
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            encoding = json.detect_encoding(stream.peek(4))
            stream = io.TextIOWrapper(stream, encoding=encoding, errors="replace")
            stack.callback(stream.detach)
        yield stream
