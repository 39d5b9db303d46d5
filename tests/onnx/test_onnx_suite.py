"""ONNX's own backend suite. `pytest -m slow -s` on this file prints the count for all of it."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from cpudispatch.onnx import backend
from cpudispatch.onnx.operators import OPERATORS


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making the expected results overflows on purpose
        return [case for case in load_model_tests(kind="node") if case.model]


def as_arrays(values):
    return [
        onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in values
    ]


def failures(cases):
    found = {}
    for case in cases:
        try:
            model = backend.prepare(case.model)
            for inputs, expected in case.data_sets:
                np.random.seed(0)
                Runner.assert_similar_outputs(
                    as_arrays(expected), model.run(as_arrays(inputs)), case.rtol, case.atol
                )
        except Exception as error:
            found[case.name] = " ".join(f"{type(error).__name__} {error}".split())[:200]
    return found


def test_every_case_of_a_native_operator_passes(cases):
    native = [
        case for case in cases if [node.op_type in OPERATORS for node in case.model.graph.node] == [True]
    ]
    print(f"\n{len(native)} cases have a native operator")
    assert len(native) > 700
    assert failures(native) == {}


def test_the_manual_lists_the_native_operators():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    table = page.partition("| Kind | Native |")[2].partition("\n\n")[0]
    listed = re.findall(r"\| ([\w, ]+) \|$", table, re.MULTILINE)
    assert set(", ".join(listed).split(", ")) == OPERATORS.keys()


@pytest.mark.slow
def test_nearly_all_of_the_suite_passes(cases):
    failed = failures(cases)
    print(f"\n{len(cases) - len(failed)} of {len(cases)} cases pass", *failed.items(), sep="\n")
    assert len(failed) < 0.01 * len(cases)
