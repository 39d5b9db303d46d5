"""The cache of generated code only saves time: whatever happens to it, results are right."""

import os
import shutil

import numpy as np
import pytest
from samples import finish, prepare_all, run_alone, start_python

from cpudispatch.compile import cache, compiler
from cpudispatch.machine.isa import ISAS

# A patch could change the keys, so this only listens.
LIST_OBJECTS = """
import sys
sys.addaudithook(lambda event, given: event == "open" and str(given[0]).endswith(".o") and print(given[0]))
import samples
samples.prepare_all()
"""


@pytest.fixture(scope="module")
def objects():
    """For each object that the samples need: whether it is a driver or Numba's, which compile slowly."""
    names = map(os.path.basename, finish(start_python(LIST_OBJECTS)).splitlines())
    return {name: "_uni_" in name or name.startswith(("gemm_", "pack_")) for name in names}


@pytest.fixture
def kernels(objects, tmp_path, monkeypatch):
    """Some kernels' files in a copy of the cache. Its drivers are left alone, since they compile slowly."""
    folder = tmp_path / "objects"
    folder.mkdir()
    for name in objects:
        shutil.copy(cache.folder() / name, folder)
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path))
    return [folder / name for name, is_driver in objects.items() if not is_driver][::5]


def test_damaged_objects_are_generated_again(kernels):
    rng = np.random.default_rng(0)
    for index, path in enumerate(kernels):
        content = bytearray(path.read_bytes())
        at = rng.integers(len(content))
        content[at] ^= 1 << rng.integers(8)
        other = kernels[(index + 1) % len(kernels)].read_bytes()
        path.write_bytes([content, content[:at], b"", other][index % 4])
    assert not any(cache.read(path.stem) for path in kernels)
    run_alone(prepare_all)
    assert all(cache.read(path.stem) for path in kernels)


def test_every_truncation_and_every_flipped_bit_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path))
    cache.write("name", b"machine code")
    assert cache.read("name") == b"machine code"
    path = cache.folder() / "name.o"
    whole = path.read_bytes()
    flips = [(int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)) for bit in range(8 * len(whole))]
    for damaged in [*flips, *(whole[:end] for end in range(len(whole))), whole + b"\0"]:
        path.write_bytes(damaged)
        assert cache.read("name") is None


ON_A_FULL_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
import samples
samples.prepare_all()
"""


def test_a_full_disk_leaves_no_pieces(kernels):
    for path in kernels[::3]:
        path.unlink()
    before = sorted(cache.folder().iterdir())
    finish(start_python(ON_A_FULL_DISK, PYTHONDONTWRITEBYTECODE="1"))
    assert sorted(cache.folder().iterdir()) == before


def test_a_cache_that_cannot_be_written(kernels):
    # Permissions do not stop root, but a folder in a file's place does.
    for path in kernels[::3]:
        path.unlink()
        path.mkdir()
    cache.folder().chmod(0o555)
    try:
        run_alone(prepare_all)
    finally:
        cache.folder().chmod(0o755)


def test_a_cache_folder_that_cannot_exist(monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", os.path.join(os.devnull, "cache"))
    assert compiler.Generator(lambda k: k.arguments(0, 0))(ISAS["uni"], "float32").address
    assert cache.usage() == (0, 0)


def test_two_processes_fill_the_cache_at_once(kernels):
    for path in kernels[::2]:
        path.unlink()
    for process in [start_python("import samples; samples.prepare_all()") for _ in range(2)]:
        finish(process)
    assert all(cache.read(path.stem) for path in kernels)
    assert not list(cache.folder().glob("*.part"))


def test_the_cache_stays_near_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    for index in range(2000):
        cache.write(f"kernel_{index}", bytes(100))
    assert cache.usage()[0] < 500
