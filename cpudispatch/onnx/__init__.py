"""Runs ONNX models: `load(path).run(None, {"x": x})`.

reader ──> Source ──> stage (operators/, or the reference) ──> graph.Session ──> Model

This file itself imports without the onnx package.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..base.locking import LOCK
from ..graph.errors import ModelError
from ..problem import Node

if TYPE_CHECKING:
    from . import backend as backend
    from .model import Model

__all__ = ["Model", "ModelError", "load", "problems"]


def load(
    model: Any,
    *,
    priority: Any = None,
    max_isa: str | None = None,
    strict: bool = False,
    precision: str | None = None,
    weight_bits: int | None = None,
    providers: Any = None,
) -> Model:
    """Load an ONNX model from a path, bytes or an `onnx.ModelProto`.

    `priority`, `max_isa`, `strict` and `precision` apply to every layer, as in `select_impl`.
    With `weight_bits`, 4 or 8, the constant weights of matrix products go through `quantize_weights`.
    A model whose input shapes are fixed is planned here; any other at its first call.
    `providers` is there for code that was written for ONNX Runtime: a model always runs on the CPU.

    >>> import numpy as np, onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    >>> load(onnx.parser.parse_model(text)).run(None, {"x": np.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]
    """
    loaded = _module("model").inspect(
        model, priority=priority, max_isa=max_isa, strict=strict, precision=precision, weight_bits=weight_bits
    )
    loaded._plan_fixed_shapes()
    return loaded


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
    return _module("model").rebuilt(skeleton, weights, options)


def _module(name: str) -> Any:
    with LOCK:  # a child that is forked in the middle of an import could never finish it
        import_module(".extra", __name__)
        return import_module(f".{name}", __name__)


def __getattr__(name: str) -> Any:
    if name == "Model":
        return _module("model").Model
    if name == "backend":
        return _module("backend")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
