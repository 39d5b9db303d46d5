"""The domain ai.onnx.ml, against ONNX Runtime."""

import itertools

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_support import assert_close, peer

import cpudispatch as cd
from cpudispatch.onnx import ModelError

RANDOM = np.random.default_rng(0)
X = np.round(RANDOM.standard_normal((40, 4)), 1).astype(np.float32)
WORDS = np.array([["b", "é"], ["z", "a"]], object)
LABELS = [["no", "yes"], [7, 3], ["c", "a", "b"], [4, 1, 9, 2]]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def floats(count):
    return RANDOM.standard_normal(count).tolist()


def labelled(labels, ints="int64s"):
    return {f"classlabels_{'strings' if isinstance(labels[0], str) else ints}": labels}


def single(operator, *inputs, outputs=1, version=3, kind=None, **attributes):
    """A model of one node, and its feed."""
    feed = {f"x{place}": value for place, value in enumerate(inputs)}
    names = [f"y{place}" for place in range(outputs)]
    declared = [
        helper.make_value_info(name, kind)
        if kind
        else helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feed.items()
    ]
    node = helper.make_node(operator, feed, names, domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph([node], "g", declared, list(map(helper.make_empty_tensor_value_info, names)))
    opsets = [helper.make_opsetid("ai.onnx.ml", version), helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feed


def check(*arguments, tolerance=2e-5, **options):
    model, feed = single(*arguments, **options)
    assert_close(cd.load(model).run(None, feed), peer(model).run(None, feed), tolerance)


def trees(voter, targets, weights=floats, modes=MODES):
    """Five full trees of depth three, and one that is only a leaf."""
    nodes, votes = [], []
    for tree, branches in enumerate([7] * 5 + [0]):
        for node in range(branches):
            test = RANDOM.choice(modes), RANDOM.integers(4), float(RANDOM.choice(X[0])), RANDOM.integers(2)
            nodes.append((tree, node, 2 * node + 1, 2 * node + 2, *test))
        for node in range(branches, 2 * branches + 1):
            nodes.append((tree, node, 0, 0, "LEAF", 0, 0.0, 0))
            votes += [(tree, node, target, *weights(1)) for target in targets]
    names = "treeids nodeids truenodeids falsenodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in names.split()]
    names += [f"{voter}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
def test_tree_regressor(aggregate, targets):
    x = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)
    options = {"n_targets": targets, "aggregate_function": aggregate, "base_values": floats(targets)}
    check("TreeEnsembleRegressor", x, **trees("target", range(targets)), **options)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_tree_classifier(transform, dtype):
    forest = trees("class", range(3)) | labelled(LABELS[2])
    check("TreeEnsembleClassifier", X.astype(dtype), outputs=2, post_transform=transform, **forest)


@pytest.mark.parametrize("labels", LABELS[:2])
@pytest.mark.parametrize("is_boosted", [False, True])
def test_binary_trees_have_one_score(labels, is_boosted):
    forest = trees("class", [0], floats if is_boosted else lambda n: RANDOM.random(n) / 6, MODES[:1])
    options = {"post_transform": "LOGISTIC", "base_values": [0.3]} if is_boosted else {}
    check("TreeEnsembleClassifier", X, outputs=2, **forest, **labelled(labels), **options)


@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble_with_sets(aggregate):
    check(
        "TreeEnsemble",
        np.float64([[1, 0], [3, 5], [2, np.nan], [2, 7], [4, 1], [np.nan, 9]]),
        version=5,
        n_targets=2,
        aggregate_function=aggregate,
        tree_roots=[0, 2],
        nodes_modes=numpy_helper.from_array(np.uint8([6, 0, 6])),
        nodes_featureids=[0, 1, 1],
        nodes_splits=numpy_helper.from_array(np.float64([0, 2, 0])),
        nodes_missing_value_tracks_true=[0, 1, 0],
        nodes_truenodeids=[0, 1, 3],
        nodes_trueleafs=[1, 1, 1],
        nodes_falsenodeids=[1, 2, 4],
        nodes_falseleafs=[0, 1, 1],
        membership_values=numpy_helper.from_array(np.float64([1, 3, np.nan, 7, 1, np.nan])),
        leaf_targetids=[0, 1, 0, 0, 1],
        leaf_weights=numpy_helper.from_array(np.float64([1, 10, 100, -5, 0.5])),
    )


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("nodes_truenodeids", 0, "leads back"),
        ("nodes_truenodeids", 99, "do not have"),
        ("target_ids", 5, "target"),
        ("nodes_modes", "BRANCH", "mode"),
        ("nodes_featureids", 4, "5 features"),
    ],
)
def test_damaged_trees_are_refused(name, value, cause):
    forest = trees("target", [0])
    forest[name] = (value, *forest[name][1:])
    model, feed = single("TreeEnsembleRegressor", X, n_targets=1, **forest)
    with pytest.raises(ModelError, match=cause):
        cd.load(model).run(None, feed)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_linear_classifier(labels, transform):
    options = {"coefficients": floats(4 * len(labels)), "intercepts": floats(len(labels))}
    check("LinearClassifier", X, outputs=2, post_transform=transform, **options, **labelled(labels, "ints"))


def test_linear_classifier_with_one_score():
    options = {"coefficients": floats(4), "intercepts": [0.1], "classlabels_ints": [5, 8]}
    check("LinearClassifier", X, outputs=2, **options)


def test_linear_regressor():
    check("LinearRegressor", X, coefficients=floats(8), intercepts=floats(2), targets=2)
    model, feed = single(
        "LinearRegressor", np.float32([[0.975]]), coefficients=[1.0], post_transform="PROBIT"
    )
    assert cd.load(model).run(None, feed)[0].item() == pytest.approx(1.959964)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    for labels, has_probabilities in itertools.product(LABELS, [False, True]):
        counts = [2, 3, 1, 2][: len(labels)]
        pairs = len(labels) * (len(labels) - 1) // 2
        options = {"prob_a": floats(pairs), "prob_b": floats(pairs)} if has_probabilities else {}
        options |= {"support_vectors": floats(4 * sum(counts)), "vectors_per_class": counts}
        options |= {"coefficients": floats((len(labels) - 1) * sum(counts)), "rho": floats(pairs)}
        check("SVMClassifier", X, outputs=2, tolerance=1e-4, **shared, **options, **labelled(labels, "ints"))
    for one_class in (0, 1):
        options = {"support_vectors": floats(12), "coefficients": floats(3), "rho": [0.1], "n_supports": 3}
        check("SVMRegressor", X, one_class=one_class, **shared, **options)


def test_machines_without_support_vectors():
    shared = {"rho": [0.2], "kernel_params": [0.0] * 3}
    check("SVMRegressor", X, coefficients=floats(4), n_supports=0, **shared)
    check("SVMClassifier", X, outputs=2, coefficients=floats(12), classlabels_ints=[3, 2, 1], **shared)


CODES = np.int64([[1, 5], [0, 1]])
WITH_NAN = np.float32([[1, np.nan], [np.nan, 2]])
FEATURES = [
    ("ArrayFeatureExtractor", (X, np.int64([[3], [0]])), {}),
    ("ArrayFeatureExtractor", (WORDS[0], np.int64([1, 1, 0])), {}),
    ("Binarizer", (X,), {"threshold": 0.5}),
    ("Scaler", (X,), {"offset": floats(4), "scale": floats(4)}),
    ("Scaler", (CODES,), {"offset": [0.5], "scale": [3.0]}),
    ("Imputer", (WITH_NAN,), {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan}),
    ("Imputer", (CODES,), {"imputed_value_int64s": [9], "replaced_value_int64": 1}),
    *[("Normalizer", (np.vstack([X, 0 * X[:1]]),), {"norm": norm}) for norm in ("MAX", "L1", "L2")],
    ("FeatureVectorizer", (X, X[:, :2].copy()), {"inputdimensions": [3, 4]}),
    ("OneHotEncoder", (WORDS,), {"cats_strings": ["a", "é", "b"]}),
    ("OneHotEncoder", (X,), {"cats_int64s": [1, 0, -1]}),
    *[
        ("CategoryMapper", (x,), {"cats_strings": ["é", "b"], "cats_int64s": [5, 1], "default_int64": -3})
        for x in (WORDS, CODES)
    ],
    *[("LabelEncoder", (x,), {"classes_strings": ["a", "b"], "version": 1}) for x in (WORDS, CODES)],
    ("LabelEncoder", (WORDS,), {"keys_strings": ["a", "é"], "values_floats": [1.5, 2.5]}),
    ("LabelEncoder", (CODES,), {"keys_int64s": [5], "values_strings": ["five"], "default_string": "?"}),
    ("LabelEncoder", (WITH_NAN,), {"keys_floats": [np.nan, 2.0], "values_int64s": [4, 6], "version": 4}),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), FEATURES, ids=[case[0] for case in FEATURES])
def test_features(operator, inputs, options):
    check(operator, *inputs, **options)


VOCABULARY, SPARSE = {"string_vocabulary": ["a", "b"]}, {"map_form": "SPARSE", "max_map": 3}


@pytest.mark.parametrize(
    ("operator", "given", "element", "options", "expected"),
    [
        ("DictVectorizer", {"b": 1.5, "q": 2.0}, "FLOAT", VOCABULARY, np.float32([0, 1.5])),
        ("DictVectorizer", {"a": 0.1}, "DOUBLE", VOCABULARY, np.float64([0.1, 0])),
        ("DictVectorizer", {"a": 2**60 + 1}, "INT64", VOCABULARY, np.int64([2**60 + 1, 0])),
        ("DictVectorizer", {3: "x"}, "STRING", {"int64_vocabulary": [1, 3]}, np.array(["", "x"], object)),
        ("CastMap", {3: 1.5, 1: -2.5}, "FLOAT", {"cast_to": "TO_INT64"}, np.int64([-2, 1])),
        ("CastMap", {1: 2.0}, "FLOAT", {"cast_to": "TO_STRING"}, np.array(["2.000000"], object)),
        ("CastMap", {2: "1.5"}, "STRING", SPARSE, np.float32([0, 0, 1.5])),
    ],
)
def test_maps_as_inputs(operator, given, element, options, expected):
    key = TensorProto.STRING if isinstance(next(iter(given)), str) else TensorProto.INT64
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(getattr(TensorProto, element), []))
    model = cd.load(single(operator, given, kind=kind, **options)[0])
    assert_close(model.run(None, {"x0": given}), [expected[None]], tolerance=0)
    with pytest.raises(TypeError, match="x0.*map"):
        model.run(None, {"x0": X})


def test_a_classifier_as_scikit_learn_s_converter_writes_it():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[n, 4] x) => (string[n] label, seq(map(string, float)) chances) {
            half = Constant <value_float = 0.5> ()
            scaled = Mul(x, half)
            found, scores = ai.onnx.ml.LinearClassifier <
                coefficients = [1.0, 0.0, 2.0, 0.0, 0.0, 1.0, 0.0, 2.0], intercepts = [0.01, 0.0],
                classlabels_strings = ["yes", "no"]> (scaled)
            label = Identity(found)
            shares = Softmax(scores)
            chances = ai.onnx.ml.ZipMap <classlabels_strings = ["yes", "no"]> (shares)
        }""")
    ours, theirs = cd.load(model), peer(model)
    assert [y.type for y in ours.get_outputs()] == [y.type for y in theirs.get_outputs()]
    for x in (X, X[:1]):
        (labels, chances), expected = (session.run(None, {"x": x}) for session in (ours, theirs))
        assert_close([labels], expected[:1])
        assert chances == [pytest.approx(row, abs=1e-6) for row in expected[1]]
        assert list(chances[0]) == list(expected[1][0]) and type(chances[0]["no"]) is float
