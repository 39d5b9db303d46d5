"""The cache key covers every file that could shape the code."""

from pathlib import Path

import pytest

import cpudispatch as cd
from cpudispatch.codegen import sources


def digest(path):
    sources.file_digest.cache_clear()
    sources._read.cache_clear()
    return sources.file_digest(path)


@pytest.mark.parametrize(
    "statement",
    [
        "from ..tiles import ROWS",
        "from ..tiles import *",
        "from .. import tiles",
        "from ..tiles.sizes import ROWS as rows",
        "from ..tiles import (  # the rows (and more)\n    sizes,\n)",
        "from .. import unrelated_name, \\\n    tiles",
        "from . import ROWS",
        "def write():\n    from ..tiles import sizes",
        "from kit.tiles import ROWS",
        "import os, kit.tiles.sizes as sizes",
    ],
)
def test_an_edit_changes_the_key_however_it_is_imported(tmp_path, statement):
    files = {
        "kit/__init__.py": "",
        "kit/other.py": "",
        "kit/tiles/__init__.py": "from .sizes import ROWS",
        "kit/tiles/sizes.py": "ROWS = 4",
        "kit/conv/__init__.py": "from ..tiles import ROWS",
        "kit/conv/kernel.py": statement,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    kernel = tmp_path / "kit/conv/kernel.py"
    before = digest(kernel)
    (tmp_path / "kit/other.py").write_text("ROWS = 6")
    assert digest(kernel) == before
    (tmp_path / "kit/tiles/sizes.py").write_text("ROWS = 6")
    assert digest(kernel) != before


def test_a_script_covers_its_neighbours_and_the_package(tmp_path):
    script, neighbour = tmp_path / "kernel.py", tmp_path / "sizes.py"
    script.write_text("import numpy\nimport sizes\nfrom cpudispatch.codegen import functions")
    neighbour.write_text("ROWS = 4")
    before = digest(script)
    neighbour.write_text("ROWS = 6")
    assert digest(script) != before
    reached = {path for path in sources._read(script)[1] if path.is_file()}
    codegen = Path(cd.__file__).with_name("codegen")
    assert reached == {neighbour, codegen / "__init__.py", codegen / "functions.py"}
