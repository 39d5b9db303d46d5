"""Other libraries' tensors as ndarrays on the same memory."""

import ctypes
import sys
from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError, Error
from .dtypes import as_dtype

# From dlpack.h. The host can also read what CUDA or ROCm has pinned, and CUDA's managed memory.
_HOST_DEVICES = (1, 3, 11, 13)
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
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


def view_of(tensor: Any, name: str, *, is_written: bool = False) -> np.ndarray:
    """An object with `__dlpack__` as an ndarray. `name` is the argument's."""
    if (device := _other_device(tensor)) is not None:
        raise ArgumentError(f"{name} must be in the CPU's memory, but is on the device {device}")
    torch: Any = sys.modules.get("torch")
    is_torch = isinstance(tensor, getattr(torch, "Tensor", ()))
    if getattr(tensor, "requires_grad", False) and (not is_torch or torch.is_grad_enabled()):
        raise ArgumentError(
            f"{name} requires gradients, which cpudispatch does not compute: pass {name}.detach(), "
            "or call under torch.no_grad()"
        )
    if is_torch and is_written and (tensor.is_neg() or tensor.is_conj()):
        raise ArgumentError(f"{name} is a lazily negated or conjugated view: pass a plain tensor")
    try:
        return _of_torch(torch, tensor, is_written) if is_torch else _of_protocols(tensor, is_written)
    except Error:
        raise
    except _REFUSALS as error:
        raise ArgumentTypeError(f"{name} cannot be read as an array: {error}") from None


def _of_torch(torch: Any, tensor: Any, is_written: bool) -> np.ndarray:
    """Not by DLPack, which exports the memory of a lazy or a fake tensor as if that were its value."""
    if is_written:
        torch.autograd.graph.increment_version(tensor)  # so that whoever saved it notices
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(as_dtype("bfloat16"))
    return tensor.numpy()


def _of_protocols(tensor: Any, is_written: bool) -> np.ndarray:
    """DLPack gives the memory itself. `__array__`, which may copy, serves where it cannot."""
    export, has_array = _Export(tensor), hasattr(tensor, "__array__")
    try:
        array = np.from_dlpack(export)
    except _REFUSALS:
        if not has_array:
            raise
        return np.asarray(tensor)
    if is_written and has_array and not array.flags.writeable:  # as all are before DLPack 1.0
        other = np.asarray(tensor)
        return other if np.may_share_memory(other, array) else array
    return array.view(as_dtype("bfloat16")) if export.is_bfloat16 else array


def _other_device(tensor: Any) -> object:
    """Where a tensor is, unless the CPU can read it."""
    if not hasattr(tensor, "__dlpack_device__"):
        return None
    try:
        kind, index = tensor.__dlpack_device__()
    except _REFUSALS:  # DLPack has no number for this device
        return getattr(tensor, "device", None)
    return None if kind in _HOST_DEVICES else getattr(tensor, "device", f"{index} of DLPack type {int(kind)}")
