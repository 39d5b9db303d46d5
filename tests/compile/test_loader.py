"""Objects that are loaded without LLVM."""

import ctypes
import gc
import weakref

import pytest

from cpudispatch.compile import compiler, loader
from cpudispatch.compile.identity import cpu_identity
from cpudispatch.machine.cpu import detect_cpu
from cpudispatch.machine.isa import IS_X86_LINUX, ISAS

pytestmark = pytest.mark.skipif(not IS_X86_LINUX, reason="LLVM loads all code here")

# A table of addresses of constants, of which one must be aligned.
TABLES = """
@a = private constant [3 x i8] c"xyz"
@b = private constant [2 x i64] [i64 7, i64 11], align 256
@table = private constant [2 x ptr] [ptr @a, ptr getelementptr (i64, ptr @b, i64 1)]
define ptr @f(i64 %i) nounwind {
  %at = getelementptr ptr, ptr @table, i64 %i
  %found = load ptr, ptr %at
  ret ptr %found
}"""
COUNTER = """
@count = private global i64 0
define i64 @counter() nounwind {
  %before = atomicrmw add ptr @count, i64 1 monotonic
  ret i64 %before
}"""


def protection_of(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1]


def test_constants_are_found_and_nothing_is_writable():
    address, pages = loader.load(compiler._emit(TABLES, ISAS["uni"]), "f")
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(address)
    assert ctypes.string_at(function(0), 3) == b"xyz"
    assert ctypes.c_int64.from_address(function(1)).value == 11 and function(1) % 256 == 8
    assert protection_of(address) == protection_of(function(1)) == "r-xp"
    watched = weakref.ref(pages)
    del pages
    gc.collect()
    assert watched() is None and protection_of(address) != "r-xp"


def test_llvm_loads_an_object_with_variables():
    assert loader.load(compiler._emit(COUNTER, ISAS["uni"]), "counter") is None
    code = compiler.build(COUNTER, ISAS["uni"], "counter", is_kept=False)
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)() for _ in range(3)] == [0, 1, 2]


def test_the_identity_shows_what_llvm_detects():
    (hw_id, words, _), cpu = cpu_identity(), detect_cpu()
    assert hw_id == cpu.hw_id and bool(words[0][0] >> 20 & 1) == ("sse4.2" in cpu.features)
    if "avx2" in cpu.features:
        assert words[2][1] >> 5 & 1 and words[-1][1] >= 832  # the saved state has room for the upper halves
