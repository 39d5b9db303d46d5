"""Code and its key both come from what the process imported, and the key covers all that shapes the code."""

import ctypes
import dataclasses
import functools
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.compile import cache, compiler, keys, vector
from cpudispatch.compile.drivers import Driver, helper, pointer
from cpudispatch.machine.isa import ISAS

HEAD = """
import numpy as np
from cpudispatch.compile.compiler import Generator
from cpudispatch.compile.drivers import Driver, helper, pointer
"""


def result(made, *details):
    """What a driver or a generator writes to its one argument."""
    code, found = (
        made.code if isinstance(made, Driver) else made(ISAS["uni"], "int64", *details),
        ctypes.c_int64(),
    )
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)(ctypes.addressof(found))
    return found.value


def give(k, value):
    k.write(k.index(value), *k.arguments(1, 0))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    forget()


def forget():
    """From now on imports go as in a new process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "kit"]:
        del sys.modules[name]
    importlib.invalidate_caches()


def install(folder, **modules):
    (folder / "kit").mkdir(exist_ok=True)
    for name, text in {"__init__": "", **modules}.items():
        (folder / "kit" / f"{name}.py").write_text(text)


def load():
    return importlib.import_module("kit.main").made


DRIVER = "def f(at):\n    pointer(at, np.int64)[0] = {}\nmade = Driver(f, None)\n"
GENERATOR = "@Generator\ndef made(k):\n    k.write(k.index({}), *k.arguments(1, 0))\n"


@pytest.mark.parametrize("template", [DRIVER, GENERATOR], ids=["driver", "generator"])
@pytest.mark.parametrize("prefix", ["", "def other(at):\n    pointer(at, np.int64)[0] = 3\n"])
def test_a_file_that_changes_under_the_process(folder, template, prefix):
    install(folder, main=HEAD + template.format(1))
    old = load()
    install(folder, main=HEAD + prefix + template.format(2))
    assert result(old) == 1
    forget()
    assert result(load()) == 2
    install(folder, main=HEAD + template.format(1))
    forget()
    assert result(load()) == 1 and cache.usage()[0] == 2


def test_a_source_that_is_not_the_imported_one_is_refused(folder):
    """As when Python takes stale bytecode, because an edit kept the file's size and time."""
    install(folder, main=HEAD + DRIVER.format(2))
    exec(compile(HEAD + DRIVER.format(1), folder / "kit/main.py", "exec"), names := {})
    with pytest.raises(cd.UnsupportedError, match="not what Python imported"):
        result(names["made"])
    assert cache.usage() == (0, 0)


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("from .sizes import ROWS", "ROWS"),
        ("from . import sizes", "sizes.ROWS"),
        ("from . import sizes", "getattr(sizes, 'RO' + 'WS')"),
        ("from .sizes import ROWS", "globals()['ROWS']"),
        ("import kit.sizes", "kit.sizes.ROWS"),
        ("from .sizes import Tile", "Tile().rows"),
        ("from .sizes import rows", "[rows() for _ in 'a'][0]"),
        ("def late():\n    from .sizes import ROWS\n    return ROWS", "late()"),
        ("def late():\n    from . import sizes\n    return sizes.ROWS", "late()"),
        ("def late():\n    import kit.sizes\n    return kit.sizes.ROWS", "late()"),
    ],
)
def test_another_module_counts_as_it_was_imported(folder, statement, value):
    sizes = """
import functools
ROWS = {}
rows = functools.cache(lambda: ROWS)
class Base:
    rows = property(lambda self: ROWS)
class Tile(Base): pass
"""
    install(folder, main=f"{HEAD}{statement}\n{GENERATOR.format(value)}", sizes=sizes.format(1))
    old = load()
    install(folder, sizes=sizes.format(2))
    assert result(old) == (2 if "late" in value else 1)
    for rows in (1, 2, 1):
        install(folder, sizes=sizes.format(rows))
        forget()
        assert result(load()) == rows
    assert cache.usage()[0] == 2


SCALE = 0


def drivers(n):
    @helper
    def by_default(value=n):
        return value

    @helper
    def by_keyword(*, value=(n, "text")):
        return value[0]

    def closure(at):
        pointer(at, np.int64)[0] = n

    def default(at):
        pointer(at, np.int64)[0] = by_default()

    def keyword(at):
        pointer(at, np.int64)[0] = by_keyword()

    def with_a_global(at):
        pointer(at, np.int64)[0] = SCALE

    return [Driver(function, None) for function in (closure, default, keyword, with_a_global)]


def generators(n):
    table, bound = np.zeros(5000, int), functools.partial(give, value=n)
    table[2500] = n  # which `repr` leaves out
    made_up = dataclasses.make_dataclass("Sizes", [], namespace={"rows": n})
    return map(
        compiler.Generator,
        [
            lambda k: give(k, n),
            lambda k, value=n: give(k, value),
            lambda k: give(k, SCALE),
            lambda k: give(k, int(table.sum())),
            lambda k: bound(k),
            lambda k: give(k, made_up.rows),
        ],
    )


@pytest.mark.parametrize("make", [drivers, generators])
def test_closures_defaults_and_globals(make, monkeypatch):
    for n in (1, 2, 1):
        monkeypatch.setitem(globals(), "SCALE", n)
        results = list(map(result, make(n)))
        assert results == [n] * len(results)
    assert cache.usage()[0] == 2 * len(results)


def test_details_count_by_value_and_not_by_their_text():
    @dataclasses.dataclass(frozen=True)
    class Hidden:
        rows: int = dataclasses.field(repr=False)

    generator = compiler.Generator(lambda k, detail: give(k, detail.rows))
    assert [result(generator, Hidden(rows)) for rows in (1, 2)] == [1, 2]


def test_what_cannot_be_described_is_compiled_but_not_stored():
    for n in (1, 2):
        address = ctypes.c_void_p(n)
        assert result(compiler.Generator(lambda k, address=address: give(k, address.value))) == n
    assert cache.usage() == (0, 0)


def test_a_patch_of_the_package_does_not_reach_other_processes(monkeypatch):
    def write(k):
        give(k, 1)

    keys.digest(vector.Builder)
    index = vector.Builder.index
    with monkeypatch.context() as patch:
        patch.setattr(keys, "_summaries", dict(keys._summaries))
        patch.setattr(vector.Builder, "index", lambda k, value: index(k, 2))
        assert result(compiler.Generator(write)) == 2
    assert result(compiler.Generator(write)) == 1


def test_another_build_of_python_shares_no_code(monkeypatch):
    assert str([object.__basicsize__, tuple.__basicsize__])[:-1] in keys.ENVIRONMENT
    before = keys.digest(give)
    monkeypatch.setattr(keys, "ENVIRONMENT", "another")
    assert keys.digest(give) != before


def test_code_is_loaded_by_its_name_alone():
    code = compiler.Generator(lambda k: give(k, 7))(ISAS["uni"], "int64")
    assert result(lambda *_: compiler.load_stored(code.name)) == 7
    cache.prune(0)
    assert compiler.load_stored(code.name) is None


def package_keys():
    """Of each generator and driver, and of the records that generators take as details."""
    found = {}
    for module in pkgutil.walk_packages(cd.__path__, "cpudispatch."):
        text = Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
        if any(word in text for word in ("@Generator", "@task", "Driver(")):
            for name, value in vars(importlib.import_module(module.name)).items():
                is_record = dataclasses.is_dataclass(value) and "@Generator" in text
                is_detail = is_record and any(
                    part in value.__module__ for part in (".tile.", ".ops.", "transforms")
                )
                if is_detail or isinstance(value, Driver | compiler.Generator):
                    found[f"{module.name}.{name}"] = keys.digest(value, afresh=True)
    return found


def in_python(code, *paths):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONHASHSEED": "random"}
    done = subprocess.run([sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_our_own_keys_do_not_depend_on_the_process_or_its_past():
    cd.matmul(np.ones((3, 3), "float32"), np.ones((3, 3), "float32"))
    here = package_keys()
    assert len(here) > 50 and [name for name, key in here.items() if key is None] == []
    paths = Path(__file__).parent, Path(cd.__file__).parents[1]
    assert eval(in_python("import test_keys; print(test_keys.package_keys())", *paths)) == here


def test_a_new_combination_of_flags_changes_no_key():
    before = keys.digest(cd.ImplDescType, afresh=True)
    assert cd.ImplDescType.winograd | cd.ImplDescType.sparse | cd.ImplDescType.acl | cd.ImplDescType.ref
    assert keys.digest(cd.ImplDescType, afresh=True) == before


def test_the_fingerprint_covers_every_file_and_notices_an_upgrade(folder):
    from cpudispatch.compile.sources import fingerprint

    shutil.copytree(cd.__path__[0], folder / "cpudispatch")
    ask = "from cpudispatch.compile.sources import fingerprint; print(fingerprint())"
    upgrade = f"open({str(folder / 'cpudispatch/signal/__init__.py')!r}, 'a').write('#')"
    assert in_python(f"{ask}; {upgrade}; {ask}", folder).split() == [fingerprint(), "None"]
    assert in_python(f"import cpudispatch; {upgrade}; {ask}", folder) == "None"
    assert in_python(ask, folder) not in (fingerprint(), "None")
