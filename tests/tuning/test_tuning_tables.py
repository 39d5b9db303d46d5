"""Shipped tables: how they are made and found, and that those in the package are valid."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import cpudispatch as cd
from cpudispatch.dispatch import table_making
from cpudispatch.dispatch.registry import families
from cpudispatch.problem.descriptor import parse_key
from cpudispatch.tuning import files, shipped

PACKAGE_FOLDER = shipped.FOLDER


def layer(batch, **options):
    return cd.ConvNode((batch, 8, 8, 16), (16, 16, 1, 1), channels_last=True, **options)


@pytest.fixture
def table():
    """This machine's table, with one entry for batches of 2 to 8."""
    (node,) = table_making.missing([layer(2), layer(8, activation="relu")], None)
    assert table_making.add_to_table(node, 0.1, True, None).after.source == "table"
    return shipped.path_for(cd.detect_cpu().hw_id)


def test_an_entry_serves_its_bucket_and_any_epilogue(table, monkeypatch):
    sources = [
        cd.select_impl(layer(batch, activation="gelu", residual=True)).source for batch in (1, 2, 8, 9)
    ]
    assert sources == ["estimate", "table", "table", "estimate"]
    assert table_making.missing([layer(3), layer(1)], None) == [layer(1)]
    cd.tune(layer(2), budget=0.05)
    assert cd.select_impl(layer(2)).source == "tuned"
    monkeypatch.setenv("CPUDISPATCH_TUNING", "off")
    assert cd.select_impl(layer(8)).source == "estimate"


def test_buckets():
    assert [shipped.bucket(batch) for batch in (1, 2, 8, 9, 16, 17, 999)] == [1, 4, 4, 12, 12, 32, 32]


def test_an_alias_shares_a_table_and_is_marked(table):
    hw_id = cd.detect_cpu().hw_id
    table.with_name("Relative-1-1.json").write_text(table.read_text().replace(hw_id, "Relative-1-1"))
    table.unlink()
    table.with_name("aliases.json").write_text(
        json.dumps({hw_id: {"table": "Relative-1-1", "measured": False}})
    )
    assert cd.select_impl(layer(4)).source == "table"
    assert (shipped.table_for(hw_id).measured, shipped.table_for("Relative-1-1").measured) == (False, True)
    assert shipped.table_for("Unknown-1-1") is None


def test_a_table_loads_once_under_threads(table):
    with ThreadPoolExecutor(8) as pool:
        loaded = list(pool.map(shipped.table_for, [table.stem] * 32))
    assert len(set(map(id, loaded))) == 1 and loaded[0].entries


def test_the_tables_in_the_package_are_valid():
    aliases = json.loads((PACKAGE_FOLDER / "aliases.json").read_text())
    assert all(alias["measured"] is False and alias["table"] not in aliases for alias in aliases.values())
    by_name = {family.name: family for family in reversed(families())}  # the first of a name
    for path in set(PACKAGE_FOLDER.glob("*.json")) - {PACKAGE_FOLDER / "aliases.json"}:
        assert path.stem not in aliases
        for key, entry in files.read(path).entries.items():
            node = parse_key(key.node)
            assert key.hw_id == path.stem and shipped.representative(node) == node
            plan = by_name[entry["family"]].plan_type(**entry["plan"])
            assert plan.fault() is None and entry["plan"].items() <= dataclasses.asdict(plan).items()
