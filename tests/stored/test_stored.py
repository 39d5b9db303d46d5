"""What users stored with a release opens and is used, and what they store now names no private place."""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from make import ATTENTION, BIAS, NODES, QUANTIZED, WEIGHTS

import cpudispatch as cd
from cpudispatch.problem.descriptor import parse_key

HERE = Path(__file__).parent
FIRST, SECOND = "354096d", "042d21a"
NODES_OF = {FIRST: {name: NODES[name] for name in NODES if name not in ATTENTION | QUANTIZED}, SECOND: NODES}
ENTRIES = {
    release: json.loads((HERE / release / "tuning.json").read_bytes())["entries"] for release in NODES_OF
}
each_release = pytest.mark.parametrize("release", NODES_OF)


def stored(release, name):
    return pickle.loads((HERE / release / f"{name}.pickle").read_bytes())


@each_release
def test_nodes(release):
    nodes = stored(release, "nodes")
    assert nodes == NODES_OF[release]
    assert [vars(node) for node in nodes.values()] == [vars(NODES[name]) for name in nodes]


@each_release
def test_implementations(release):
    impls = stored(release, "impls")
    by_priority = impls.pop("by_priority")
    assert (by_priority.name, by_priority.source) == ("gemm_blas", "priority")
    assert impls == {name: cd.select_impl(node) for name, node in NODES_OF[release].items()}


@each_release
def test_primitives(release):
    primitives = stored(release, "primitives")
    assert primitives.keys() == NODES_OF[release].keys()
    for name, (run, inputs, keywords, expected) in primitives.items():
        assert run.impl.node == NODES[name]
        tolerance = 1e-5 * np.abs(expected).max() if name in QUANTIZED else 2e-3
        for copy in (run, pickle.loads(pickle.dumps(run))):
            actual = copy(*inputs, **keywords)
            np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=name, strict=True)


@each_release
def test_a_model(release):
    model, feed, expected = stored(release, "model")
    np.testing.assert_array_equal(model.run(None, feed), expected, strict=True)
    assert model.get_modelmeta().producer_name == "make.py"


def test_quantized_weights():
    weights = stored(SECOND, "extras")["weights"]
    assert weights.keys() == WEIGHTS.keys()
    for name, (w, values) in weights.items():
        assert (w.shape, w.format, w.nbytes) == (
            WEIGHTS[name].shape,
            WEIGHTS[name].format,
            WEIGHTS[name].nbytes,
        )
        np.testing.assert_array_equal(w.dequantize(), values, strict=True)


def test_a_model_with_attention_keeps_its_4_bit_weights():
    model, feed, expected = stored(SECOND, "extras")["decoder"]
    assert [node.blocks.bits for node, _ in model.problems() if node.blocks] == [4]
    # The floats are quantized anew, so the results differ by two roundings to 4 bits, of 8% each.
    assert np.linalg.norm(np.subtract(model.run(None, feed), expected)) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("release", "family"),
    sorted({(release, entry["family"]) for release in ENTRIES for entry in ENTRIES[release]}),
)
def test_tuning_entries(release, family, tmp_path, monkeypatch):
    """Each entry is filed under this machine and thread count, and is otherwise as it was stored."""
    monkeypatch.setenv("CPUDISPATCH_TUNING", "use")
    here = {"hw_id": cd.detect_cpu().hw_id, "threads": cd.get_num_threads()}
    entries = [entry | here for entry in ENTRIES[release] if entry["family"] == family]
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"version": 1, "entries": entries}))
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(path))
    rng = np.random.default_rng(0)
    for entry in entries:
        node = parse_key(entry["node"])
        impl = cd.select_impl(node, max_isa="any")
        assert (impl.source, impl.name) == ("tuned", entry["impl"]), cd.explain(node, max_isa="any").notes
        if node in (ATTENTION | QUANTIZED).values():
            name = next(name for name in NODES if NODES[name] == node)
            _, inputs, keywords, expected = stored(release, "primitives")[name]
            run = impl.prepare(WEIGHTS[name], BIAS) if name in QUANTIZED else impl.prepare()
            np.testing.assert_allclose(run(*inputs, **keywords), expected, atol=2e-3 * np.abs(expected).max())
            continue
        given = {
            name: rng.integers(0, 3, shape).astype(dtype)
            for name, (shape, dtype, _, is_optional) in node.inputs.items()
            if not is_optional
        }
        expected = node.reference(**given)
        x, weights = given.pop("x"), given.pop("weights")
        actual = impl.prepare(weights)(x, **given) if node.has_weights else impl.prepare()(x, weights)
        np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=entry["node"], strict=True)


@pytest.mark.parametrize("name", ["nodes", "impls", "primitives", "model", "extras"])
def test_a_new_pickle_names_one_function_and_no_attribute(name):
    words = {
        word
        for _, word, _ in pickletools.genops(pickle.dumps(stored(SECOND, name), 2))
        if isinstance(word, str)
    }
    assert {word for word in words if word.startswith("cpudispatch")} == {"cpudispatch.base.pickles remake"}
    assert not words & {"_identity", "output_shape", "plan", "_runner"}
