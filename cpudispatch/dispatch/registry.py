"""The kernel families. Selection, tuning, the tests and the benchmarks all walk this one list."""

from ..kernels.attention.families import ByKeys, ByQueries
from ..kernels.attention.rounded import RoundedByQueries
from ..kernels.blas import Blas
from ..kernels.conv.backward.data import Mirrored, for_backward_data
from ..kernels.conv.backward.weights import DepthwiseWeights, DirectWeights, PointwiseWeights, WinogradWeights
from ..kernels.conv.chain.family import ByLines, InTurn
from ..kernels.conv.decomposed.dilated_depthwise import DilatedDepthwise
from ..kernels.conv.decomposed.input_phases import InputPhases
from ..kernels.conv.decomposed.merged_phases import MergedPhases, MergedWinograd
from ..kernels.conv.decomposed.sparse_taps import SparseTaps
from ..kernels.conv.decomposed.transposed import ConvTranspose
from ..kernels.conv.depthwise.family import Depthwise
from ..kernels.conv.direct.family import Direct, Im2col, Pointwise
from ..kernels.conv.direct.rounded import RoundedDirect
from ..kernels.conv.fft.family import Fft
from ..kernels.conv.rowwise.family import Rowwise, RowwiseDepthwise
from ..kernels.conv.rowwise.interleaved import InterleavedDepthwise
from ..kernels.conv.winograd.family import Winograd
from ..kernels.conv.winograd.integer import ExactWinograd, RoundedWinograd
from ..kernels.fallback import Fallback
from ..kernels.family import Family
from ..kernels.filter.family import LineFilter
from ..kernels.gemm.block_quantized import BlockFullyConnected, BlockGemm
from ..kernels.gemm.fully_connected import FullyConnected
from ..kernels.gemm.matmul import Gemm
from ..kernels.gemm.rounded import RoundedProduct
from ..kernels.numba.transposed import NumbaTranspose
from ..kernels.plain.kernel import REGISTERED
from ..problem import Node

# Of two families with the same estimate, the earlier one wins.
BUILT_IN: list[Family] = [
    Pointwise(),
    Depthwise(),
    DilatedDepthwise(),
    RowwiseDepthwise(),
    InterleavedDepthwise(),
    Direct(),
    Rowwise(),
    Winograd(),
    ExactWinograd(),
    RoundedDirect(),
    RoundedWinograd(),
    Im2col(),
    SparseTaps(),
    InputPhases(),
    *map(Mirrored, (Pointwise(), Depthwise(), Direct(), Winograd(), RoundedDirect(), RoundedWinograd())),
    ConvTranspose(),
    MergedPhases(),
    MergedWinograd(),
    InTurn(),
    ByLines(),
    Gemm(),
    FullyConnected(),
    RoundedProduct(),
    BlockGemm(),
    BlockFullyConnected(),
    Fft(),
    LineFilter(),
    NumbaTranspose(),
    ByQueries(),
    RoundedByQueries(),
    ByKeys(),
    PointwiseWeights(),
    DepthwiseWeights(),
    DirectWeights(),
    WinogradWeights(),
    Blas(),
]
BUILT_IN += [*for_backward_data(BUILT_IN), Fallback()]


def families(node: Node | None = None) -> list[Family]:
    """All of them, with the kernels that are registered now; or those for one kind of node."""
    every = [*BUILT_IN, *REGISTERED.values()]
    return [family for family in every if node is None or family.key.is_for(node)]
