"""The `onnx.backend` interface, through which ONNX's own test suite and other tools run a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import extra  # noqa: F401

# isort: split
import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ..errors import ArgumentError, UnsupportedError
from . import load
from .model import Model

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A loaded model. `run` takes the inputs by name or in order."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._inputs = [value.name for value in model.get_inputs()]
        self._results = base.namedtupledict("Outputs", [value.name for value in model.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._inputs):
                raise ArgumentError(f"the model has the inputs {self._inputs}, got {len(values)} values")
            inputs = dict(zip(self._inputs, values, strict=True))
        return self._results(*self.model.run(None, inputs))


class Backend(base.Backend):
    """Runs on the device "CPU". `prepare` passes our keywords, such as `priority`, on to `load`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise UnsupportedError(f"device must be 'CPU', got {device!r}")
        options = {
            name: kwargs[name]
            for name in ("priority", "max_isa", "strict", "precision", "weight_bits")
            if name in kwargs
        }
        return BackendRep(load(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asanyarray(value) for name, value in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
