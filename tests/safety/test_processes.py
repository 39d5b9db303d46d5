"""Threads, fork, Ctrl-C, idleness and exit."""

import itertools
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from samples import (
    NODES,
    best_impls,
    each_sample,
    finish,
    in_small_blocks,
    prepare_all,
    repeat_all,
    run_alone,
    sample,
    start_python,
)

import cpudispatch as cd
from cpudispatch.compile import cache
from cpudispatch.kernels.conv.depthwise.generator import Line, Strip, depthwise
from cpudispatch.kernels.tile.epilogue import USUAL, Epilogue
from cpudispatch.runtime import program, shortcut, system
from cpudispatch.runtime.pool import Pool

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")


@pytest.fixture(scope="module")
def prepared():
    """Tests that start a process ask for this too, so that the process finds a warm cache."""
    cd.set_num_threads(2)
    return prepare_all()


def long_call(size):
    """A convolution of 500,000 operations for each pixel, and its output."""
    x, w = np.ones((1, size, size, 32), "float32"), np.ones((32, 32, 15, 15), "float32")
    run = cd.select_impl(cd.ConvNode(x.shape, w.shape, channels_last=True)).prepare(w)
    y = np.zeros(run.impl.node.output_shape, "float32")
    return lambda: run(x, out=y), y


def for_ever(function):
    """Call a function again and again on a daemon thread, and return once it has begun."""
    begun = threading.Event()

    def work():
        while True:
            begun.set()
            function()

    threading.Thread(target=work, daemon=True).start()
    begun.wait()


def test_results_do_not_depend_on_the_threads_that_run_a_primitive(prepared):
    for threads in (1, 2, 3, 16):
        cd.set_num_threads(threads)
        repeat_all(prepared)


@pytest.mark.parametrize("share_a_primitive", [True, False])
def test_many_callers_get_the_serial_results_while_the_thread_count_changes(prepared, share_a_primitive):
    together = threading.Barrier(8)

    def call(index):
        start = 0 if share_a_primitive else index * len(prepared) // 8
        for run, result in prepared[start:] + prepared[:start]:
            together.wait(60)
            for turn in range(5):
                if index == 0:
                    cd.set_num_threads(1 + turn % 4)
                if not np.array_equal(run(), result):
                    yield run

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(list, map(call, range(8)))) == [[]] * 8


def first_calls_at_once():
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda _: prepare_all(), range(8)))


def test_many_threads_may_make_the_first_call(prepared):
    run_alone(first_calls_at_once, CPUDISPATCH_NUM_THREADS="2")


def test_a_system_without_more_threads_leaves_the_work_to_the_caller(monkeypatch):
    monkeypatch.setattr(system, "start_thread", lambda *_: False)
    monkeypatch.setattr(program, "pool", Pool())
    cd.set_num_threads(4)
    prepare_all()
    assert program.pool.threads == 1


@needs_proc
@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_while_workers_start_leaves_one_thread_for_each(monkeypatch, has_started):
    def interrupted(function, worker):
        monkeypatch.undo()
        if has_started:
            system.start_thread(function, worker)
        raise KeyboardInterrupt

    pool, before = Pool(), set(os.listdir("/proc/self/task"))
    monkeypatch.setattr(system, "start_thread", interrupted)
    cd.set_num_threads(3)
    with pytest.raises(KeyboardInterrupt):
        pool.start()
    assert pool.start() == 3
    deadline = time.monotonic() + 30
    while len(set(os.listdir("/proc/self/task")) - before) != 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def in_forked_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            function()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def fork_after_use_and_during_calls():
    prepared, (call, _) = prepare_all(), long_call(40)

    def child():
        repeat_all(prepared)
        assert len(os.listdir("/proc/self/task")) == cd.get_num_threads()
        # The caller's own clock shows whether the others took a part.
        own_call, y = long_call(40)
        before = time.process_time() - time.thread_time()
        while time.process_time() - time.thread_time() < before + 0.02:
            y[...] = 0
            own_call()
            assert (y == 32 * 15 * 15).all()

    in_forked_child(child)
    in_forked_child(lambda: (child(), in_forked_child(child)))
    for_ever(call)
    for _ in range(3):
        time.sleep(0.01)
        in_forked_child(child)


@needs_proc
def test_a_forked_child_computes_the_same_on_all_its_threads(prepared):
    run_alone(fork_after_use_and_during_calls, CPUDISPATCH_NUM_THREADS="3")


# Another thread is held up in the middle of the work, for long enough that the main thread calls fork.
FORK_IN_THE_MIDDLE = """
import os, signal, sys, threading, time
import numpy as np
import cpudispatch as cd

def work():
    assert cd.conv(np.ones((1, 1, 4), "float32"), np.ones((1, 1, 3), "float32")).tolist() == [[[3, 3]]]
    from cpudispatch.compile import cache, compiler, drivers
    from cpudispatch.base import locking
    from cpudispatch.runtime import scheduler
    cache.read, cache.write = lambda name: None, lambda name, code: None
    compiler.Generator(lambda k: k.arguments(0, 0))(compiler.ISAS["uni"], "float32")
    if "translator" in {place!r}:
        drivers.Driver(scheduler._serve, scheduler.WORKER).code
    if "numba" in {place!r}:
        with locking.LOCK:
            import numba
        numba.njit(lambda: None)()

def hold_up(frame, event, argument):
    if {place!r} in frame.f_code.co_filename + ":" + frame.f_code.co_name:
        sys.setprofile(None)
        reached.set()
        time.sleep(0.2)

reached = threading.Event()
threading.setprofile(hold_up)
threading.Thread(target=work).start()
assert reached.wait(120)
if (child := os.fork()) == 0:
    signal.alarm(60)
    threading.setprofile(None)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    work()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize(
    "place",
    [
        "conv/direct/family.py:<module>",
        "platformdirs/api.py:<module>",
        ":emit_object",
        ":finalize_object",
        "translator/syntax.py:_definitions",
        "translator/functions.py:_loop",
        "numba/core/compiler.py:compile_extra",
    ],
)
def test_fork_while_another_thread_imports_or_compiles(prepared, place, tmp_path):
    # Looking for the user's tuning file is what imports platformdirs.
    folders = {"CPUDISPATCH_TUNING_FILE": "", "XDG_DATA_HOME": str(tmp_path)}
    finish(start_python(FORK_IN_THE_MIDDLE.format(place=place), **folders))


def crowd_onto_one_cpu():
    prepared, allowed = prepare_all(), os.sched_getaffinity(0)
    threads = list(map(int, os.listdir("/proc/self/task")))
    for cpus in ({min(allowed)}, allowed):
        time.sleep(0.1)
        for thread in threads:
            os.sched_setaffinity(thread, cpus)
        repeat_all(prepared)
        time.sleep(0.1)
        assert [os.sched_getaffinity(thread) for thread in threads] == [cpus] * len(threads)


@needs_proc
def test_a_worker_that_leaves_the_callers_cpu_keeps_its_affinity(prepared):
    run_alone(crowd_onto_one_cpu, CPUDISPATCH_NUM_THREADS="3")


def idle_after_calls():
    prepare_all()
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.02


def test_idle_workers_use_no_cpu(prepared):
    run_alone(idle_after_calls, CPUDISPATCH_NUM_THREADS="4")


def exit_during(activity):
    if activity == "calls":
        prepared = prepare_all()
        for_ever(long_call(300)[0])
        for_ever(lambda: repeat_all(prepared))
    else:
        cache.read, cache.write = lambda name: None, lambda name, code: None
        isa, numbers = best_impls(NODES["1x1"])[0].target.isa, itertools.count(1)
        single = np.dtype("float32")
        lines = (Line(channels, 64, 64, (), 0, single) for channels in numbers)
        for_ever(
            lambda: depthwise(isa, single, Strip(8, 1, 7, 1), next(lines), Epilogue(USUAL, single, single))
        )
    time.sleep(0.1)
    sys.exit()


@pytest.mark.parametrize("activity", ["calls", "code generation"])
def test_the_interpreter_exits_cleanly_while_a_daemon_thread_works(prepared, activity):
    run_alone(exit_during, activity, CPUDISPATCH_NUM_THREADS="2")


def interrupt_a_long_call():
    call, y = long_call(1000)

    def press_ctrl_c():
        while not y[0, 0, 0, 0]:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    done = np.count_nonzero(y)
    assert done < y.size / 2
    call, small = long_call(40)
    call()
    assert (small == 32 * 15 * 15).all()
    assert np.count_nonzero(y) == done, "a worker went on after the call had ended"


def test_ctrl_c_ends_a_long_call_and_the_next_one_works(prepared):
    run_alone(interrupt_a_long_call, CPUDISPATCH_NUM_THREADS="2")


@each_sample
def test_every_family_can_be_interrupted_between_launches(name, monkeypatch):
    monkeypatch.setattr(program, "_SECONDS_PER_LAUNCH", 1e-9)
    monkeypatch.setattr(program, "_SECONDS_PER_THREAD", 1e-30)
    monkeypatch.setattr(shortcut, "_MAX_SECONDS", -1)
    case, prototype, interrupts = sample(name), program._LAUNCH, []

    def interruptible(address):
        def launch(*arguments):
            prototype(address)(*arguments)
            if interrupts:
                raise interrupts.pop()

        return launch

    monkeypatch.setattr(program, "_LAUNCH", interruptible)
    cd.set_num_threads(2)
    for impl in best_impls(case.node):
        if impl.is_native:
            run = case.prepare(in_small_blocks(impl))
            interrupts.append(KeyboardInterrupt)
            with pytest.raises(KeyboardInterrupt):
                run()
            case.check(impl, run())
