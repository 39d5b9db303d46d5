"""I/O binding: inputs and outputs that stay where the caller keeps them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...base.arguments import as_int
from ...errors import ArgumentError, ArgumentTypeError, UnsupportedError

if TYPE_CHECKING:
    from .session import InferenceSession


class IOBinding:
    """ONNX Runtime's `IOBinding`, for the CPU. Bound memory is read and written in each run, not copied."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._feed: dict[str, Any] = {}
        self._targets: dict[str, np.ndarray | None] = {}  # None where each run makes a new array
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._session._inputs.all:
            raise ArgumentError(f"the model has no input {name!r}; it has {list(self._session._inputs.all)}")
        self._feed[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, _at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, from_ort_value(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        self._bind_output(name, None if buffer_ptr is None else _at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Takes a dense NumPy array too."""
        array = from_ort_value(ortvalue)
        if not (array.flags.c_contiguous and array.flags.writeable):
            raise ArgumentError(f"the memory for output {name!r} must be dense and writable")
        self._bind_output(name, array)

    def get_outputs(self) -> list[Any]:
        """The last run's outputs as ONNX Runtime's `OrtValue`s, in the order in which they were bound."""
        return list(map(to_ort_value, self._results))

    def get_outputs_as_ortvaluevector(self) -> Any:
        from onnxruntime.capi._pybind_state import OrtValueVector

        vector = OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(owning(value)._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feed = {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """On the CPU nothing is ever under way."""

    synchronize_outputs = synchronize_inputs

    def _bind_output(self, name: str, target: np.ndarray | None) -> None:
        self._session._checked_outputs([name])
        self._targets[name] = target

    def _run(self, run_options: Any) -> None:
        if not self._targets:
            raise ArgumentError("no output is bound")
        targets = {name: array for name, array in self._targets.items() if array is not None}
        values = self._session._inputs.checked(self._feed)
        # A cache whose past and present are one array is appended to there.
        pairs = self._session._shareable() if targets else ()
        shared = {x for y, x in pairs if _is_same(targets.get(y), values.get(x))}
        others = [value for name, value in values.items() if name not in shared]
        names, apart = self._session._outputs, _apart(targets, others)
        into = [apart.pop(name, None) for name in names]
        results = dict(zip(names, self._session._compute(values, run_options, into), strict=True))
        for name, target in targets.items():
            found = results[name]
            if (np.shape(found), getattr(found, "dtype", None)) != (target.shape, target.dtype):
                raise ArgumentError(
                    f"output {name!r} is {getattr(found, 'dtype', 'no array')} of shape {np.shape(found)}, "
                    f"but is bound to {target.dtype} of shape {target.shape}"
                )
        for name, target in targets.items():
            if results[name] is not target:
                target[...] = results[name]
        self._results = [targets.get(name, results[name]) for name in self._targets]


def _is_same(target: np.ndarray | None, value: Any) -> bool:
    if target is None or not isinstance(value, np.ndarray):
        return False
    return (target.ctypes.data, target.shape, target.dtype) == (value.ctypes.data, value.shape, value.dtype)


def _apart(targets: dict[str, np.ndarray], inputs: Sequence[Any]) -> dict[str, np.ndarray]:
    """The targets that share no memory with an input or each other. The rest are filled after the run."""
    arrays = [(None, array) for array in inputs if isinstance(array, np.ndarray)] + list(targets.items())
    spans = [(*np.lib.array_utils.byte_bounds(array), name) for name, array in arrays if array.size]
    shared, reach, farthest = set(), 0, None
    for start, end, name in sorted(spans, key=lambda span: span[0]):
        if start < reach:
            shared |= {name, farthest}
        if end > reach:
            reach, farthest = end, name
    return {name: array for name, array in targets.items() if name not in shared and array.flags.aligned}


def check_device(device: str) -> None:
    if device != "cpu":
        raise UnsupportedError(f"only memory of the CPU can be bound, got {device!r}")


def _at(address: int, element_type: Any, shape: Sequence[int] | None, owner: Any = None) -> np.ndarray:
    """The array at an address. Its type is NumPy's, or ONNX's number for one."""
    if element_type is None or shape is None:
        raise ArgumentError("an address needs an element_type and a shape")
    from onnx import helper

    try:
        is_onnx = isinstance(element_type, int)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if is_onnx else element_type)
    except (KeyError, TypeError):
        raise ArgumentTypeError(f"element_type {element_type!r} is no type of NumPy or ONNX") from None
    shape = [as_int(size, "a size of the shape", 0, 2**62) for size in shape]
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if dtype.kind in "OUS" or not address:
        raise ArgumentError(f"no array of {dtype} can lie at the address {address!r}")
    memory: Any = (ctypes.c_byte * nbytes).from_address(address)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory)


def from_ort_value(value: Any) -> np.ndarray:
    """The memory of an `OrtValue`, which the array keeps alive."""
    if isinstance(value, np.ndarray):
        return value
    if not hasattr(value, "is_tensor") or not value.is_tensor():
        raise ArgumentTypeError(f"expected an OrtValue that holds a tensor, got {type(value).__name__}")
    check_device(value.device_name().lower())
    if value.data_type() == "tensor(string)":
        return value.numpy()
    return _at(value.data_ptr(), value.element_type(), value.shape(), value)


def to_ort_value(array: Any) -> Any:
    from onnx import helper
    from onnxruntime import OrtValue

    if not isinstance(array, np.ndarray) or array.dtype.kind == "O":
        raise UnsupportedError("only an array of numbers can become an OrtValue")
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array, helper.np_dtype_to_tensor_dtype(array.dtype))


def owning(value: Any) -> Any:
    """A copy of an `OrtValue` in memory of its own. A vector would not keep an array alive."""
    copy = type(value).ortvalue_from_shape_and_type(value.shape(), value.element_type())
    from_ort_value(copy)[...] = from_ort_value(value)
    return copy
