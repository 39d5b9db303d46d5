"""The kernel families. Selection, tuning, the tests and the benchmarks all walk this one list."""

from ..kernels.fallback import Reference
from ..kernels.family import Family
from . import remembered

FAMILIES: list[Family] = [
    Reference(),
]


def register(family: Family) -> None:
    """Add a family while the program runs."""
    FAMILIES.append(family)
    remembered.invalidate()
