"""Working with pickle, Numba and threadpoolctl. The package connects each as late as it can.

Importing Numba takes longer than a first convolution, so nothing here does that before the user has.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..base.locking import LOCK


def connect_threadpoolctl() -> None:
    """Register the pool, if threadpoolctl is installed. It has no entry points to find us by."""
    if find_spec("threadpoolctl") is not None:
        import_module(".threadpools", __name__)


def connect() -> None:
    """Connect whatever has been loaded. This runs after each of the package's lazy imports."""
    if primitive := sys.modules.get("cpudispatch.dispatch.primitive"):
        primitive.Primitive._numba_type_ = property(_numba_type)
    connect_numba()


def connect_numba() -> None:
    """Let `@njit` call `matmul` once both are loaded. Numba calls this too, before its first compile."""
    if "numba" in sys.modules and "cpudispatch.functional.products" in sys.modules:
        with LOCK:
            import_module(".numba_matmul", __name__)


def _numba_type(primitive: Any) -> Any:
    """Numba asks every argument that it does not know for this attribute."""
    known = vars(primitive)
    if "_known_numba_type" not in known:
        with LOCK:
            from .numba_primitive import PrimitiveType
        known["_known_numba_type"] = PrimitiveType.of(primitive)
    return known["_known_numba_type"]
