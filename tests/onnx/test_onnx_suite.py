"""ONNX's own backend suite. `pytest -s` on this file prints the counts."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from cpudispatch.onnx import backend
from cpudispatch.onnx.operators import OPERATORS

# These expect the very numbers that the suite drew. They may pass by chance.
RANDOM = {f"test_bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")}
KNOWN_FAILURES = {
    "test_loop16_seq_none",  # the runner cannot compare a sequence that holds a scalar
    "test_gradient_of_add",  # training
    "test_gradient_of_add_and_mul",
    # These spell out a log-softmax, and expect more digits than that formula has.
    *(
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}"
        for dtype in ("float32", "float64")
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    ),
}


def load_cases(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making the expected results overflows on purpose
        return [case if case.model else from_files(case) for case in load_model_tests(kind=kind)]


def from_files(case):
    def read(folder, role, declared):
        values = []
        for path, value in zip(sorted(folder.glob(f"{role}_*.pb")), declared, strict=False):
            Runner._load_proto(None, str(path), values, value.type)
        return values

    model = onnx.load(Path(case.model_dir, "model.onnx"))
    data_sets = [
        (read(folder, "input", model.graph.input), read(folder, "output", model.graph.output))
        for folder in Path(case.model_dir).glob("test_data_set*")
    ]
    return replace(case, model=model, data_sets=data_sets)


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


def is_native(case):
    return [node.op_type in OPERATORS for node in case.model.graph.node] == [True]


@pytest.mark.parametrize(("kind", "at_least"), [("node", 1500), ("simple", 20)])
def test_only_the_known_cases_fail(kind, at_least):
    cases = load_cases(kind)
    failed, names = failures(cases), {case.name for case in cases}
    native = {case.name for case in cases if is_native(case)}
    print(f"\n{len(cases) - len(failed)} of {len(cases)} pass; {len(native)} are of one native operator")
    assert len(cases) >= at_least
    assert {name: why for name, why in failed.items() if name not in KNOWN_FAILURES | RANDOM} == {}
    assert names & KNOWN_FAILURES <= failed.keys(), "a case passes now, so take it off the list"
    assert not native & failed.keys()


def with_defaults_spelt_out(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,) = model.graph.node
    declared = onnx.defs.get_schema(node.op_type, model.opset_import[0].version).attributes
    missing = declared.keys() - {attribute.name for attribute in node.attribute}
    node.attribute.extend(
        declared[name].default_value for name in missing if declared[name].default_value.name
    )
    return replace(case, model=model)


def test_no_native_operator_overlooks_an_attribute_of_its_schema():
    """It would refuse the node."""
    cases = [with_defaults_spelt_out(case) for case in load_cases("node") if is_native(case)]
    forms = {}
    for case in cases:
        (node,) = case.model.graph.node
        words = frozenset(attribute.s for attribute in node.attribute)
        forms.setdefault((node.op_type, words, len(node.input), len(node.attribute)), case)
    assert failures(forms.values()) == {}


def test_the_manual_lists_the_native_operators():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    listed = set()
    for heading, domain in (("Native", ""), ("In ONNX Runtime's `com.microsoft`", "com.microsoft.")):
        table = page.partition(f"| Kind | {heading} |")[2].partition("\n\n")[0]
        rows = re.findall(r"\| ([\w, ]+) \|$", table, re.MULTILINE)
        listed |= {domain + name for name in ", ".join(rows).split(", ")}
    assert listed == {name for name in OPERATORS if not name.startswith("cpudispatch.")}
