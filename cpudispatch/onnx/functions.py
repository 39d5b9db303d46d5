"""Replaces the calls of a model's own functions by their nodes."""

from __future__ import annotations

import onnx
import onnx.inliner

from ..graph.errors import ModelError
from .source import nested_nodes, one_line

MAX_DEPTH = 100
MAX_NODES = 2_000_000
_MARK = "/called"


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner forgets default attributes. So it gets one level of calls at a time, with those added.

    A function stays if an operator in it would mean something else in the model's opset.
    """
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    originals = onnx.ModelProto(functions=model.functions).functions
    for entry in (entry for function in originals for entry in function.opset_import):
        if entry.domain not in opsets:
            opsets[entry.domain] = entry.version
            model.opset_import.append(entry)
    functions = {(f.domain, f.name, f.overload): f for f in originals}
    marked = {key: _marked(f, model) for key, f in functions.items() if _fits(f, opsets)}

    for _ in range(MAX_DEPTH):
        called, count, stays = {}, 0, False
        for node in (node for outer in model.graph.node for node in nested_nodes(outer)):
            if (key := (node.domain, node.op_type, node.overload)) not in functions:
                continue
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(item for item in functions[key].attribute_proto if item.name not in given)
            if key in marked:
                node.op_type += _MARK
                called[key], count = marked[key], count + len(marked[key].node)
            stays |= key not in marked
        del model.functions[:]
        if not called:
            model.functions.extend(originals if stays else ())
            return model
        if count + len(model.graph.node) > MAX_NODES:
            break
        model.functions.extend(called.values())
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise ModelError(f"the model's functions are invalid: {one_line(error)}") from None
    raise ModelError(
        f"the model's functions call themselves, lie over {MAX_DEPTH} deep, or make over {MAX_NODES:,} nodes"
    )


def _marked(function: onnx.FunctionProto, model: onnx.ModelProto) -> onnx.FunctionProto:
    copy = onnx.FunctionProto()
    copy.CopyFrom(function)
    copy.name += _MARK
    del copy.opset_import[:]
    copy.opset_import.extend(model.opset_import)
    return copy


def _fits(function: onnx.FunctionProto, opsets: dict[str, int]) -> bool:
    own = {entry.domain: entry.version for entry in function.opset_import}

    def since(node: onnx.NodeProto, versions: dict[str, int]) -> int | None:
        key = node.op_type, versions.get(node.domain, opsets.get(node.domain, 0)), node.domain
        return onnx.defs.get_schema(*key).since_version if onnx.defs.has(*key) else None

    nodes = (node for outer in function.node for node in nested_nodes(outer))
    return all(since(node, own) == since(node, opsets) for node in nodes)
