"""The pool's native code: how the caller and the workers share a step's items.

The caller gives each thread an equal run of the items, so that a thread meets the same part of an image in
layer after layer. A thread takes items from the front of its own run, then from the back of the others'.
A step ends when its items are done, whoever did them, so a worker that is asleep stalls nobody.

A worker's share of the upkeep does not grow with the pool. It gives up after a few empty runs, wakes a few
other workers, and counts its items in a word of its own. Only the caller visits every thread, with loads and
stores that the core overlaps.

A thread reads what the step is only after it has claimed an item. The step cannot end before that item is
reported done, so a late worker never touches a call that is over.
"""

import numpy as np

from ..compile.drivers import (
    Driver,
    Record,
    address_of,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_store,
    call,
    ceil_div,
    fields,
    helper,
    pause,
    pointer,
    record_at,
    swap_float_mode,
)
from ..machine.isa import CACHE_LINE
from .system import ARRAY_DATA, TUPLE_ITEMS

ALIGNMENT = CACHE_LINE
MEMO_BYTES = 64  # in front of each thread's scratch; see `program.is_new`
# A thread's run is one word: the step's thread count, the run's start and its end, with these bits for each.
_BITS = 26
MAX_ITEMS = (1 << _BITS) - 1  # of one step in one launch

# Runs are visited at this stride. As a prime above any thread count it reaches them all, and it sends the
# threads of a part of the image that was quick to other parts.
_STRIDE = 1031
_PATIENCE = 8  # how many runs in a row a worker finds empty before it leaves the rest to others
# How many workers each thread wakes. A wake-up takes about ten times as long to arrive as to send.
_FAN_OUT = 4

# A waiting thread spins, then also offers its core to other processes. An idle worker sleeps after about
# a millisecond, which covers the Python between two calls.
_SPINS_BEFORE_GIVING_WAY = 128
_SPINS_BEFORE_SLEEP = 20_000
# With more threads than cores there is no better place for a worker, so it does not keep looking for one.
_STEPS_BETWEEN_MOVES = 256
_AFFINITY_BYTES = 128  # a bit for each of 1,024 CPUs
_C_INT = 0xFFFFFFFF  # the part of a call's result that a C `int` fills

_GAP = (np.int64, 16)  # keeps words that different threads write on different cache lines
POOL = fields(
    "threads workers float_mode acquire release give_way get_cpu get_affinity set_affinity",
    gap0=_GAP,
    busy=np.int64,
    gap1=_GAP,
    current=fields("generation threads step frame scratch scratch_stride cpu"),
    gap2=_GAP,
)
WORKER = fields(
    "run done",
    gap0=_GAP,
    asleep=np.int64,
    wakers_cpu=np.int64,
    is_served=np.int64,
    lock=np.int64,
    pool=np.int64,
    index=np.int64,
    affinity=(np.uint8, _AFFINITY_BYTES),
    gap1=_GAP,
)
STEP = fields("task args first count max_threads")
# A call's memory holds the frame, each thread's scratch, and then the workspace.
LAUNCH = fields("pool steps step_count frame_bytes scratch_stride")
_WORKER_BYTES = WORKER.itemsize
_STEP_BYTES = STEP.itemsize


@helper
def _worker(pool: Record, index: int) -> Record:
    return record_at(pool.workers + index * _WORKER_BYTES, WORKER)


@helper
def _claim(pool: Record, owner: int, me: int) -> int:
    """Take an item from a thread's run. Gives -1 if it is empty, or if this step has no place for `me`."""
    address = address_of(_worker(pool, owner), "run")
    while True:
        run = atomic_load(address)
        threads, start, end = run >> 2 * _BITS, run >> _BITS & MAX_ITEMS, run & MAX_ITEMS
        if start >= end or me >= threads:
            return -1
        if atomic_replace(address, run, run + (1 << _BITS) if owner == me else run - 1):
            return start if owner == me else end - 1


@helper
def forget(scratch: int) -> None:
    """Begin a step in this scratch, for `program.is_new`."""
    memo = pointer(scratch - MEMO_BYTES, np.int64)
    for i in range(MEMO_BYTES // 8):
        memo[i] = -1


@helper
def _wait(pool: Record, spins: int) -> None:
    pause()
    if spins >= _SPINS_BEFORE_GIVING_WAY and spins % 32 == 0:
        call(pool.give_way)


@helper
def _work(pool: Record, me: int, threads: int) -> None:
    """Do items while there are any to be found. The caller, who is thread 0, leaves none unclaimed."""
    done = last_find = 0
    for turn in range(threads):
        if me and turn - last_find > _PATIENCE:
            break
        owner = (me + turn * _STRIDE) % threads
        while True:
            item = _claim(pool, owner, me)
            if item < 0:
                break
            step = record_at(pool.current.step, STEP)
            scratch = pool.current.scratch + me * pool.current.scratch_stride
            if done == 0:
                forget(scratch)
                swap_float_mode(pool.float_mode)
            call(step.task, step.args, pool.current.frame, step.first + item, scratch)
            done, last_find = done + 1, turn
    if done:
        # It adds, because a worker that came late to one step may come twice to the next.
        worker = _worker(pool, me)
        atomic_store(address_of(worker, "done"), worker.done + done)


@helper
def _cpu(pool: Record) -> int:
    """Where this thread runs, or -1 on a system that does not tell."""
    return call(pool.get_cpu) & _C_INT if pool.get_cpu else -1


@helper
def _wake_next(pool: Record, me: int, threads: int) -> None:
    """Wake this thread's children in the tree of all threads. They wake theirs."""
    for index in range(me * _FAN_OUT + 1, min((me + 1) * _FAN_OUT + 1, threads)):
        worker = _worker(pool, index)
        if atomic_load(address_of(worker, "asleep")) and atomic_replace(address_of(worker, "asleep"), 1, 0):
            worker.wakers_cpu = _cpu(pool)
            call(pool.release, worker.lock)


@helper
def _leave_taken_cpu(pool: Record, me: Record) -> bool:
    """Move away if the caller or the waker runs here, and tell whether one did. No worker stays pinned.

    Linux may wake a worker where its waker runs, and leave both there for seconds beside an idle core.
    """
    cpu, affinity = _cpu(pool), address_of(me, "affinity")
    is_taken = cpu == pool.current.cpu or cpu == me.wakers_cpu
    if me.wakers_cpu >= 0:
        me.wakers_cpu = -1
    if not is_taken or not 0 <= cpu < 8 * _AFFINITY_BYTES:
        return False
    if call(pool.get_affinity, 0, _AFFINITY_BYTES, affinity) & _C_INT == 0:
        bits = pointer(affinity, np.uint8)
        allowed = bits[cpu // 8]
        bits[cpu // 8] = allowed & ~(1 << cpu % 8)
        if call(pool.set_affinity, 0, _AFFINITY_BYTES, affinity) & _C_INT == 0:
            bits[cpu // 8] = allowed
            call(pool.set_affinity, 0, _AFFINITY_BYTES, affinity)
    return True


def _serve(me: Record) -> None:
    """A worker's life. A second thread for the same place ends at once."""
    is_first = atomic_replace(address_of(me, "is_served"), 0, 1)
    pool = record_at(me.pool, POOL)
    generation, asleep = address_of(pool.current, "generation"), address_of(me, "asleep")
    seen = spins = next_move = 0
    while is_first:
        now = atomic_load(generation)
        if now != seen:
            seen, threads = now, atomic_load(address_of(pool.current, "threads"))
            if me.index < threads:
                if now >= next_move and _leave_taken_cpu(pool, me):
                    next_move = now + _STEPS_BETWEEN_MOVES
                _wake_next(pool, me.index, threads)
                _work(pool, me.index, threads)
                spins = 0
        spins += 1
        _wait(pool, spins)
        if spins >= _SPINS_BEFORE_SLEEP:
            # Whoever clears `asleep` owes the lock one release, unless that is the worker itself.
            atomic_add(asleep, 1)  # unlike a store, it comes before the load below
            if atomic_load(generation) == seen or not atomic_replace(asleep, 1, 0):
                call(pool.acquire, me.lock, 1)
            spins = next_move = 0


@helper
def _items_done(pool: Record, threads: int) -> int:
    done = 0
    for index in range(threads):
        done += atomic_load(address_of(_worker(pool, index), "done"))
    return done


@helper
def _share(pool: Record, step: int, threads: int) -> None:
    """Run one step on the pool, whose holder the calling thread is."""
    count = record_at(step, STEP).count
    pool.current.step = step
    pool.current.threads = threads
    for index in range(threads):
        _worker(pool, index).done = 0
    for index in range(threads):
        start, end = ceil_div(count * index, threads), ceil_div(count * (index + 1), threads)
        atomic_store(address_of(_worker(pool, index), "run"), (threads << _BITS | start) << _BITS | end)
    atomic_add(address_of(pool.current, "generation"), 1)
    _wake_next(pool, 0, threads)
    _work(pool, 0, threads)
    spins = 0
    while _items_done(pool, threads) < count:
        spins += 1
        _wait(pool, spins)


def _launch(program: Record, memory: int, threads: int, arrays: int, array_count: int) -> None:
    """Run steps. `memory` has scratch for `threads`, and `arrays` is a tuple of ndarrays, as an object.

    A caller without Python objects puts the addresses into the frame itself, and passes no arrays. It gets
    no more threads than the process's setting.
    """
    pool = record_at(program.pool, POOL)
    scratch = memory + program.frame_bytes + MEMO_BYTES
    frame = pointer(memory, np.int64)
    frame[0] = 0
    frame[1] = memory + program.frame_bytes + threads * program.scratch_stride
    for i in range(array_count):
        frame[2 + i] = pointer(pointer(arrays + TUPLE_ITEMS, np.int64)[i] + ARRAY_DATA, np.int64)[0]

    callers_mode = swap_float_mode(pool.float_mode)
    if not arrays:
        threads = min(threads, pool.threads)
    has_pool = threads > 1 and atomic_replace(address_of(pool, "busy"), 0, 1)
    if has_pool:
        pool.current.cpu = _cpu(pool)
        pool.current.frame = memory
        pool.current.scratch = scratch
        pool.current.scratch_stride = program.scratch_stride
    for index in range(program.step_count):
        address = program.steps + index * _STEP_BYTES
        step = record_at(address, STEP)
        sharers = min(threads, step.count, step.max_threads)
        if has_pool and sharers > 1:
            _share(pool, address, sharers)
        else:
            forget(scratch)
            for item in range(step.count):
                call(step.task, step.args, memory, step.first + item, scratch)
    if has_pool:
        atomic_store(address_of(pool, "busy"), 0)
    swap_float_mode(callers_mode)


serve = Driver(_serve, WORKER)
launch = Driver(_launch, LAUNCH, None, None, None, None)
