"""What users stored with a release opens and is used, and what they store now names no private place."""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from make import NODES

import cpudispatch as cd
from cpudispatch.problem.descriptor import parse_key

FOLDER = Path(__file__).with_name("354096d")
ENTRIES = json.loads((FOLDER / "tuning.json").read_bytes())["entries"]


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_nodes():
    nodes = stored("nodes")
    assert nodes == NODES
    assert [vars(node) for node in nodes.values()] == [vars(node) for node in NODES.values()]


def test_implementations():
    impls = stored("impls")
    by_priority = impls.pop("by_priority")
    assert (by_priority.name, by_priority.source) == ("gemm_blas", "priority")
    assert impls == {name: cd.select_impl(node) for name, node in NODES.items()}


def test_primitives():
    primitives = stored("primitives")
    assert primitives.keys() == NODES.keys()
    for name, (run, inputs, keywords, expected) in primitives.items():
        for copy in (run, pickle.loads(pickle.dumps(run))):
            actual = copy(*inputs, **keywords)
            np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=name, strict=True)


def test_a_model():
    model, feed, expected = stored("model")
    np.testing.assert_array_equal(model.run(None, feed), expected, strict=True)
    assert model.get_modelmeta().producer_name == "make.py"


@pytest.mark.parametrize("family", sorted({entry["family"] for entry in ENTRIES}))
def test_tuning_entries(family, tmp_path, monkeypatch):
    """Each entry is filed under this machine and thread count, and is otherwise as it was stored."""
    monkeypatch.setenv("CPUDISPATCH_TUNING", "use")
    here = {"hw_id": cd.detect_cpu().hw_id, "threads": cd.get_num_threads()}
    entries = [entry | here for entry in ENTRIES if entry["family"] == family]
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"version": 1, "entries": entries}))
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(path))
    rng = np.random.default_rng(0)
    for entry in entries:
        node = parse_key(entry["node"])
        impl = cd.select_impl(node, max_isa="any")
        assert (impl.source, impl.name) == ("tuned", entry["impl"]), cd.explain(node, max_isa="any").notes
        given = {
            name: rng.integers(0, 3, shape).astype(dtype)
            for name, (shape, dtype, is_optional) in node.operands.items()
            if not is_optional
        }
        expected = node.reference(**given)
        x, weights = given.pop("x"), given.pop("weights")
        actual = impl.prepare(weights)(x, **given) if node.has_weights else impl.prepare()(x, weights)
        np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=entry["node"], strict=True)


@pytest.mark.parametrize("name", ["nodes", "impls", "primitives", "model"])
def test_a_new_pickle_names_one_function_and_no_attribute(name):
    words = {
        word for _, word, _ in pickletools.genops(pickle.dumps(stored(name), 2)) if isinstance(word, str)
    }
    assert {word for word in words if word.startswith("cpudispatch")} == {"cpudispatch.base.pickles remake"}
    assert not words & {"_identity", "output_shape", "plan", "_runner"}
