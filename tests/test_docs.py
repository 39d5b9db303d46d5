"""Every Python block of the manual runs, and so does every example in a docstring."""

import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cpudispatch as cd

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("cpudispatch/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def python_of(page):
    """The page with all lines blanked but those of its Python blocks, so that line numbers stay."""
    parts = re.split(
        r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL
    )
    return "\n".join(
        part.removesuffix("\n") if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts)
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page).strip()], ids=lambda page: page.name
)
def test_page(page, tmp_path):
    # In a process of its own, since examples change settings and register kernels.
    script = tmp_path / "page.py"
    script.write_text(python_of(page), encoding="utf-8")
    variables = {"PYTHONPATH": str(ROOT), "CPUDISPATCH_TUNING_FILE": str(tmp_path / "tuning.json")}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr.replace(str(script), str(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([\w./-]+\.\w+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CPUDISPATCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    results = doctest.testmod(importlib.import_module(name), verbose=False)
    assert results.attempted and not results.failed


@pytest.mark.parametrize(
    "package", [cd, cd.logs, cd.ndimage, cd.onnx, cd.signal], ids=lambda package: package.__name__
)
def test_public_functions_have_examples(package):
    public = {name: getattr(package, name) for name in package.__all__}
    assert not [name for name, value in public.items() if not value.__doc__]
    assert not [
        name for name, value in public.items() if inspect.isfunction(value) and ">>> " not in value.__doc__
    ]
