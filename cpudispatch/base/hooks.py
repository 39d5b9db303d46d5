"""What a lower layer needs from a higher one, which fills it in when the package is imported."""

from collections.abc import Callable
from typing import Any

# Numba asks a primitive itself for its type, which `integrations` knows.
numba_type_of: Callable[[Any], Any]
