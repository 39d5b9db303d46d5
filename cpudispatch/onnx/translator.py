"""Adds one node to a graph: as constants, natively or as a call of Python. It means the same in each case."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import onnx

from ..base.dtypes import is_half
from ..base.symbols import is_symbolic
from ..graph.builder import GraphBuilder
from ..graph.tensors import SMALL_BYTES, Tensor
from ..planning.signature import is_plain
from .folding import ConstantFolder
from .operators import OPERATORS, translate
from .operators.registry import FLOAT32
from .reference import Reference, can_fold
from .source import SourceNode

# These ask which type an input has.
_SEE_TYPES = {"Bernoulli", "BitCast", "Cast", "CastLike", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
_SEE_ONLY_SHAPES, _SHAPE = {"Shape", "Size"}, attrgetter("shape")
# The outputs that stay float32, of operators for which the onnx package has no schema.
_STATISTICS = {
    "SimplifiedLayerNormalization": (1,),
    "com.microsoft.SkipLayerNormalization": (1, 2),
    "com.microsoft.SkipSimplifiedLayerNormalization": (1, 2),
}


class Translator:
    """Half-precision nodes compute in float32, as in ONNX Runtime.

    Their results are rounded only for a reader that needs the half type itself, so between two nodes nothing
    is converted. A value that leaves its stage takes its float32 form along, under `wide_name`.
    """

    def __init__(self, builder: GraphBuilder, folder: ConstantFolder) -> None:
        self._builder, self._folder = builder, folder
        self._wide: dict[Tensor, Tensor] = {}
        self._contents: dict[Tensor, Hashable] = {}
        self._known: dict[Hashable, list[Tensor]] = {}

    def add(self, node: SourceNode, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """The named outputs, from the values of `node.reads`. None if only running it tells their shapes."""
        self._builder.origin = node.origin
        is_free = node.operator in OPERATORS and OPERATORS[node.operator].is_free
        if _is_widening(node, operands):
            operands = [self._wide.get(operands[0], operands[0]), *operands[1:]]
        if is_free or node.operator in _SEE_TYPES or not any(is_half(item.dtype) for item in operands):
            return self._results(node, operands, is_free)
        results = self._results(node, list(map(self._widened, operands)), is_free)
        return results and list(map(self._narrowed, results, _output_types(node, operands)))

    def wide_form(self, value: Any) -> Tensor | None:
        """What a half-precision tensor was rounded from, or has been widened to."""
        return self._wide.get(value) if isinstance(value, Tensor) else None

    def adopt(self, narrow: Any, wide: Any) -> None:
        """Take over a value's float32 form from an earlier stage."""
        # A value that sets a shape has become a constant, and must stay one.
        if isinstance(narrow, Tensor) and is_half(narrow.dtype) and (wide.constant or not narrow.constant):
            self._wide[narrow] = self._widened(wide)

    def _results(self, node: SourceNode, operands: Sequence[Tensor], is_free: bool) -> list[Tensor] | None:
        """Most nodes of an exported model work out shapes, and each block repeats that. It is done once."""
        contents = list(map(_SHAPE if node.operator in _SEE_ONLY_SHAPES else self._content, operands))
        if not contents or None in contents:
            return self._translated(node, operands, is_free)
        key = (node.form, *contents)
        results = self._known.get(key)
        if results is None:
            results = self._translated(node, operands, is_free)
            if results and all(y.constant or y.formulas is not None for y in results):
                self._known[key] = results
        return results

    def _content(self, tensor: Tensor) -> Hashable:
        """Equal for tensors with the same elements. None if only a call tells them."""
        if tensor.constant is None and tensor.formulas is None:
            return None
        if tensor not in self._contents:
            self._contents[tensor] = _content_of(tensor)
        return self._contents[tensor]

    def _translated(self, node: SourceNode, operands: Sequence[Tensor], is_free: bool) -> list[Tensor] | None:
        if not is_free and all(operand.constant for operand in operands) and can_fold(node):
            return self._folder.fold(node, operands)
        if results := translate(self._builder, node, operands):
            return results
        reference = self._folder.reference
        if results := reference.infer(node, operands):
            self._builder.foreign(reference.function(node, results[0]), operands, results)
        return results

    def _cast(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        return (self._folder if tensor.constant else self._builder).cast(tensor, dtype)

    def _widened(self, tensor: Tensor) -> Tensor:
        if not is_half(tensor.dtype):
            return tensor
        if tensor not in self._wide:
            self._wide[tensor] = self._cast(tensor, FLOAT32)
        return self._wide[tensor]

    def _narrowed(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        if tensor.dtype != FLOAT32 or not is_half(dtype):
            return tensor
        narrow = self._cast(tensor, dtype)
        self._wide[narrow] = tensor
        return narrow


def _content_of(tensor: Any) -> Hashable:
    if tensor.formulas is not None:
        elements = [x.token if is_symbolic(x) else x for x in tensor.formulas.flat]
        return tensor.dtype, tensor.shape, tuple(elements)
    if tensor.constant.function is None and tensor.constant.stored.nbytes <= SMALL_BYTES:
        return tensor.dtype, tensor.shape, tensor.constant.stored.tobytes()
    return (tensor.constant.key,)


def _is_widening(node: SourceNode, operands: Sequence[Tensor]) -> bool:
    """Whether it casts to float32 or float64, and so has no use for a rounded input."""
    if node.operator == "CastLike":
        return operands[-1].dtype in (np.float32, np.float64)
    return node.operator == "Cast" and node.attributes["to"] in (
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.DOUBLE,
    )


def wide_name(name: str) -> str:
    """For the unrounded form of a value. It is the value itself, unless that has half precision."""
    return f"{name}\0float32"


def run_on_arrays(
    reference: Reference, node: SourceNode, values: Sequence[Any], wide: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """For a node that no graph can hold. Half precision is computed in float32 here too.

    It takes its operands, and gives its results, both as they are declared and unrounded.
    """
    moves_only = node.operator in _SEE_TYPES or "Sequence" in node.operator or "Optional" in node.operator
    if moves_only or not all(map(is_plain, values)) or not any(is_half(x.dtype) for x in values):
        results = reference.run(node, values)
        return results, results
    results = reference.run(node, [x.astype(FLOAT32) if is_half(x.dtype) else x for x in wide])
    with np.errstate(over="ignore"):
        rounded = [
            y.astype(dtype) if is_plain(y) and y.dtype == FLOAT32 and is_half(dtype) else y
            for y, dtype in zip(results, _output_types(node, values), strict=True)
        ]
    return rounded, results


def _output_types(node: SourceNode, operands: Sequence[Tensor]) -> list[np.dtype]:
    """What each named output's type is, if it is a float: that of an input with the same type variable."""
    types = {name: operand.dtype for name, operand in zip(node.reads, operands, strict=True)}
    inputs, outputs = _type_variables(node.proto.op_type, node.domain)
    if not outputs or (node.operator == "DequantizeLinear" and not node.attributes.get("output_dtype")):
        first = next(dtype for dtype in types.values() if is_half(dtype) or dtype.kind == "f")
        statistics = _STATISTICS.get(node.operator, ())
        return [FLOAT32 if at in statistics else first for at, name in enumerate(node.outputs) if name]
    bound = {inputs[min(i, len(inputs) - 1)]: types[name] for i, name in enumerate(node.inputs) if name}
    bound = dict.fromkeys(inputs, operands[0].dtype) | bound  # an omitted input is like the first
    return [
        bound.get(outputs[min(i, len(outputs) - 1)], FLOAT32) for i, name in enumerate(node.outputs) if name
    ]


@cache
def _type_variables(operator: str, domain: str) -> tuple[list[str], list[str]]:
    if not onnx.defs.has(operator, domain):
        return [], []
    schema = onnx.defs.get_schema(operator, domain)
    return [item.type_str for item in schema.inputs], [item.type_str for item in schema.outputs]
