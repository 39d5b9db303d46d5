"""Puts our functions in the place of SciPy's, also in modules that have imported those by name."""

import sys
from collections.abc import Callable
from functools import update_wrapper
from types import ModuleType
from typing import Any

import numpy as np

from .. import ndimage, signal
from ..base.patches import Patch
from ..errors import Error

# Another kind of array may be on another device, or expect its own kind back.
_PLAIN = (np.ndarray, np.generic, np.dtype, type, str, int, float, complex, list, tuple, range, type(None))


def patch_scipy() -> Patch:
    """Make the functions of `cpudispatch.ndimage` and `cpudispatch.signal` those of SciPy.

    The patch holds until its `undo`, or to the end of a `with` block. A call that we refuse goes to SciPy.

    >>> with patch_scipy():
    ...     from scipy.ndimage import uniform_filter
    ...     uniform_filter([0, 9, 0, 0])
    array([3, 3, 3, 0])
    """
    import scipy.ndimage
    import scipy.signal

    pairs = [
        (theirs := getattr(package, name), _Patched(theirs, getattr(ours, name)))
        for package, ours in ((scipy.ndimage, ndimage), (scipy.signal, signal))
        for name in ours.__all__
    ]
    _rebind(pairs)
    return Patch(lambda: _rebind([pair[::-1] for pair in pairs]))


class _Patched:
    """It equals SciPy's function, which SciPy's own tables have as a key, and pickles by the same name."""

    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
        update_wrapper(self, theirs)
        self._theirs, self._ours = theirs, ours

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if all(isinstance(value, _PLAIN) for value in (*arguments, *keywords.values())):
            try:
                return self._ours(*arguments, **keywords)
            except (Error, TypeError):  # SciPy then knows the argument, or raises what its callers expect
                pass
        return self._theirs(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return other is self or self._theirs == other

    def __hash__(self) -> int:
        return hash(self._theirs)

    def __reduce__(self) -> str:
        return self._theirs.__name__


def _rebind(pairs: list[Any]) -> None:
    replacements = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]
