"""What each operating system says about the processor.

Each module has `topology()` and `arm_features()`, whose arguments let a test stand in for the system.
"""

from typing import NamedTuple


class Cache(NamedTuple):
    nbytes: int
    cores: int  # physical cores that share it


class Topology(NamedTuple):
    """The physical cores that this process may use, and the data caches of a fast one, by level."""

    fast_cores: int
    efficiency_cores: int
    caches: dict[int, Cache]
