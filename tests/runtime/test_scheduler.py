"""The scheduler on many cores, by counts. `pytest -s` on this file prints them."""

import random
from collections import Counter

import numpy as np
import pytest
from simulated_cores import Cores

import cpudispatch as cd
from cpudispatch.compile.drivers import atomic_add, fields, pause, task
from cpudispatch.runtime.program import Program, Step, resolve, slot


def assert_each_item_ran_once(cores, count):
    assert sorted(item for item, _ in cores.items) == list(range(count))


@pytest.mark.parametrize("threads", [16, 64])
def test_a_workers_upkeep_does_not_grow_with_the_pool(threads):
    with Cores(threads).running() as cores:
        cores.share(4 * threads, lambda item: 60)
    assert_each_item_ran_once(cores, 4 * threads)
    loads = [cores.visits[core, "load"] for core in range(1, threads)]
    hottest = max(cores.updates.values())
    print(
        f"\n{threads} threads: workers load {sum(loads)} words of others, at most {max(loads)} each;", end=" "
    )
    print(f"the hottest word is updated {hottest} times")
    assert max(loads) <= 16
    assert hottest <= 8


def test_64_sleeping_threads_wake_in_three_waves():
    with Cores(64).running(spins_before_sleep=10) as cores:
        cores.let_all_sleep()
        cores.share(64, lambda item: 100)

    def wave(core):
        return core and 1 + wave(cores.woken_by[core])

    print(f"\nat most {max(cores.wakes.values())} wake-ups by one thread")
    assert cores.woken_by.keys() == set(range(1, 64))
    assert max(cores.wakes.values()) <= 4 and max(map(wave, range(64))) <= 3
    assert_each_item_ran_once(cores, 64)


def test_a_small_step_wakes_only_the_threads_that_it_uses():
    with Cores(16).running(spins_before_sleep=10) as cores:
        cores.let_all_sleep()
        cores.share(6, lambda item: 100, threads=6)
    assert cores.woken_by.keys() == set(range(1, 6))


def test_slow_items_in_one_part_of_a_step_are_spread_over_the_pool():
    def ticks(item):
        return 200 if item < 64 else 0  # the runs of the first eight threads

    with Cores(64).running(spins_before_sleep=10_000) as cores:
        cores.share(512, ticks)
    slow_items = Counter(core for item, core in cores.items if ticks(item))
    assert max(slow_items.values()) <= 2


@pytest.mark.parametrize("stalled", [range(1, 64), range(1, 64, 2), [1]], ids=["all", "half", "a waker"])
def test_a_step_ends_without_the_workers_that_never_come(stalled):
    with Cores(64).running(spins_before_sleep=10) as cores:
        cores.let_all_sleep()
        cores.stalled.update(stalled)
        cores.share(130)
    assert_each_item_ran_once(cores, 130)


@pytest.mark.parametrize("seed", range(4))
def test_steps_are_whole_and_no_wake_up_is_lost_however_threads_interleave(seed):
    draw = random.Random(seed)
    with Cores(12, seed).running(spins_before_sleep=3) as cores:
        for _ in range(25):
            items = draw.randint(2, 30)
            cores.share(items, lambda item: item % 3, threads=min(items, draw.randint(2, 12)))
            assert_each_item_ran_once(cores, items)
            cores.idle(draw.choice([0, 0, 10]))
        cores.let_all_sleep()
        cores.share(12)
        cores.let_all_sleep()
    assert cores.woken_by.keys() == set(range(1, 12))


@pytest.fixture
def many_threads():
    before = cd.get_num_threads()
    cd.set_num_threads(64)
    yield
    cd.set_num_threads(before)


@task(fields("counts"))
def count_item(args, frame, item, scratch):
    atomic_add(resolve(frame, args.counts) + 8 * item, 1)


def test_64_real_threads_do_each_item_once(many_threads):
    sizes = [1000, 64, 3, 65, 17] * 20
    counts = np.zeros(1000, np.int64)
    program = Program([Step(count_item, {"counts": slot(0)}, size, 1e-3) for size in sizes])
    for _ in range(20):
        program.run(counts)
    np.testing.assert_array_equal(counts, 20 * (np.arange(1000)[:, None] < sizes).sum(axis=1))


@task(fields("places"))
def note_thread(args, frame, item, scratch):
    for _ in range(20_000):
        pause()
    atomic_add(resolve(frame, args.places) + 8 * item, scratch)


def test_a_short_step_takes_few_of_many_threads(many_threads):
    places = np.zeros(200, np.int64)
    Program([Step(note_thread, {"places": slot(0)}, places.size, seconds=7e-6)]).run(places)
    assert places.all() and len(set(places)) <= 3
