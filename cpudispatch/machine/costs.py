"""What the parts of a kernel cost: one record for each kind of CPU. Only the ratios decide anything.

The defaults follow from a core with two FMA units and two load ports, and were checked against plans timed on
Zen 3. `benchmarks/estimate.py` shows how much the estimate loses to tuning. A kind that has not been timed
differs only in what follows from its instructions.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .isa import IS_ARM

_RATES = {"fused": 1.0, "unfused": 0.5, "pairs": 1.5, "fused pairs": 2.0, "nibbles": 2.6, "quads": 4.0}
_RATES |= {"brain pairs": 1.9, "octets": 8.0}


@dataclass(frozen=True, eq=False)
class Costs:
    """In cycles, unless a field says otherwise."""

    kind: str
    hertz: float = 3e9
    fmas: float = 2  # vectors in a cycle
    loads: float = 1.8
    scattered_loads: float = 2  # from L1, of the weights that meet no zero
    fma_latency: float = 4.2
    # Products in a cycle for each `Dot.name`, as a multiple of the FMA's.
    rates: Mapping[str, float] = field(default_factory=_RATES.copy, repr=False)

    # Bytes that one core moves in a cycle, by where they are.
    from_l2: float = 20
    from_l3: float = 10
    from_memory: float = 5
    packed: float = 4  # into panels
    streams: int = 4  # of weights, read side by side, by which one core draws the most from memory

    step: float = 3000  # waking other threads and waiting for the last
    item: float = 250  # claiming an item and finding its block
    chained_line: float = (
        400  # a layer's line in a chain, which starts with cold loops; fitted on MobileNetV2
    )
    matrix: float = 120  # finding one matrix of a batch
    call: float = 30  # entering a kernel
    tile: float = 12  # beginning and ending a register tile,
    tile_vector: float = 1.2  # and for each of its vectors
    slice: float = 36  # beginning and ending a row's loop over what is not zero, which is seldom predicted
    scaling: float = 1.5  # turning a vector of int16 products into floats
    rounding: float = 2.2  # a vector of floats to int16,
    norm: float = 9  # and for each row of them
    move: float = 1.5  # copying a vector
    transpose: float = 2.8
    move_element: float = 1.3  # in a run that is shorter than a vector
    transform: float = 2.8  # one vector into or out of a Winograd plane
    spill: float = 0.05  # one byte of scratch that does not stay in L2
    strip: float = 28  # of depthwise pixels: addresses, bias, and waiting for new cache lines
    row_load: float = 0.8  # of a vector at any place in a row; about half straddle two cache lines
    wide_row_load: float = 2.0  # of 64 bytes, where nearly all do; measured on Ice Lake

    # NumPy's FFT, measured on Ice Lake. The first three are for one float32 of a block.
    fft: float = 9  # along one axis of up to 512 elements; longer ones leave L1 and then L2
    fft_product: float = 0.9
    fft_copy: float = 3
    fft_item: float = 250_000
    numpy_call: float = 9_000
    python_thread: float = 450_000  # starting and joining one

    # Times a depthwise layer's cycles.
    scattered_taps: float = 1.6  # when every tap loads lines of its own; 1.3 to 2.1 were measured
    half_lines: float = 1.25  # when a strip reads part of each cache line, from beyond L2
    choppy: float = 1.6  # for pixels of under 1 kB with gaps between them, from beyond L2

    def seconds(self, cycles: float) -> float:
        return cycles / self.hertz


ZEN = Costs("AMD Zen")
# One stream that is prefetched draws 25 GB/s here. Four draw 21, and only 11 if each is a few kB long.
ZEN_4 = replace(ZEN, kind="AMD Zen 4", streams=1)
_ZEN_4_IDS = {f"AuthenticAMD-25-{first + model}" for first in (0x10, 0x60, 0x70, 0xA0) for model in range(16)}
# Three ports share `pmaddwd` and its addition, or two with 512 bits, where Zen has four.
# Skipping zeros has not been timed there or on Arm, so its costs are set high.
INTEL = replace(
    ZEN, kind="Intel", rates=_RATES | {"pairs": 1.25, "nibbles": 2.2}, scattered_loads=1.6, slice=48
)
# A pair is two `smlal`, each as fast as an FMA. The widest cores have three loads for four FMAs, and none has
# an instruction that gathers a comparison's bits.
ARM = replace(ZEN, kind="Arm", rates=_RATES | {"pairs": 1.0}, scattered_loads=1.2, slice=90)


def costs_for(hw_id: str) -> Costs:
    """The record for a `Cpu.hw_id`."""
    if hw_id in _ZEN_4_IDS:
        return ZEN_4
    return ARM if IS_ARM else INTEL if hw_id.startswith("GenuineIntel") else ZEN
