"""Builds small models, and compares our results with ONNX Runtime's."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import cpudispatch as cd
from cpudispatch.machine.cpu import usable_isas

sys.path.append(str(Path(__file__).parents[1]))  # for the networks in benchmarks/
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime  # noqa: E402

FATAL_ONLY = 4


def parse(text, opset=17, **weights):
    """A model from ONNX's text form of its graph, with arrays as initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(as_tensor(v), k) for k, v in weights.items())
    return model


def as_tensor(value):
    """Python's floats become float32; arrays keep their type."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "f" and not hasattr(value, "dtype") else array


class Sketch:
    """A model under construction, together with the inputs to run it on."""

    def __init__(self, seed=0, opset=19):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.weights, self.feed = [], [], {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def ints(self, low, high, count):
        return self.random.integers(low, high + 1, count).tolist()

    def normal(self, *shape, dtype=np.float32):
        return np.asarray(self.random.standard_normal(shape), dtype)

    def input(self, array):
        name = f"input{len(self.feed)}"
        self.feed[name] = np.array(array, order="C")
        return name

    def shuffled_input(self, array):
        """An input that reaches its reader with its axes in any order in memory."""
        order = self.random.permutation(array.ndim)
        if array.ndim < 2:
            return self.input(array)
        return self.node("Transpose", self.input(array.transpose(order)), perm=np.argsort(order).tolist())

    def node(self, operator, *inputs, outputs=1, **attributes):
        """An input that is no name becomes an initializer."""
        names = []
        for item in inputs:
            if not isinstance(item, str):
                self.weights.append(numpy_helper.from_array(as_tensor(item), f"weight{len(self.weights)}"))
            names.append(item if isinstance(item, str) else self.weights[-1].name)
        results = [f"{operator}{len(self.nodes)}_{index}" for index in range(outputs)]
        domain, _, operator = operator.rpartition(".")
        domain = attributes.pop("domain", domain)
        self.nodes.append(helper.make_node(operator, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", inputs, results, self.weights)
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=9)

    def check(self, *outputs, native=True, tolerance=2e-5, **options):
        """Compare with ONNX Runtime, and return the report of what ran."""
        proto = self.model(*outputs)
        model = cd.load(proto, **options)
        assert_close(model.run(None, self.feed), peer(proto).run(None, self.feed), tolerance)
        report = model.explain()
        if native:
            assert not [row for row in report if row.impl in ("ref_any", "chosen when run")]
        return report


def peer(model, optimise=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = FATAL_ONLY
    if not usable_isas()[0].has_vnni:  # there its default kernels saturate
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def assert_close(results, expected, tolerance=2e-5):
    """Floats may differ by a share of the largest output. Everything else must be equal."""
    for result, truth in zip(results, expected, strict=True):
        assert (type(result), result.shape, result.dtype) == (np.ndarray, truth.shape, truth.dtype)
        if truth.dtype.kind == "f":
            largest = np.abs(truth[np.isfinite(truth)]).max(initial=0.1)
            np.testing.assert_allclose(result, truth, rtol=0, atol=tolerance * float(largest))
        else:
            np.testing.assert_array_equal(result, truth)


def computing(report):
    """Each row that computes something, as the operator and those fused into it."""
    rows = [row for row in report if row.impl not in ("view", "reorder")]
    return [" ".join([row.operator, *(origin.operator for origin in row.fused)]) for row in rows]
