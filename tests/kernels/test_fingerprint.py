"""Fingerprints see every change of their regions, and nothing else."""

import numpy as np
import pytest

from cpudispatch.kernels.fingerprint.driver import Fingerprinter
from cpudispatch.machine.cpu import usable_isas

ISAS = [isa.name for isa in usable_isas()]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("size", [1, 5, 63, 64, 65, 257, 1000])
@pytest.mark.parametrize("fill", [0, 255])
def test_each_byte_counts_and_none_outside(isa, size, fill):
    data = np.full(size + 200, fill, np.uint8)
    hasher = Fingerprinter([(0, 0), (data.ctypes.data + 99, size)], isa)
    before = hasher.take()
    for at in range(data.size):
        data[at] ^= 1 << at % 8
        assert hasher.changed(before) == ({1} if 99 <= at < 99 + size else set())
        data[at] = fill


@pytest.mark.parametrize("isa", ISAS)
def test_changes_that_cancel_in_a_checksum_are_seen(isa):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(2**32, size=size, dtype=np.uint32) for size in (70_001, 300_000)]
    hasher = Fingerprinter([(x.ctypes.data, x.nbytes) for x in arrays], isa)
    for number, x in enumerate(arrays):
        for distance in (2**power for power in range(16)):
            pair = rng.integers(x.size - distance) + np.array([0, distance])
            for change in (np.flip, lambda two: two ^ 2**31, lambda two: two + np.uint32([1, 2**32 - 1])):
                before = hasher.take()
                x[pair] = change(x[pair])
                assert hasher.changed(before) == {number}
