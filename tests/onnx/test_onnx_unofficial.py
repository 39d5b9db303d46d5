"""What ONNX Runtime runs beyond today's specification, and refusals that must be ours."""

import os

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper
from onnx_support import Sketch, assert_close, parse, peer

import cpudispatch as cd
from cpudispatch.onnx import ModelError

SCALE = np.float32([1, 2, 3, 4, 5, 6])
RETIRED = [
    ("Affine", (), {"alpha": 2.0, "beta": -1.0}),
    ("Scale", (), {"scale": 3.0}),
    ("ScaledTanh", (), {"alpha": 2.0, "beta": 0.5}),
    ("ParametricSoftplus", (), {"alpha": 2.0, "beta": 100.0}),
    ("ImageScaler", (), {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    ("Crop", (), {"border": [1, 2, 3, 1]}),
    ("Crop", (), {"border": [1, 2, 0, 0], "scale": [2, 4]}),
    ("DynamicSlice", ([1, -4], [99, -1], [3, 2]), {}),
    ("ThresholdedRelu", (), {"alpha": 0.5}),
    ("MeanVarianceNormalization", (), {}),
    ("MeanVarianceNormalization", (), {"across_channels": 1, "normalize_variance": 0}),
    ("LayerNormalization", (SCALE, SCALE), {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", (SCALE,), {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", (SCALE,), {"outputs": 2}),
    (
        "MaxRoiPool",
        (np.float32([[1, 0, 1, 9, 7], [0, -5, 3, 30, 3]]),),
        {"pooled_shape": [2, 3], "spatial_scale": 0.5},
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), RETIRED, ids=[case[0] for case in RETIRED])
def test_operators_of_old_models(operator, inputs, attributes):
    s = Sketch(opset=8)
    found = s.node(operator, s.input(s.normal(2, 3, 5, 6)), *inputs, **attributes)
    s.check(*([found] if isinstance(found, str) else found), native=False)


@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_early_layer_norms_are_native(operator):
    s = Sketch(opset=14)
    s.check(s.node(operator, s.input(s.normal(4, 6)), SCALE))


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_of_opset_8(lengths):
    model = parse(
        f"""(float[2, 3] start, float[2, 4, 3] x) => (last, all) {{
            last, all = Scan <num_scan_inputs = 1, directions = [1], body = step (float[3] a, float[3] b)
                => (float[3] c, float[3] d) {{ c = Add(a, b) d = Neg(c) }}> ({lengths}, start, x) }}""",
        opset=8,
        lengths=[4, 2],
    )
    feed = {"start": np.ones((2, 3), "f4"), "x": np.arange(24, dtype="f4").reshape(2, 4, 3)}
    assert_close(cd.load(model).run(None, feed), peer(model).run(None, feed))


@pytest.mark.parametrize("operator", ["ReduceLogSum", "ReduceLogSumExp"])
def test_logarithms_of_integer_sums(operator):
    s = Sketch(opset=13)
    s.check(s.node(operator, s.input(np.int32([[1, 2], [90, 500]])), axes=[1]), native=False)


def test_multinomial_draws_by_the_logits():
    model = cd.load(parse("(float[1, 3] x) => (y) {y = Multinomial <sample_size = 4000, seed = 1.0> (x)}"))
    first, second = (model.run(None, {"x": [[0, -np.inf, np.log(3)]]})[0] for _ in range(2))
    assert first.dtype == np.int32 and (first != second).any()
    assert np.bincount(first[0]) / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.03)


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",
        "y = StringConcat(x, x)",
        'y = StringNormalizer <case_change_action = "UPPER", locale = "C"> (x)',
        "y, n = StringSplit(x)",
        'y = Constant <value_strings = ["a", "bc"]> ()',
        'y = Constant <value = string[1] {"a"}> ()',
        "n = Shape(x) y = Cast <to = 8> (n)",
        "n = Constant <value_int = 1> () y = Gather(x, n)",
    ],
)
def test_strings_leave_as_objects(body):
    model, feed = parse(f"(string[2] x) => (y) {{{body}}}", opset=20), {"x": np.array(["a b", "c"])}
    results = cd.load(model).run(None, feed)
    assert_close(results, peer(model).run(None, feed))
    assert {type(text) for text in results[0].flat} == {str}


def test_external_data_may_be_a_hard_link_but_not_cut_short(tmp_path):
    model = parse("(float[6] x) => (y) {y = Add(x, w)}", w=SCALE)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    os.link(tmp_path / "w", tmp_path / "store")
    assert_close(cd.load(tmp_path / "m.onnx").run(None, {"x": SCALE}), [2 * SCALE])
    os.truncate(tmp_path / "w", 20)
    with pytest.raises(ModelError, match="'w' is truncated"):
        cd.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("place", ["input", "output", "initializer"])
def test_an_unknown_type_is_named(place):
    model = parse("(float[6] x) => (float[6] y) {y = Add(x, w)}", w=SCALE)
    if place == "initializer":
        model.graph.initializer[0].data_type = 99
    else:
        getattr(model.graph, place)[0].type.tensor_type.elem_type = 99
    with pytest.raises(ModelError, match="unknown type of element 99"):
        cd.load(model)


def nested_ifs(depth):
    model = parse("(bool c, float[6] x) => (float[6] y) {y = Identity(x)}")
    graph = model.graph
    for level in range(depth):
        leaf = onnx.parser.parse_graph(f"g () => (float[6] v{level}) {{v{level} = Identity(x)}}")
        graph.node[0].CopyFrom(helper.make_node("If", ["c"], graph.node[0].output, else_branch=leaf))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.CopyFrom(leaf)
    return model


def test_the_limit_of_nesting():
    assert_close(cd.load(nested_ifs(30).SerializeToString()).run(None, {"c": np.True_, "x": SCALE}), [SCALE])
    for model in (nested_ifs(31), nested_ifs(400), nested_ifs(40).SerializeToString()):
        with pytest.raises(ModelError, match="at most 30 deep"):
            cd.load(model)


def test_the_limit_of_inputs_and_outputs():
    declared = [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [1]) for i in range(8188)]
    model = parse("() => (y) {y = Neg(x0)}")
    model.graph.input.extend(declared)
    with pytest.raises(cd.UnsupportedError, match="8188 inputs and outputs"):
        cd.load(model)
