"""What convolution's parts cost, in cycles of a nominal core. Only the ratios decide anything.

The constants follow from a core with two FMA units and two load ports, and were checked against plans timed
on Zen 3. `benchmarks/estimate.py` shows how much the estimate loses to tuning.
"""

from functools import lru_cache

from ..machine.isa import Isa
from ..problem import ConvNode
from .family import Target

_HERTZ = 3e9
_FMA_LATENCY = 4

# Bytes a cycle that one core moves, by where they are.
_FROM_L2 = 20
_FROM_L3 = 10
_FROM_MEMORY = 5

ITEM = 250  # claiming an item and finding its block
CALL = 30  # entering a kernel
TRANSFORM = 2.8  # one vector into or out of a Winograd plane
SPILL = 0.05  # one byte of scratch that does not stay in L2
_STEP = 3000  # waking other threads and waiting for the last


def seconds(cycles: float) -> float:
    return cycles / _HERTZ


def tile_step(has_fma: bool, rows: float, vectors: int) -> float:
    """One rank-1 update of a register tile: bound by arithmetic, by loads, or by the chain of sums."""
    arithmetic = rows * vectors / (2 if has_fma else 1)
    return max(arithmetic, (rows + vectors) / 1.8, _FMA_LATENCY + 0.2)


@lru_cache(maxsize=4096)
def _panel(has_fma: bool, rows: int, vectors: int, count: int) -> tuple[float, float]:
    """For all tiles of one panel: one step of the reduction, and beginning and ending their sums."""
    tiles = -(-count // rows)
    height = max(count / tiles, rows - 1)
    return tiles * tile_step(has_fma, height, vectors), tiles * (12 + 1.2 * height * vectors)


def product(
    isa: Isa, rows: int, vectors: int, count: int, columns: int, lanes: int, depth: int, taps: int
) -> float:
    """`count` rows times `columns` columns, in panels of `vectors`, with `taps` runs of `depth`."""
    cycles = 0.0
    whole, rest = divmod(-(-columns // lanes), vectors)
    for panels, width in ((whole, vectors), (rest > 0, rest)):
        if panels:
            per_step, per_pass = _panel(isa.has_fma, rows, width, count)
            cycles += panels * (CALL + per_step * taps * (depth + 0.8) + per_pass)
    return cycles


def stream(nbytes: float, footprint: float, target: Target) -> float:
    """Reading `nbytes` of data that takes `footprint` bytes in all."""
    if footprint <= target.l2_bytes * 0.7:
        return nbytes / _FROM_L2
    # A layer shares L3 with its neighbours in the network, and with other processes.
    in_l3 = min(1.0, target.l3_bytes / 4 / footprint)
    return nbytes * (in_l3 / _FROM_L3 + (1 - in_l3) / _FROM_MEMORY)


def overlapped(compute: float, memory: float) -> float:
    """Prefetching hides most of the shorter of the two."""
    return max(compute, memory) + 0.25 * min(compute, memory)


def move(elements: float, run: int, lanes: int, *, transposes: bool) -> float:
    """Copying between an array and scratch, where the shorter dense run has `run` elements."""
    if run < lanes:
        return elements * (0.5 if transposes and run >= 4 else 1.3)
    return elements * (2.8 if transposes else 1.5) / lanes


def packing(nbytes: int) -> float:
    return nbytes / 4


def on_threads(cycles: float, items: int, node: ConvNode, packing_cycles: float, target: Target) -> float:
    """Seconds for equal items that take `cycles` in all, after packing weights that are not constant."""
    threads = min(target.threads, items)
    shared = cycles * -(-items // threads) / items + (_STEP if threads > 1 else 0)
    return seconds(min(cycles, shared) + (0 if node.constant_weights else packing_cycles / target.threads))
