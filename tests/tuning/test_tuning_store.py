"""The user's store: what is kept, what is refused, and that no file can make a result wrong."""

import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.problem.descriptor import node_key, parse_key
from cpudispatch.tuning import files, lookup, store

NODE = cd.ConvNode((1, 9, 9, 8), (8, 8, 3, 3), padding=1, channels_last=True)


def entry_for(impl):
    key = lookup.key_for(impl.node, cd.select_impl(impl.node).target)
    return key._asdict() | {
        "impl": impl.name,
        "family": impl.family.name,
        "plan": dataclasses.asdict(impl.plan),
    }


def second_best():
    with lookup.forced_mode("off"):
        return entry_for(cd.rank_impls(NODE)[1])


def write(path, *entries, encoding="utf-8"):
    path.write_text(json.dumps({"version": 1, "entries": entries}, indent=1), encoding)
    store._stores.pop(path, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_choice_comes_after_priority_and_before_the_estimate(tuning_file, monkeypatch, encoding):
    entry = second_best()
    write(tuning_file, entry, encoding=encoding)
    impl = cd.select_impl(NODE)
    assert (impl.name, impl.source) == (entry["impl"], "tuned")
    assert cd.select_impl(NODE, priority=["ref_any"]).source == "priority"
    monkeypatch.setenv("CPUDISPATCH_TUNING", "off")
    assert cd.select_impl(NODE).source == "estimate"


@pytest.mark.parametrize("other", [{"hw_id": "Other-1-2"}, {"threads": 999}, {"isa": "other"}])
def test_entries_of_other_machines_are_kept_and_not_used(tuning_file, other):
    foreign = second_best() | other | {"comment": "from the fleet"}
    write(tuning_file, foreign)
    assert cd.select_impl(NODE).source == "estimate"
    store.open_store(tuning_file).put(second_best())
    assert foreign in json.loads(tuning_file.read_text())["entries"]
    assert cd.select_impl(NODE).source == "tuned"


def test_a_plan_that_no_longer_fits_stays_and_is_explained(tuning_file):
    entry = second_best()
    entry["plan"] = dict.fromkeys(entry["plan"], 10**9)
    write(tuning_file, entry)
    assert cd.select_impl(NODE).source == "estimate"
    assert "is not used" in str(cd.explain(NODE))
    store.open_store(tuning_file).put(entry | {"threads": 999})
    assert entry in json.loads(tuning_file.read_text())["entries"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 1, "entries": [{"hw', "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "no format version"),
        (b'{"version": 2}', "newer cpudispatch"),
        (b'{"version": 1, "entries": [7]}', "entry 1"),
    ],
    ids=range(6),
)
def test_a_damaged_or_newer_file_warns_once_and_is_never_overwritten(tuning_file, content, cause):
    tuning_file.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert cd.select_impl(NODE).source == "estimate"
        store.open_store(tuning_file).put(second_best())
        assert cd.select_impl(NODE).source == "tuned"
    assert len(caught) == 1
    assert tuning_file.read_bytes() == content


def test_results_outlive_a_file_that_cannot_be_written(tuning_file, monkeypatch):
    tuning_file.touch()
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tuning_file / "below_a_file.json"))
    with pytest.warns(RuntimeWarning, match="cannot be saved"):
        assert cd.tune(NODE, budget=0.1).source == "tuned"
    assert cd.select_impl(NODE).source == "tuned"


def test_a_link_and_the_mode_survive_a_write(tuning_file, tmp_path):
    real = tmp_path / "real.json"
    real.touch(0o640)
    tuning_file.symlink_to(real)
    files.update(tuning_file, [second_best()])
    assert tuning_file.is_symlink()
    assert (len(files.read(real).entries), real.stat().st_mode & 0o777) == (1, 0o640)


WRITER = """
import os, signal, sys
from pathlib import Path
from cpudispatch.tuning import files
if sys.argv[2] == "killed":
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
for threads in range(15):
    entry = dict(hw_id=sys.argv[2], isa="uni", threads=threads, node="", impl="", plan={})
    files.update(Path(sys.argv[1]), [entry])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_writers_at_once_and_a_killed_one_lose_nothing(tuning_file):
    files.update(tuning_file, [second_best()])
    names = ("a", "killed", "b", "c")
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tuning_file, name]) for name in names]
    assert [writer.wait() for writer in writers] == [0, -signal.SIGKILL, 0, 0]
    assert len(files.read(tuning_file).entries) == 1 + 3 * 15


def test_a_file_of_format_version_1_is_understood():
    entries = files.read(Path(__file__).with_name("version_1.json")).entries
    nodes = [
        cd.ConvNode((1, 56, 56, 64), (64, 64, 3, 3), padding=1, channels_last=True, activation="relu"),
        cd.ConvTransposeNode((1, 8, 50), (8, 4, 4), 2, 1, strict=True),
        cd.FullyConnectedNode((1, 512), (1000, 512), weight_dtype="float16"),
        cd.GemmNode(128, 384, 384, transpose_b=True, residual=True, activation=("leaky_relu", 0.1)),
    ]
    assert [key.node for key in entries] == [node_key(node) for node in nodes]
    assert [parse_key(key.node) for key in entries] == nodes


def test_mutated_files_never_give_an_error_or_a_wrong_result(tuning_file):
    rng = random.Random(0)
    x, w = (
        np.random.default_rng(0).integers(-3, 4, s).astype("f4")
        for s in (NODE.input_shape, NODE.weight_shape)
    )
    expected = NODE.reference(x, w)
    with lookup.forced_mode("off"):
        entries = [entry_for(impl) for impl in cd.rank_impls(NODE)[:5]]
    values = [0, 1, 2, 3, 7, 64, -1, 2**31, 2**70, 1.0, float("nan"), True, None, "", "1", [1], {"a": 1}]
    sources = set()
    for _ in range(300):
        entry = json.loads(json.dumps(rng.choice(entries)))
        place = entry["plan"] if entry["plan"] and rng.random() < 0.7 else entry
        place[rng.choice([*place, "extra"])] = rng.choice(values)
        write(tuning_file, entry)
        if rng.random() < 0.2:
            data = bytearray(tuning_file.read_bytes())
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            tuning_file.write_bytes(data)
        with warnings.catch_warnings(action="ignore"):
            impl = cd.select_impl(NODE)
        sources.add(impl.source)
        np.testing.assert_allclose(impl.prepare(w)(x), expected, atol=2e-3, err_msg=str(entry))
    assert sources == {"tuned", "estimate"}
