"""What the onnx package does for us: checks a node, infers its results' types, and runs it in NumPy."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ..base.locking import LOCK
from ..base.symbols import is_symbolic
from ..errors import UnsupportedError
from ..graph.tensors import Tensor, is_zero
from ..planning.signature import MAX_SIZE_LIST
from .noise import draw
from .operators import OPERATORS
from .operators.registry import Call
from .source import Source, SourceNode, is_fixed

_RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}

# Inference gives these, like many of ai.onnx.ml, other shapes than running them does.
_BADLY_INFERRED = {"Einsum", "Range", "Resize", "Upsample"}

Runner = Callable[[dict[str, Any]], Any]
"""From the values that a node reads, by name, to the list of its named outputs."""


def can_fold(node: SourceNode) -> bool:
    """Whether running the node once is as good as running it in every call."""
    return node.operator not in _RANDOM or node.operator == "Dropout" and len(node.reads) < 3


class Reference:
    """Serves the nodes of one model."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._runners: dict[SourceNode, Runner] = {}
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._context.opset_imports = source.opsets

    def check(self, nodes: Sequence[SourceNode], native: Iterable[str]) -> None:
        """Refuse nodes that break their schema, and name all operators that nothing implements."""
        missing: dict[str, str] = {}
        pending, native = deque(nodes), set(native)
        while pending:
            node = pending.popleft()
            with node.blamed():
                pending += (self._source.node(proto) for graph in node.subgraphs for proto in graph.node)
                known = OPERATORS.get(node.operator)
                if node.operator not in native and not self._is_implemented(node):
                    missing.setdefault(node.operator, node.name)
                elif known and known.lacks and (form := known.lacks(Call(node, ()))):
                    missing.setdefault(f"{node.operator} with {form}", node.name)
                elif not (node.subgraphs or node.proto.domain or node.is_unofficial):
                    onnx.checker.check_node(node.proto, self._context)
        if missing:
            names = ", ".join(f"{operator!r} (node {name!r})" for operator, name in missing.items())
            raise UnsupportedError(f"neither cpudispatch nor onnx.reference implements {names}")

    def run(self, node: SourceNode, values: Sequence[Any]) -> list[Any]:
        """The node's named outputs, from the values of `node.reads`."""
        with node.blamed(), np.errstate(all="ignore"):
            results = self._runner(node)(dict(zip(node.reads, values, strict=True)))
        return list(map(_as_value, results))

    def function(self, node: SourceNode, result: Tensor) -> Callable[[Sequence[Any]], list[Any]]:
        """As `run`, for a plan. It pickles, so that the plan can be stored."""
        given = node.attributes
        if node.operator.startswith("Random") and "seed" not in given and result.dtype.char in "fd":
            if is_normal := "Normal" in node.operator:
                start, width = given.get("mean", 0.0), given.get("scale", 1.0)
            else:
                start, width = given.get("low", 0.0), given.get("high", 1.0) - given.get("low", 0.0)
            return partial(draw, is_normal, start, width, result.dtype, tuple(given.get("shape", ())))
        if not can_fold(node) and "seed" in given:  # all plans of the model must draw from one sequence
            return lambda values: self.run(node, values)
        return _NodeFunction(self, node)

    def infer(self, node: SourceNode, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """The node's named outputs as new tensors; None if only running it can tell their shapes."""
        version = self._source.opsets.get(node.domain, 0)
        if not onnx.defs.has(node.proto.op_type, version, node.domain):
            return None
        if node.domain == "ai.onnx.ml" or node.operator in _BADLY_INFERRED:
            return None
        # Before opset 22, inference counts a last window of a pool that lies wholly in the padding.
        if node.attributes.get("ceil_mode") and node.opset < 22:
            return None
        types, data = {}, {}
        # Inference carries the names of symbolic sizes along, but computes nothing with them.
        sizes = {f"s{id(n)}": n for tensor in operands for n in tensor.shape if is_symbolic(n)}
        for name, tensor in zip(node.reads, operands, strict=True):
            dims = [f"s{id(n)}" if is_symbolic(n) else n for n in tensor.shape]
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), dims)
            if tensor.constant and tensor.size <= MAX_SIZE_LIST:
                data[name] = numpy_helper.from_array(tensor.array())
        schema = onnx.defs.get_schema(node.proto.op_type, version, node.domain)
        opsets = list(self._source.skeleton.opset_import)
        try:
            inferred = shape_inference.infer_node_outputs(
                schema, node.proto, types, data, opset_imports=opsets
            )
        except shape_inference.InferenceError:
            return None  # it refuses forms that exporters write, so only a failure to run counts
        results = []
        for name in filter(None, node.outputs):
            kind = inferred.get(name, onnx.TypeProto()).tensor_type
            if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
                return None
            if not kind.HasField("shape") or not all(
                is_fixed(d) or d.dim_param in sizes for d in kind.shape.dim
            ):
                return None
            shape = tuple(sizes.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim)
            if sizes and any(map(is_zero, shape)):  # some operators take a name for 0 when they add
                return None
            results.append(Tensor(shape, np.dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type))))
        return results

    def _is_implemented(self, node: SourceNode) -> bool:
        if node.domain not in self._source.opsets:
            return False
        try:
            self._runner(node)
        except NotImplementedError:
            return False
        return True

    def _runner(self, node: SourceNode) -> Runner:
        if node not in self._runners:
            self._runners[node] = self._new_runner(node)
        return self._runners[node]

    def _new_runner(self, node: SourceNode) -> Runner:
        # Importing it takes as long as loading a small model, and many models never need it.
        with LOCK:  # a child that is forked in the middle of an import could never finish it
            from onnx.reference import ReferenceEvaluator

            from .replacements import REPLACEMENTS, direct

        if function := direct(node):
            return partial(_run_directly, node, function)
        graph = onnx.GraphProto(node=[node.proto])
        graph.node[0].domain = node.domain
        # Without declared types, an operator that is defined as a function is expanded when it runs.
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in filter(None, node.outputs))
        functions = list(self._source.skeleton.functions)
        opsets = self._source.opsets
        if node.operator == "DequantizeLinear":
            opsets = opsets | {"": max(node.opset, 19)}  # the first one it has, which only added types
        return partial(ReferenceEvaluator(graph, opsets, functions, new_ops=REPLACEMENTS).run, None)


class _NodeFunction:
    def __init__(self, reference: Reference, node: SourceNode) -> None:
        self._reference, self._node = reference, node

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self._reference.run(self._node, values)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a model of this one node."""
        whole, graph = self._reference._source.skeleton, onnx.GraphProto(node=[self._node.proto])
        model = onnx.ModelProto(opset_import=whole.opset_import, functions=whole.functions, graph=graph)
        return _node_function, (model.SerializeToString(), self._node.opset)


def _node_function(model: bytes, opset: int) -> _NodeFunction:
    source = Source(onnx.ModelProto.FromString(model), {})
    return _NodeFunction(Reference(source), SourceNode(source.skeleton.graph.node[0], opset))


def _as_value(result: Any) -> Any:
    """A tensor is an array, also without axes, and one of strings has dtype object."""
    if isinstance(result, list) and result and isinstance(result[0], np.ndarray | np.generic):
        return list(map(_as_value, result))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return np.asarray(result, object if result.dtype.kind in "UT" else None)


def _run_directly(node: SourceNode, function: Callable[..., Any], values: dict[str, Any]) -> list[Any]:
    results = function(*map(values.get, node.inputs))
    return [result for name, result in zip(node.outputs, results, strict=False) if name]
