"""A problem as an ONNX model of one node with constant weights, for the peers that load models."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.problems import Node, Operands
from cpudispatch.problem import GemmNode


def describe(name: str, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def one_node_model(node: Node, operands: Operands) -> bytes:
    """The model's input is "x" and its output is "y"."""
    constants = [numpy_helper.from_array(operands.w, "w")]
    if operands.bias is not None:
        constants.append(numpy_helper.from_array(operands.bias, "bias"))
    inputs = ["x", *(constant.name for constant in constants)]
    is_integer = operands.x.dtype.kind in "iu"

    if isinstance(node, GemmNode):
        operator = helper.make_node("MatMulInteger" if is_integer else "MatMul", inputs, ["y"])
    else:
        before, after = zip(*node.padding, strict=True)
        operator = helper.make_node(
            "Conv",
            inputs,
            ["y"],
            kernel_shape=node.weight_shape[2:],
            strides=node.stride,
            pads=before + after,
            dilations=node.dilation,
            group=node.groups,
        )
    x = describe("x", operands.x.dtype, operands.x.shape)
    y = describe("y", np.dtype(np.int32) if is_integer else operands.x.dtype)
    graph = helper.make_graph([operator], "layer", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()
