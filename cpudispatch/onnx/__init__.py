"""Runs ONNX models: `load(path).run(None, {"x": x})`.

reader ──> Source ──> stage (operators/, or the reference) ──> Graph ──> Plan ──> Model
"""

from importlib.util import find_spec

from ..errors import UnsupportedError

if find_spec("onnx") is None:
    raise UnsupportedError("ONNX models need the onnx package: pip install 'cpudispatch[onnx]'")

from ..graph.errors import ModelError
from .model import Model, load, problems
from .source import ValueInfo

__all__ = ["Model", "ModelError", "ValueInfo", "load", "problems"]
