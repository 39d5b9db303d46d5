"""What can be told of a model's outputs without running it."""

from __future__ import annotations

import onnx
from onnx import helper, numpy_helper, shape_inference

from ...planning.signature import MAX_SIZE_LIST
from ..source import Source, ValueInfo, describe


def inferred_outputs(source: Source) -> list[ValueInfo]:
    """What the file declares, completed by ONNX's inference. An open size keeps its name, if any."""
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    inputs = {value.name for value in model.graph.input}
    for name, array in source.weights.items():
        if name in inputs and source.skeleton.ir_version >= 4:  # the caller may feed another value
            continue
        if array.size <= MAX_SIZE_LIST:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        elif name not in inputs:
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
    try:
        outputs = shape_inference.infer_shapes(model, data_prop=True).graph.output
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        outputs = model.graph.output  # it refuses forms that run well
    given = (*source.skeleton.graph.input, *source.skeleton.graph.output)
    names = {size for value in given for size in describe(value).shape}
    found = list(map(describe, outputs))
    for output in found:  # inference makes up names
        output.shape[:] = [size if isinstance(size, int) or size in names else None for size in output.shape]
    return found
