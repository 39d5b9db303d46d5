"""A short run of the fuzzer, and proof that it notices faults."""

import faulthandler
import multiprocessing

import fuzz
import numpy as np
import pytest
from samples import run_alone

from cpudispatch.runtime import program


def fuzz_briefly():
    fuzz.main(["--cases", "1000"])


def test_a_short_run():
    report = run_alone(fuzz_briefly)
    assert " 0 failed" in report, report


def fuzz_with_a_fault(fault):
    run = program.Program.run

    def faulty(self, y, *inputs, **sizes):
        run(self, y, *inputs, **sizes)
        if fault == "wrong":
            y.reshape(-1).view("uint8")[-1:] ^= 0x01
        else:
            np.lib.stride_tricks.as_strided(y.reshape(-1).view("uint8"), [y.nbytes + 1], [1])[-1] = 0

    program.Program.run = faulty
    faulthandler.disable()
    multiprocessing.set_start_method("fork")  # so that the child has the fault too
    fuzz.main(["--seeds", "3"])


@pytest.mark.parametrize(("fault", "finding"), [("wrong", "outputs are wrong"), ("overrun", "crashed")])
def test_it_notices(fault, finding):
    assert finding in run_alone(fuzz_with_a_fault, fault)
