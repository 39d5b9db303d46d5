"""Imported before anything that needs the onnx package, so that its absence gets a helpful error."""

import re
from importlib.util import find_spec

from ..errors import UnsupportedError

OLDEST_ONNX = "1.19.1"  # older ones read bfloat16 and the other narrow types as their bits


class MissingExtraError(UnsupportedError, ImportError):
    pass


def check_version(version: str) -> None:
    """An installer holds onnx to our minimum only if it was asked for the extra."""
    found, oldest = (list(map(int, re.findall(r"\d+", text)[:3])) for text in (version, OLDEST_ONNX))
    if found < oldest:
        raise MissingExtraError(
            f"ONNX models need onnx {OLDEST_ONNX} or later, found {version}: pip install 'cpudispatch[onnx]'"
        )


if find_spec("onnx") is None:
    raise MissingExtraError("ONNX models need the onnx package: pip install 'cpudispatch[onnx]'")
