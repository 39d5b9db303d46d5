import pytest

from cpudispatch.compile import cache
from cpudispatch.onnx.contents import Contents
from cpudispatch.planning import disk


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    """An empty cache of plans, beside the usual cache of code."""
    (objects := cache.folder()).mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "objects").symlink_to(objects)
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CPUDISPATCH_PLAN_CACHE_MIB")
    yield disk.root()
    disk.finish_writing()


@pytest.fixture
def work(monkeypatch):
    """Grows by "trace" whenever a model's graph is built, and by "plan" for each plan that is made."""
    from cpudispatch.graph.session import TracedGraph

    done, trace, plan = [], Contents.trace, TracedGraph.plan
    monkeypatch.setattr(Contents, "trace", lambda *a: done.append("trace") or trace(*a))
    monkeypatch.setattr(TracedGraph, "plan", lambda *a, **k: done.append("plan") or plan(*a, **k))
    return done
