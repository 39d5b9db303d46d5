"""Other libraries' tensors as ndarrays on the same memory."""

import ctypes
from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError
from .dtypes import as_dtype

# From dlpack.h. The host can also read what CUDA or ROCm has pinned, and CUDA's managed memory.
_HOST_DEVICES = (1, 3, 11, 13)
_UINT, _BFLOAT = 1, 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # by the capsule's name

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export:
    """A tensor's export, with bfloat16 relabelled as uint16, since NumPy refuses types that it lacks."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.is_bfloat16 = _UINT, True
        return capsule


def view_of(tensor: Any, name: str) -> np.ndarray:
    """An object with `__dlpack__` as an ndarray. `name` is the argument's."""
    if getattr(tensor, "requires_grad", False):
        raise ArgumentError(
            f"{name} requires gradients, which cpudispatch does not compute: pass {name}.detach()"
        )
    if (device := _other_device(tensor)) is not None:
        raise ArgumentError(f"{name} must be in the CPU's memory, but is on the device {device}")
    export = _Export(tensor)
    try:
        # PyTorch negates some views by a flag. Its `__array__` refuses those, where DLPack loses the sign.
        if hasattr(tensor, "__array__") and "bfloat16" not in str(getattr(tensor, "dtype", "")):
            return np.asarray(tensor)
        array = np.from_dlpack(export)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be read as an array: {error}") from None
    return array.view(as_dtype("bfloat16")) if export.is_bfloat16 else array


def _other_device(tensor: Any) -> object:
    """Where a tensor is, unless the CPU can read it."""
    if not hasattr(tensor, "__dlpack_device__"):
        return None
    try:
        kind, index = tensor.__dlpack_device__()
    except (BufferError, RuntimeError, ValueError):  # DLPack has no number for this device
        return getattr(tensor, "device", None)
    return None if kind in _HOST_DEVICES else getattr(tensor, "device", f"{index} of DLPack type {int(kind)}")
