"""The kernel families. Selection, tuning, the tests and the benchmarks all walk this one list."""

from ..kernels.blas import Blas
from ..kernels.conv_transpose import ConvTranspose
from ..kernels.fallback import Reference
from ..kernels.family import Family
from ..kernels.fully_connected import FullyConnected
from ..kernels.gemm import Gemm
from . import remembered

FAMILIES: list[Family] = [
    ConvTranspose(),
    Gemm(),
    FullyConnected(),
    Blas(),
    Reference(),
]


def register(family: Family) -> None:
    """Add a family while the program runs."""
    FAMILIES.append(family)
    remembered.invalidate()
