"""The kernel families. Selection, tuning, the tests and the benchmarks all walk this one list."""

from ..kernels import depthwise, direct_driver, rowwise, winograd_driver, winograd_weights
from ..kernels.blas import Blas
from ..kernels.conv_transpose import ConvTranspose
from ..kernels.depthwise import Depthwise
from ..kernels.depthwise_dilated import DilatedDepthwise
from ..kernels.direct import Direct, Im2col, Pointwise
from ..kernels.fallback import Reference
from ..kernels.family import Family
from ..kernels.fully_connected import FullyConnected
from ..kernels.gemm import Gemm
from ..kernels.quantized import Quantized, QuantizedDepthwise, QuantizedPointwise
from ..kernels.rowwise import Rowwise, RowwiseDepthwise
from ..kernels.winograd import Winograd
from ..runtime.native import compile_together
from . import remembered

# Of two families with the same estimate, the earlier one wins.
FAMILIES: list[Family] = [
    Pointwise(),
    Depthwise(),
    DilatedDepthwise(),
    RowwiseDepthwise(),
    Direct(),
    Rowwise(),
    Winograd(),
    Im2col(),
    ConvTranspose(),
    Gemm(),
    FullyConnected(),
    QuantizedPointwise(),
    QuantizedDepthwise(),
    Quantized(),
    Blas(),
    Reference(),
]

compile_together(
    direct_driver.convolve,
    winograd_driver.convolve,
    winograd_weights.transform,
    depthwise.convolve,
    rowwise.convolve,
)


def register(family: Family) -> None:
    """Add a family while the program runs."""
    FAMILIES.append(family)
    remembered.invalidate()
