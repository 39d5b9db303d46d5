"""Working with Numba and threadpoolctl. The package connects each as late as it can.

Importing Numba takes longer than a first convolution, so nothing here does that before the user has.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..base import hooks
from ..base.locking import LOCK


def _numba_type_of(primitive: Any) -> Any:
    with LOCK:
        from .numba_primitive import PrimitiveType
    return PrimitiveType.of(primitive)


hooks.numba_type_of = _numba_type_of


def connect_threadpoolctl() -> None:
    """Register the pool, if threadpoolctl is installed. It has no entry points to find us by."""
    if find_spec("threadpoolctl") is not None:
        import_module(".threadpools", __name__)


def connect_numba() -> None:
    """Let `@njit` call `matmul` once both are loaded. Numba and our lazy imports both call this."""
    if "numba" in sys.modules and "cpudispatch.functional.products" in sys.modules:
        with LOCK:
            import_module(".numba_matmul", __name__)
