"""Imported before anything that needs the onnx package, so that its absence gets a helpful error."""

from importlib.util import find_spec

from ..errors import UnsupportedError


class MissingExtraError(UnsupportedError, ImportError):
    pass


if find_spec("onnx") is None:
    raise MissingExtraError("ONNX models need the onnx package: pip install 'cpudispatch[onnx]'")
