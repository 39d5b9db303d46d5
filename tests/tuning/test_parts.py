"""The choices for the parts of a decomposition are shown, searched and stored like any other."""

import json
from dataclasses import replace

import pytest

import cpudispatch as cd
from cpudispatch import testing
from cpudispatch.dispatch.ranking import Ranking
from cpudispatch.dispatch.search import Outcome, Search
from cpudispatch.dispatch.tuner import entry_for
from cpudispatch.tuning.lookup import key_for

NODE = cd.ConvTransposeNode((1, 6, 7, 16), (16, 16, 3, 3), 2, 1, channels_last=True)


def stored(impl, path, monkeypatch, **plan):
    entry = entry_for(key_for(NODE, impl.target), Outcome(impl, impl, 1, 1, 1, ()))
    entry["plan"] |= plan
    path.write_text(json.dumps({"version": 1, "entries": [entry]}))
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(path))
    return cd.explain(NODE)


def test_explain_shows_each_part():
    shapes = [note.split()[2] for note in cd.explain(NODE).notes[1:]]
    assert sorted(shapes) == ["1x1", "1x2", "2x1", "2x2"]


def test_the_tuner_is_offered_other_plans_for_parts_and_can_store_one(tmp_path, monkeypatch):
    best = cd.select_impl(NODE)
    offered = [impl for group in Search(Ranking(NODE, None), best, 1, False)._plans() for impl in group]
    other = next(impl for impl in offered if impl.name == best.name and impl.plan.parts.count(";") == 3)
    explanation = stored(other, tmp_path / "parts.json", monkeypatch)
    assert explanation.ranking[0] == replace(other, source="tuned")
    assert all(entry in explanation for entry in other.plan.parts.split("; "))
    testing.check(explanation.ranking[0])


@pytest.mark.parametrize(
    "parts", [7, "2x2", "2x2 direct: rows=1", "2x2 winograd: rows=1", "2x2 direct: a=1b=2"]
)
def test_parts_that_do_not_fit_are_not_used(parts, tmp_path, monkeypatch):
    explanation = stored(cd.select_impl(NODE), tmp_path / "parts.json", monkeypatch, parts=parts)
    assert explanation.ranking[0].source == "estimate"
    assert "its plan does not fit" in explanation.notes[-1]
