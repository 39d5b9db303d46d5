"""Runs ONNX models: `load(path).run(None, {"x": x})`.

reader ──> Source ──> Network: stages of operators/, or the reference ──┬──> Contents ──> Model ──> compat/
                                             or the cache, by the file's digest ──┘

This file itself imports without the onnx package.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..base.locking import LOCK
from ..errors import ModelError
from ..problem import Node

if TYPE_CHECKING:
    from ..base.patches import Patch
    from . import backend as backend
    from .compat.binding import IOBinding
    from .compat.options import RunOptions, SessionOptions
    from .compat.session import InferenceSession
    from .model import Model
    from .state.stateful import StatefulModel

# The modules of the classes that need the onnx package.
_LAZY = {
    "InferenceSession": "compat.session",
    "IOBinding": "compat.binding",
    "Model": "model",
    "RunOptions": "compat.options",
    "SessionOptions": "compat.options",
    "StatefulModel": "state.stateful",
}

__all__ = [
    "IOBinding", "InferenceSession", "Model", "ModelError", "RunOptions", "SessionOptions", "StatefulModel",
    "load", "patch_onnxruntime", "problems",
]  # fmt: skip


def load(
    model: Any, sess_options: Any = None, providers: Any = None, provider_options: Any = None, **keywords: Any
) -> InferenceSession:
    """Load an ONNX model from a path, bytes or an `onnx.ModelProto`.

    The keywords `priority`, `max_isa`, `strict` and `precision` apply to every layer, as in `select_impl`.
    With `weight_bits`, 4 or 8, the constant weights of matrix products go through `quantize_weights`.
    With 4 their inputs may be rounded to 8 bits, unless `strict`.
    The other arguments are ONNX Runtime's, but a model always runs on the CPU.
    A model whose input shapes are fixed is planned here; any other at its first call.

    >>> import numpy as np, onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    >>> load(onnx.parser.parse_model(text)).run(None, {"x": np.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]
    """
    session = _module("compat.session").InferenceSession
    return session(model, sess_options, providers, provider_options, **keywords)


def patch_onnxruntime(**keywords: Any) -> Patch:
    """From now on `onnxruntime.InferenceSession` makes our sessions, with these keywords of `load`.

    What we cannot run goes to ONNX Runtime, with a warning that says why. The patch ends with a `with` block
    on the result, or at its `undo()`.

    >>> import onnx.parser, onnxruntime
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    >>> with patch_onnxruntime():
    ...     onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    <cpudispatch model, inputs ['x'], outputs ['y']>
    """
    return _module("compat.patch").patch(keywords)


def problems(model: Any, shapes: Mapping[str, Sequence[int]] | None = None) -> list[tuple[Node, int]]:
    """The distinct convolutions and products of a model, each with how often it occurs, for `tune`.

    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n, n] x) => (y) {y = MatMul(x, x)}'
    >>> [(node.m, count) for node, count in problems(onnx.parser.parse_model(text), {"x": (8, 8)})]
    [(8, 1)]
    """
    return _module("model").inspect(model).problems(shapes)


def _unpickle(skeleton: bytes, weights: dict[str, Any], **options: Any) -> Model:
    """What a model's pickle calls, so it keeps its name and its arguments for good."""
    return _module("compat.session").rebuilt(skeleton, weights, **options)


def _module(name: str) -> Any:
    with LOCK:  # a child that is forked in the middle of an import could never finish it
        import_module(".extra", __name__)
        return import_module(f".{name}", __name__)


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(_module(_LAZY[name]), name)
    if name == "backend":
        return _module("backend")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
