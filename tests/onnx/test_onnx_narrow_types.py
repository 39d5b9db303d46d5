"""Types that NumPy lacks keep their values, however a model holds them."""

import pickle
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_support import parse

import cpudispatch as cd

TYPES = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn int4 uint4".split()


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("route", ["raw bytes", "numbers", "Constant", "feed", "Cast"])
def test_values_and_type_survive(name, route):
    values = np.array([1, 2, 6], getattr(ml_dtypes, name))
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    nodes, inputs, stored, feed = [], [], [], {}
    if route == "raw bytes":
        stored.append(numpy_helper.from_array(values, "x"))
    elif route == "numbers":
        stored.append(helper.make_tensor("x", kind, [3], [1, 2, 6]))
    elif route == "Constant":
        nodes.append(helper.make_node("Constant", [], ["x"], value=numpy_helper.from_array(values)))
    elif route == "feed":
        inputs, feed = [helper.make_tensor_value_info("x", kind, [3])], {"x": values}
    else:
        inputs, feed = (
            [helper.make_tensor_value_info("f", TensorProto.FLOAT, [3])],
            {"f": np.float32([1, 2, 6])},
        )
        nodes.append(helper.make_node("Cast", ["f"], ["x"], to=kind))
    nodes += [
        helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT),
        helper.make_node("Identity", ["x"], ["z"]),
    ]
    outputs = [helper.make_tensor_value_info(*each, [3]) for each in (("y", TensorProto.FLOAT), ("z", kind))]
    graph = helper.make_graph(nodes, "g", inputs, outputs, stored)
    y, z = cd.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])).run(None, feed)
    assert (y.tolist(), z.dtype, z.astype("float32").tolist()) == ([1, 2, 6], values.dtype, [1, 2, 6])


@pytest.mark.parametrize("version", ["1.9.0", "1.18.0", "1.19.0rc2"])
def test_an_onnx_below_the_declared_one_is_refused(version, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]["onnx"][0].removeprefix("onnx>=")
    proto = parse("(float[2] x) => (float[2] y) {y = Neg(x)}")
    monkeypatch.setattr(onnx, "__version__", declared)
    stored = pickle.dumps(cd.load(proto))
    monkeypatch.setattr(onnx, "__version__", version)
    for load in (lambda: cd.load(proto), lambda: pickle.loads(stored)):
        with pytest.raises(cd.UnsupportedError, match=f"onnx {declared} or later, found {version}"):
            load()
