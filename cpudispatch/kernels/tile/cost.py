"""Estimates of convolution's parts, in cycles, from a CPU's record of costs."""

from functools import lru_cache

from ...machine.costs import Costs
from ..family import Target
from .dots import Dot


def tile_step(costs: Costs, dot: Dot, rows: float, vectors: int) -> float:
    """Adding one word to a register tile: bound by arithmetic, by loads, or by the chain of sums."""
    arithmetic = rows * vectors * dot.group / (costs.fmas * costs.rates[dot.name])
    return max(arithmetic, (rows + vectors) / costs.loads, costs.fma_latency)


def nonzero(costs: Costs, dot: Dot, vectors: int) -> float:
    """Adding one word in the tile that skips zeros, which loads a vector for each product."""
    arithmetic = vectors * dot.group / (costs.fmas * costs.rates[dot.name])
    return max(arithmetic, (vectors + 1) / costs.scattered_loads, costs.fma_latency)


@lru_cache(maxsize=4096)
def _panel(costs: Costs, dot: Dot, rows: int, vectors: int, count: int) -> tuple[float, float]:
    """For all tiles of one panel: one word of the reduction, and beginning and ending their sums."""
    tiles = -(-count // rows)
    height = max(count / tiles, rows - 1)
    ends = costs.tile + costs.tile_vector * height * vectors
    return tiles * tile_step(costs, dot, height, vectors), tiles * ends


def product(
    costs: Costs, dot: Dot, tile: tuple[int, int], count: int, vectors: int, depth: int, taps: int
) -> float:
    """`count` rows times `vectors` of columns, in tiles of (rows, vectors), with `taps` runs of `depth`."""
    cycles, words = 0.0, -(-depth // dot.group)
    whole, rest = divmod(vectors, tile[1])
    for panels, width in ((whole, tile[1]), (rest > 0, rest)):
        if panels:
            per_word, per_pass = _panel(costs, dot, tile[0], width, count)
            cycles += panels * (costs.call + per_word * taps * (words + 0.8) + per_pass)
    return cycles


def stream(nbytes: float, target: Target) -> float:
    """Reading data of this size once more."""
    costs = target.costs
    if nbytes <= target.l2_bytes * 0.7:
        return nbytes / costs.from_l2
    # A layer shares L3 with its neighbours in the network, and with other processes.
    in_l3 = min(1.0, target.l3_bytes / 4 / nbytes)
    return nbytes * (in_l3 / costs.from_l3 + (1 - in_l3) / costs.from_memory)


def overlapped(compute: float, memory: float) -> float:
    """Prefetching hides most of the shorter of the two."""
    return max(compute, memory) + 0.25 * min(compute, memory)


def move(costs: Costs, elements: float, run: int, lanes: int, *, transposes: bool) -> float:
    """Copying between an array and scratch, where the shorter dense run has `run` elements."""
    if run < lanes:
        return elements * (0.5 if transposes and run >= 4 else costs.move_element)
    return elements * (costs.transpose if transposes else costs.move) / lanes


def on_threads(cycles: float, items: int, packed_bytes: float, target: Target) -> float:
    """Seconds for equal items that take `cycles` in all, after packing so many bytes of weights."""
    threads, costs = min(target.threads, items), target.costs
    shared = cycles * -(-items // threads) / items + (costs.step if threads > 1 else 0)
    packing = packed_bytes / costs.packed / target.threads
    return costs.seconds(min(cycles, shared) + packing)


def rounding(costs: Costs, slices: int, vectors: int) -> float:
    """Rounding a row of so many vectors to int16."""
    return slices * costs.norm + vectors * costs.rounding
