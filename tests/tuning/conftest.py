import pytest

from cpudispatch.base import remembered
from cpudispatch.tuning import shipped


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Each test has a store of its own, and a folder of tables that starts with no table."""
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(path))
    monkeypatch.setenv("CPUDISPATCH_TUNING", "use")
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/aliases.json").write_text("{}")
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "tables")
    monkeypatch.setattr(shipped, "_tables", {})
    remembered.invalidate()
    yield path
    remembered.invalidate()
